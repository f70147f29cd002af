"""Blind reviews: people vote on the stored replies of a comparison."""
