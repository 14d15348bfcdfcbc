"""Putting a study together and running it, as a simulation or across machines."""
