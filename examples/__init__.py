"""Recipes to copy."""
