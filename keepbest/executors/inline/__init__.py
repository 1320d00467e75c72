"""Workers on this machine, with no Ray. Rank 0 is the calling process."""
