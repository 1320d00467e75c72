"""A job's description, its plan and its life cycle. Describing and planning one imports no torch."""
