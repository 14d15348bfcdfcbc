"""Differential privacy: DP-SGD, its noise, and the account of what each site has spent."""
