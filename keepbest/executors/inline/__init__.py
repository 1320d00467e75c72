"""Workers on this machine, with no Ray. Where it can be, rank 0 is the calling process."""
