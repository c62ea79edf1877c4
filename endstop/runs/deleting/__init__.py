"""Deleting runs, with all that they stored elsewhere."""
