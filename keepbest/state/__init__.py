"""The state of a user's objects: finding it, telling what has changed, and putting it back."""
