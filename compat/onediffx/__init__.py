"""SiliconFlow's names for diffusers' pipelines, answered by onediff-sd-webui. This package is independent of it."""

import functools
import os
import weakref
from collections.abc import Callable, Collection
from typing import Any

from onediff import _graph_methods, _modes
from onediff._arguments import OneflowCompileOptions, translated

import onediff_sd_webui  # isort: skip
from onediff_sd_webui import save_pipe
from onediff_sd_webui.hosts.diffusers.pipelines import is_compiled

__all__ = ["OneflowCompileOptions", "compile_pipe", "load_pipe", "quantize_pipe", "save_pipe"]
__all__ += ["compile_options", "compiler_config"]
compile_options = compiler_config = OneflowCompileOptions(oneflow=OneflowCompileOptions())
_loads: weakref.WeakKeyDictionary[Any, list[Callable[[Any], None]]] = weakref.WeakKeyDictionary()  # that wait


def compile_pipe(pipe: Any, *, backend: str = "oneflow", options: Any = None, **others: Any) -> Any:
    with _modes.int8_kept_on(_modes.denoisers(pipe)), _graph_methods.kept_on_modules():
        onediff_sd_webui.compile_pipe(pipe, **translated(backend, options), **others)
    for part in _modes.denoisers(pipe):
        _graph_methods.add_to_module(part)
    for load in _loads.pop(pipe) if pipe in _loads else ():
        load(pipe)
    return pipe


def load_pipe(pipe: Any, dir: str | os.PathLike[str] = "cached_pipe", *, ignores: Collection[str] = ()) -> None:
    """Before or after `compile_pipe`."""
    load = functools.partial(onediff_sd_webui.load_pipe, dir=dir, ignores=ignores)
    if is_compiled(pipe):
        load(pipe)
    else:
        _loads.setdefault(pipe, []).append(load)


def quantize_pipe(pipe: Any, *_: Any, ignores: Collection[str] = (), **__: Any) -> Any:
    """Turns the mode int8 on, before or after `compile_pipe`."""
    for part in _modes.denoisers(pipe, ignores):
        _modes.turn_on_int8(part)
    return pipe
