"""From updates to integers that add exactly, and back, with a bound on the error."""
