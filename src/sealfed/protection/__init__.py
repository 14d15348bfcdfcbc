"""How a sum is hidden. A protection sees named arrays, and never a model."""
