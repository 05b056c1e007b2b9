"""Races our engines against their peers. Each runs in a process of its own, and they take turns."""
