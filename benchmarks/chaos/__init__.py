"""Kill, pause and starve jobs at random moments, and compare the end with an unbroken job's."""
