"""Writes a saved model for use without sealfed, with a model card."""
