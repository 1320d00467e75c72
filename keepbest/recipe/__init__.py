"""Recipes: finding a user's code, and what training and evaluation both need in order to run it."""
