"""Running a function on several workers: here, or on Ray."""
