"""Protections say how a sum is hidden. Each has a side for the sites and one for the server."""
