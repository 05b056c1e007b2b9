"""Rewritten graphs and compiled kernels on disk."""
