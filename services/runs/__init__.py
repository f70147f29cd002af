"""Flow runs: queueing and starting them, and what a running one can use."""
