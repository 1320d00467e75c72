"""Logs, child processes, signals, the home folder and provenance."""
