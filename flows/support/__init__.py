"""What the flows share: their decorators, shared stages, and recovery."""
