"""Applying a saved model to new slides."""
