"""Data sets that can only be iterated: reading them, dividing them, and finding a place in them again."""
