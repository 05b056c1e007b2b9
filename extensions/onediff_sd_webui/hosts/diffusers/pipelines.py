"""`compile_pipe`, `save_pipe` and `load_pipe`. A pipeline is known by its attributes, so diffusers is not imported."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from ...cache.folder import typed_path
from ...modes.base import Level
from ...runtime.job import Job
from ...runtime.model import CompiledModel
from ..python import library, saving
from ..python.host import PythonHost
from ..python.options import Options
from . import offloading

Target = TypeVar("Target")

DENOISERS = ("unet", "transformer", "transformer_2", "prior", "decoder")
_CONTROLNET = "controlnet"
_ONCE_PER_IMAGE = ("text_encoder", "text_encoder_2", "text_encoder_3", "image_encoder", "vae.encoder", "vae.decoder")
_PARTS = (*DENOISERS, _CONTROLNET, *_ONCE_PER_IMAGE)
_ONLY_IN_ONEDIFFX = ("image_processor", "fast_unet", "vqgan", "vqgan.down_blocks", "vqgan.up_blocks")


def compile_pipe(
    pipe: Target,
    *,
    backend: str = "auto",
    options: Options | Mapping[str, Any] | str | None = None,
    ignores: Iterable[str] = (),
    fuse_qkv_projections: bool = False,
) -> Target:
    """Compile a diffusers pipeline's models in place, except those named in `ignores`, and return it.

    `fuse_qkv_projections` changes nothing: a graph merges those products itself wherever that is faster.
    """
    library.settings_for(backend, options)  # so that a mistake is reported even if every part is ignored
    for name, module in _parts(pipe, ignores):
        settings = library.settings_for(backend, options)
        if name not in DENOISERS:
            settings = settings._replace(modes={}, is_denoiser=False)
        if name in _ONCE_PER_IMAGE:  # which would not repay the memory of a capture or a race of engines
            settings = settings._replace(capture_lasts=0, times=False)
        CompiledModel(module, PythonHost(), name).begin(settings)
        offloading.free_memory_on_moves(module)
    return pipe


def save_pipe(
    pipe: Any, dir: str | os.PathLike[str] = "cached_pipe", *, ignores: Iterable[str] = (), overwrite: bool = True
) -> None:
    """Copy the graphs that the pipeline has used so far into a folder. They hold no weights."""
    saving.save(_jobs(pipe, ignores), _folder(dir), overwrite=overwrite)


def load_pipe(pipe: Any, dir: str | os.PathLike[str] = "cached_pipe", *, ignores: Iterable[str] = ()) -> None:
    """Use the graphs in a folder, each for exactly the computation that it was made for. The folder is only read."""
    saving.load(_jobs(pipe, ignores), _folder(dir))


def restore(target: Any) -> Any:
    """Undo `compile` or `compile_pipe`, and free what it held. For a compiled function, returns the original."""
    for module in [target] if isinstance(target, nn.Module) else [module for _, module in _found_in(target)]:
        offloading.stop_watching(module)
        library.restore(module)
    return library.restore(target)


def is_compiled(pipe: Any) -> bool:
    return any(CompiledModel.of(part) for _, part in _parts(pipe, ()))


def modes_used(pipe: Any) -> dict[str, Level]:
    """The approximate modes in which its graphs have run."""
    return {name: level for job in _jobs(pipe, ()) for name, level in job.report.modes.items()}


def _found_in(pipe: Any) -> list[tuple[str, nn.Module]]:
    found = []
    for name in _PARTS:
        part = pipe
        for attribute in name.split("."):
            part = getattr(part, attribute, None)
        several = getattr(part, "nets", [part]) if name == _CONTROLNET else [part]
        found += [(name, each) for each in several if isinstance(each, nn.Module)]
    return found


def _parts(pipe: Any, ignores: Iterable[str]) -> list[tuple[str, nn.Module]]:
    found = [] if isinstance(pipe, nn.Module) else _found_in(pipe)
    if not found:
        raise TypeError(f"a {type(pipe).__name__} is not a diffusers pipeline; for a single model, use compile")
    ignored = [ignores] if isinstance(ignores, str) else list(ignores or ())
    for name in ignored:
        if name not in (*_PARTS, "vae", *_ONLY_IN_ONEDIFFX) and not hasattr(pipe, str(name)):
            raise ValueError(f"unknown part {name!r} in ignores; the parts are: {', '.join(_PARTS)}")
    return [(name, part) for name, part in found if name not in ignored and name.partition(".")[0] not in ignored]


def _jobs(pipe: Any, ignores: Iterable[str]) -> list[Job]:
    wanted = _parts(pipe, ignores)
    if not is_compiled(pipe):
        raise ValueError("the pipeline is not compiled; call compile_pipe first")
    return [model.latest for _, part in wanted if (model := CompiledModel.of(part)) and model.latest]


def _folder(typed: str | os.PathLike[str]) -> Path:
    folder = typed_path(typed)
    if folder is None:
        raise ValueError("dir is blank; name a folder")
    if folder.is_file():
        raise ValueError(f"{folder} is a file, not a folder")
    return folder
