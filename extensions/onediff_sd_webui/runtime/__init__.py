"""Decides, call by call, whether a graph may stand in for the model's own code."""
