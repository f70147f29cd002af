"""Probes, model judges, and the metrics of classifiers and reward models."""
