"""Backup, restore, and the move from one machine to a cluster."""
