"""Exact statistics from secure sums: the cohort table, regression and survival curves."""
