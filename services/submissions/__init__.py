"""Submitting, planning, building and removing a submission."""
