"""Measurements. They use the tests' servers and recipes, and run from the repository's root."""
