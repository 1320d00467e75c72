"""Batches: where they come from, in which order, and their fingerprints."""
