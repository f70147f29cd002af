"""Vote files."""
