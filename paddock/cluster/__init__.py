"""What a cluster has in place of the launcher: its installation, and its workers."""
