"""`compile` and `restore`."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from torch import distributed, nn

from ...cache.folder import cache_folder
from ...cache.graphs import Graphs
from ...capture.forwards import is_own_forward
from ...engines.registry import AUTO, ENGINES
from ...runtime.job import Job, Report, Settings
from ...runtime.model import CompiledModel
from ...runtime.region import Region
from ...weights.memory import Memory
from .host import PythonHost
from .options import Options, parse_options

Target = TypeVar("Target", bound=Callable[..., Any])


class _Forward(Region):
    """A module's bound `forward`. Among several ranks it often holds collectives, so there it falls back on blocks."""

    __slots__ = ("by_blocks",)

    def __init__(self, name: str, module: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__(name, module, function)
        self.by_blocks: CompiledModel | None = None

    def _fall_back(self, job: Job, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self.module is not None
        if not (distributed.is_available() and distributed.is_initialized()):
            return self.__wrapped__(*args, **kwargs)
        with self._lock:
            if CompiledModel.of(self.module) is not None:
                return self.__wrapped__(*args, **kwargs)
            self.by_blocks = self.by_blocks or CompiledModel(self.module, job.host, whole=False)
            with self.by_blocks.lent(job):
                return self.__wrapped__(*args, **kwargs)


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
    owner = getattr(function, "__self__", None)
    name = getattr(function, "__qualname__", type(function).__name__)
    region, job = Region(name, None, function), Job(PythonHost(), Memory(), settings, Report())
    if isinstance(owner, nn.Module):
        job.memory.derived.fit_to(list(owner.parameters()))
        region = _Forward(name, owner, function) if is_own_forward(owner, function) else region
    region.job = job
    return cast(Target, region)


def restore(target: Target) -> Target:
    """Undo `compile` and free what it held. Returns the module, or the function that was compiled."""
    if isinstance(target, Region):
        job, target.job = target.job, None
        ENGINES.release([key for each in target.executables for key in each.keys])
        target.forget()
        if job is not None:
            job.memory.free()
        if isinstance(target, _Forward):
            target.by_blocks = None
        return cast(Target, target.__wrapped__)
    model = CompiledModel.of(target) if isinstance(target, nn.Module) else None
    if model is not None:
        ENGINES.release([key for each in model.executables(whole=True) for key in each.keys])
        model.release()
    return target
