"""Sweeps: a grid of runs, each beside its plaintext twin, and what they show."""
