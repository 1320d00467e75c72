"""Scoring the checkpoints of a script with a callback, by the script's own model, data and test step."""
