"""Rewritten graphs on disk."""
