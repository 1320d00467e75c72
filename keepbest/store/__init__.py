"""The store: the only truth about runs, checkpoints, evaluations and aliases. Imports no torch."""
