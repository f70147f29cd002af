"""What the API and the flows both do."""
