"""What visitors fill in: forms, which a refusal never empties, and query parameters."""
