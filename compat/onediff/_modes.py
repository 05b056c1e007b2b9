"""Turns approximate modes on and off on a module, before or after it is compiled."""

import contextlib
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import nn

import onediff_sd_webui
from onediff_sd_webui.hosts.diffusers.pipelines import DENOISERS
from onediff_sd_webui.modes.base import Level
from onediff_sd_webui.modes.registry import levels_in
from onediff_sd_webui.runtime.model import CompiledModel

# Compiled models and not their modules, so that `restore` ends the wish.
_in_int8: weakref.WeakSet[CompiledModel] = weakref.WeakSet()


def denoisers(pipe: Any, ignores: Collection[str] = ()) -> list[nn.Module]:
    parts = (getattr(pipe, name, None) for name in DENOISERS if name not in ignores)
    return [part for part in parts if isinstance(part, nn.Module)]


def set_levels(module: nn.Module, **levels: Level) -> None:
    """It is compiled for that, unless they are all off."""
    if CompiledModel.of(module) is None and levels_in(levels):
        onediff_sd_webui.compile(module)
    if (model := CompiledModel.of(module)) and model.latest:
        settings = model.latest.settings
        if (modes := levels_in({**settings.modes, **levels})) != settings.modes:
            model.begin(settings._replace(modes=modes))
        if levels.get("int8"):
            _in_int8.add(model)


def turn_on_int8(module: nn.Module, *_: Any, **__: Any) -> None:
    """That mode chooses its layers itself, so it takes no settings."""
    set_levels(module, int8=True)


@contextlib.contextmanager
def int8_kept_on(modules: Iterable[object]) -> Iterator[None]:
    """For compiling them again."""
    quantized = [each for each in modules if isinstance(each, nn.Module) and CompiledModel.of(each) in _in_int8]
    yield
    for module in quantized:
        turn_on_int8(module)
