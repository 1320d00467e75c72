"""Logs, child processes, signals, devices, the home folder and provenance."""
