"""Saving into a run from a loop of the user's own."""
