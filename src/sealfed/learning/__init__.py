"""Local training and scoring, on PyTorch."""
