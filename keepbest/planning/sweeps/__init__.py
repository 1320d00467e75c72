"""Sweeps, as pure functions of their runs: what to try next, what to stop, and what won."""
