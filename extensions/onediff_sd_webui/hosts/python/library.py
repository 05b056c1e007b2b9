"""`compile` and `restore`."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from torch import nn

from ...cache.folder import cache_folder
from ...cache.graphs import Graphs
from ...engines.registry import AUTO, ENGINES
from ...runtime.function import CompiledFunction
from ...runtime.job import Job, Report, Settings
from ...runtime.model import CompiledModel
from ...runtime.region import Region
from ...weights.memory import Memory
from .host import PythonHost
from .options import Options, parse_options

Target = TypeVar("Target", bound=Callable[..., Any])


def settings_for(backend: str, options: Options | Mapping[str, Any] | str | None) -> Settings:
    engine, (chosen, modes) = ENGINES.name_for(backend), parse_options(options)
    graphs = Graphs(cache_folder(chosen.cache_dir), chosen.cache_limit_mb)
    return Settings(graphs, engine, modes, chosen.wait, times=engine == AUTO and chosen.wait)


def compile(
    target: Target, *, backend: str = "auto", options: Options | Mapping[str, Any] | str | None = None
) -> Target:
    """Answer calls from a graph wherever that gives eager's result.

    A module is changed in place and returned. For a function or a bound method, a new callable is returned.
    Compiling something again starts afresh, with the new options.
    """
    settings = settings_for(backend, options)
    if not callable(target) or isinstance(target, type):
        raise TypeError(f"compile takes a torch.nn.Module, a method or a function, not {target!r}")
    if isinstance(target, nn.Module):
        CompiledModel(target, PythonHost()).begin(settings)
        return target
    function = target.__wrapped__ if isinstance(target, Region) else target
    return cast(Target, CompiledFunction(function, Job(PythonHost(), Memory(), settings, Report())))


def restore(target: Target) -> Target:
    """Undo `compile` and free what it held. Returns the module, or the function that was compiled."""
    if isinstance(target, Region):
        job, target.job = target.job, None
        ENGINES.release([key for each in target.executables for key in each.keys])
        target.forget()
        if job is not None:
            job.memory.free()
        return cast(Target, target.__wrapped__)
    model = CompiledModel.of(target) if isinstance(target, nn.Module) else None
    if model is not None:
        ENGINES.release([key for each in model.executables(whole=True) for key in each.keys])
        model.release()
    return target
