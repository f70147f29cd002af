"""The platform on one machine: its launcher and its processes."""
