"""Fits and measures the default ranker, for `reward.py`."""
