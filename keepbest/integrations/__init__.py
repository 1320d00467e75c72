"""Callbacks for other trainers. Each is a small adapter over `keepbest.open_run`, and needs its framework."""
