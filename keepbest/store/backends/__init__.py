"""The kinds of place that a store can be in."""
