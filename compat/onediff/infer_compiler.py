"""`compile` and `oneflow_compile`."""

import functools
from typing import Any

from torch import nn

import onediff_sd_webui

from ._arguments import OneflowCompileOptions, translated
from ._graph_files import load_graph, save_graph

__all__ = ["OneflowCompileOptions", "compile", "oneflow_compile"]


def compile(torch_module: Any = None, *, backend: str = "oneflow", options: Any = None) -> Any:
    """Without a module, it gives a decorator."""
    if torch_module is None:
        return functools.partial(compile, backend=backend, options=options)
    compiled = onediff_sd_webui.compile(torch_module, **translated(backend, options))
    result = (
        compiled
        if isinstance(compiled, nn.Module)
        else functools.wraps(torch_module)(lambda *a, **k: compiled(*a, **k))
    )
    vars(result).update({each.__name__: functools.partial(each, compiled) for each in (save_graph, load_graph)})
    return result


def oneflow_compile(torch_module: Any, *, options: Any = None) -> Any:
    return compile(torch_module, options=options)
