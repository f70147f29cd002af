"""The cluster: InferenceServices for replicas, and Jobs for flow runs."""
