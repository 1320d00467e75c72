"""Configs: their keys, reading them from YAML, and overrides."""
