"""Bringing other tools' checkpoints in, and writing checkpoints that need no keepbest."""
