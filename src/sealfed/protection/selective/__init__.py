"""Selective encryption: how columns are scored and agreed on, and what the server does in clear."""
