"""`compile` and `restore`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from torch import nn

from ..cache.folder import cache_folder
from ..engines.names import AUTO, backend_named
from .forwards import is_own_forward
from .host import Host
from .model import ATTRIBUTE, CompiledModel
from .options import Options, parse_options
from .programs import programs_in
from .region import Region
from .shared import Shared
from .sources import end_oneflow_workers

Target = TypeVar("Target", bound=Callable[..., Any])


class _Library(Host):
    ignored_attributes = frozenset({ATTRIBUTE})


def compile(target: Target, *, backend: str = "auto", options: Options | Mapping[str, Any] | None = None) -> Target:
    """Answer calls from a graph wherever that gives eager's result.

    A module is changed in place and returned. For a function or a bound method, a new callable is returned.
    Compiling something again starts afresh, with the new options.
    """
    backend, chosen = backend_named(backend), parse_options(options)
    shared = Shared(_Library(), programs_in(cache_folder(chosen.cache_dir)), times=backend == AUTO)
    shared.backend, shared.wait, shared.programs.limit_mb = backend, chosen.wait, chosen.cache_limit_mb
    if not callable(target) or isinstance(target, type):
        raise TypeError(f"compile takes a torch.nn.Module, a method or a function, not {target!r}")
    if isinstance(target, nn.Module):
        CompiledModel(target, shared).attach()
        return target
    function = target.__wrapped__ if isinstance(target, Region) else target
    owner = getattr(function, "__self__", None)
    name = getattr(function, "__qualname__", type(function).__name__)
    if not isinstance(owner, nn.Module):
        return cast(Target, Region(name, None, function, shared))
    shared.derived.fit_to(list(owner.parameters()))
    return cast(Target, Region(name, owner if is_own_forward(owner, function) else None, function, shared))


def restore(target: Target) -> Target:
    """Undo `compile` and free what it held. Returns the module, or the function that was compiled."""
    if isinstance(target, Region):
        target.active = False
        end_oneflow_workers([key for variant in target.variants for key in variant.keys])
        target.forget()
        target.shared.derived.release()
        return cast(Target, target.__wrapped__)
    model = CompiledModel.of(target) if isinstance(target, nn.Module) else None
    if model is not None:
        end_oneflow_workers([key for variant in model.variants(whole=True) for key in variant.keys])
        model.release()
    return target
