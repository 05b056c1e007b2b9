"""SiliconFlow's names for diffusers' pipelines, answered by onediff-sd-webui. This package is independent of it."""

import weakref
from collections.abc import Collection
from typing import Any

from torch import nn

from onediff import _graph_methods
from onediff._arguments import OneflowCompileOptions, translated

import onediff_sd_webui  # isort: skip
from onediff_sd_webui import load_pipe, save_pipe
from onediff_sd_webui.runtime.model import CompiledModel

__all__ = ["OneflowCompileOptions", "compile_pipe", "load_pipe", "quantize_pipe", "save_pipe"]
_DENOISERS = ("unet", "transformer", "transformer_2", "prior", "decoder")
# Compiled models and not their modules, so that `restore` ends the wish.
_in_int8: weakref.WeakSet[CompiledModel] = weakref.WeakSet()


def compile_pipe(pipe: Any, *, backend: str = "oneflow", options: Any = None, **others: Any) -> Any:
    quantized = [part for part in _denoisers(pipe) if CompiledModel.of(part) in _in_int8]
    with _graph_methods.kept_on_modules():
        onediff_sd_webui.compile_pipe(pipe, **translated(backend, options), **others)
    for part in quantized:
        _turn_on_int8(part)
    return pipe


def quantize_pipe(pipe: Any, *_: Any, ignores: Collection[str] = (), **__: Any) -> Any:
    """Turns the mode int8 on, before or after `compile_pipe`. That mode chooses its layers itself."""
    for part in _denoisers(pipe, ignores):
        _turn_on_int8(part)
    return pipe


def _denoisers(pipe: Any, ignores: Collection[str] = ()) -> list[nn.Module]:
    parts = (getattr(pipe, name, None) for name in _DENOISERS if name not in ignores)
    return [part for part in parts if isinstance(part, nn.Module)]


def _turn_on_int8(part: nn.Module) -> None:
    model = CompiledModel.of(part) or CompiledModel.of(onediff_sd_webui.compile(part))
    assert model is not None and model.latest is not None
    settings = model.latest.settings
    model.begin(settings._replace(modes={**settings.modes, "int8": True}))
    _in_int8.add(model)
