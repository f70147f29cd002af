"""Models that score text: the safety classifier and reward models."""
