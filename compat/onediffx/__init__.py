"""SiliconFlow's names for diffusers' pipelines, answered by onediff-sd-webui. This package is independent of it."""

import weakref
from collections.abc import Collection
from typing import Any

from onediff._arguments import OneflowCompileOptions, translated

import onediff_sd_webui  # isort: skip
from onediff_sd_webui import load_pipe, save_pipe
from onediff_sd_webui.runtime.model import CompiledModel

__all__ = ["OneflowCompileOptions", "compile_pipe", "load_pipe", "quantize_pipe", "save_pipe"]
_DENOISERS = ("unet", "transformer", "transformer_2", "prior", "decoder")
_in_int8: weakref.WeakSet[Any] = weakref.WeakSet()


def compile_pipe(pipe: Any, *, backend: str = "oneflow", options: Any = None, **others: Any) -> Any:
    onediff_sd_webui.compile_pipe(pipe, **translated(backend, options), **others)
    return _with_int8(pipe)


def quantize_pipe(pipe: Any, *_: Any, ignores: Collection[str] = (), **__: Any) -> Any:
    """Turns the mode int8 on, before or after `compile_pipe`. That mode chooses its layers itself."""
    _in_int8.update(
        part for name in _DENOISERS if name not in ignores and (part := getattr(pipe, name, None)) is not None
    )
    return _with_int8(pipe)


def _with_int8(pipe: Any) -> Any:
    for part in (getattr(pipe, name, None) for name in _DENOISERS):
        if part is not None and part in _in_int8:
            model = CompiledModel.of(part) or CompiledModel.of(onediff_sd_webui.compile(part))
            assert model is not None and model.latest is not None
            settings = model.latest.settings
            model.begin(settings._replace(modes={**settings.modes, "int8": True}))
    return pipe
