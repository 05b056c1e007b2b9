"""Runs a diffusion model as a compiled graph: the same result, faster. Only the names below are public."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .pipelines.library import compile_pipe, load_pipe, restore, save_pipe
    from .runtime.library import compile
    from .runtime.options import Options
    from .runtime.reporting import stats

__all__ = ["Options", "compile", "compile_pipe", "load_pipe", "restore", "save_pipe", "stats"]
_HOMES = {
    "Options": "runtime.options",
    "compile": "runtime.library",
    "stats": "runtime.reporting",
    **dict.fromkeys(("compile_pipe", "load_pipe", "restore", "save_pipe"), "pipelines.library"),
}


def __getattr__(name: str) -> Any:
    """Imports on first use, because the doctor and OneFlow's worker must start where torch cannot be imported."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
