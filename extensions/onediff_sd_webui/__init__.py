"""Runs a diffusion model as a compiled graph: the same result, faster. Only the names below are public."""

from .runtime.library import compile, restore
from .runtime.options import Options
from .runtime.reporting import stats

__all__ = ["Options", "compile", "restore", "stats"]
