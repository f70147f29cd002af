"""The tables of scores, judge runs and trained rankers."""
