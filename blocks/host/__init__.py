"""This machine: its files, processes and hardware."""
