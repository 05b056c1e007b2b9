"""`compile` and `oneflow_compile`."""

import functools
from typing import Any

from torch import nn

import onediff_sd_webui

from .. import _graph_methods, _modes
from .._arguments import OneflowCompileOptions, translated

__all__ = ["OneflowCompileOptions", "compile", "oneflow_compile"]


def compile(torch_module: Any = None, *, backend: str = "oneflow", options: Any = None) -> Any:
    """Without a module, it gives a decorator."""
    if torch_module is None:
        return functools.partial(compile, backend=backend, options=options)
    backend = "auto" if backend == "nexfort" else backend  # xDiT asks for it, and Inductor has never been the faster
    with _modes.int8_kept_on([torch_module]):
        compiled = onediff_sd_webui.compile(torch_module, **translated(backend, options))
    if isinstance(compiled, nn.Module):
        _graph_methods.add_to_module(compiled)
    else:
        _graph_methods.add_to_function(compiled)
    return compiled


def oneflow_compile(torch_module: Any, *, options: Any = None) -> Any:
    return compile(torch_module, options=options)
