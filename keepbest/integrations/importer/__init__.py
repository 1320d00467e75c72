"""`keepbest import`: the checkpoints of other tools, as a run."""
