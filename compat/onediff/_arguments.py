"""Turns SiliconFlow's backends and options into ours."""

import functools
import types
from typing import Any

from onediff_sd_webui.engines.oneflow import environment
from onediff_sd_webui.reporting import notify


class OneflowCompileOptions(types.SimpleNamespace):
    """Takes any attribute. They tune OneFlow's compiler, or name a file for one graph, so none has an effect."""


def translated(backend: str, options: Any) -> dict[str, Any]:
    if backend == "oneflow" and environment.why_missing():
        _say_that_auto_runs()
        backend = "auto"
    return {"backend": backend, "options": None if isinstance(options, OneflowCompileOptions) else options}


@functools.cache
def _say_that_auto_runs() -> None:
    notify("OneFlow is not installed, so this script runs on the engine auto")
