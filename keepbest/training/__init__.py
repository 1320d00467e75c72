"""The training loop. Needs a process group and a device, and nothing of Ray."""
