"""Scoring and predicting on workers. Needs a process group and a device, and nothing of Ray."""
