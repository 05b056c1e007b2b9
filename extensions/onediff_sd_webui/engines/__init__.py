"""Engines turn a rewritten graph into something that can be called."""
