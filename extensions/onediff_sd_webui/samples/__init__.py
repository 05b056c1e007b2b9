"""Seeded and trained models for the demo, the benchmark and the quality check."""

TRAINED_MODEL = "google/ddpm-cifar10-32"
FLOW_MODEL = "small-flow"  # which is trained on the spot
