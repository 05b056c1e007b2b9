"""Lets a mode see each call of a model and of its blocks, whoever's `forward` stands between them."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_globals

from ..capture.low_rank import is_lora_layer, state_of_loras
from ..capture.patches import FOREIGN_CODE, WRAPPED, Patched, PatchFinder, packages_of
from ..capture.structure import map_leaves
from ..capture.vouched import has_own_forward
from ..graph.ambient import another_tracer_is_active, is_traced_by_dynamo
from ..graph.nodes import Ineligible
from ..modes.base import ModelCall
from ..modes.registry import MODES
from ..weights.digests import version_of
from .blocks import blocks_in, exposed_in
from .job import Job
from .recording import thread
from .region import Region


@contextlib.contextmanager
def directed(model: nn.Module, job: Job, regions: Mapping[nn.Module, Region], patches: PatchFinder) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for name in [name for name in job.settings.modes if MODES[name].spans_steps][:1]:
            hook = _Hook(_Direction(model, job, name, regions, patches))
            undo.enter_context(model.register_forward_pre_hook(hook, with_kwargs=True))
            # First, so that the other hooks get the finished result.
            undo.enter_context(model.register_forward_hook(hook, with_kwargs=True, always_call=True, prepend=True))
        yield


class _Hook:
    """Called before the model's `forward`, and again with its result."""

    def __init__(self, direction: "_Direction | None" = None) -> None:
        self._direction = direction

    def __reduce__(self) -> tuple[Any, ...]:
        """That of a copy of the model does nothing."""
        return _Hook, ()

    def __call__(self, model: nn.Module, args: Any, kwargs: Any, *result: Any) -> Any:
        direction = self._direction
        if is_traced_by_dynamo() or direction is None or direction.model is not model:
            return None
        if thread.has_eager_regions or another_tracer_is_active():
            return None
        return direction.end(args, kwargs, result[0]) if result else direction.begin(args, kwargs, self)


class _Direction:
    """Gives each call of the model a director, which may have stand-ins returned for some of its blocks."""

    def __init__(
        self, model: nn.Module, job: Job, mode: str, regions: Mapping[nn.Module, Region], patches: PatchFinder
    ) -> None:
        self.model, self._job, self._mode, self._regions = model, job, mode, regions
        self._patches, self._packages, self._changes = patches, packages_of(model.modules()), 0
        self._own_names = _names_in(type(model))
        blocks = {block for _, block in blocks_in(model)}
        # Each module that would meet a stand-in, with the patches that would then see it.
        self._exposed = {x: WRAPPED if x in blocks else (*WRAPPED, FOREIGN_CODE) for x in exposed_in(model)}

    def begin(self, args: Any, kwargs: Any, hook: _Hook) -> None:
        job, state = self._job, vars(self._job.memory.between_steps)
        named = {**dict(zip(_parameters_of(type(self.model).forward), args, strict=False)), **kwargs}
        own, is_watched = state.setdefault(self._mode, {}), self._is_watched(args, kwargs, hook)
        call = ModelCall(named, job.is_transformer, is_watched, self._source, job.host, own, job.tell)
        state["director"] = MODES[self._mode].director(job.settings.modes[self._mode], call)
        state["given"] = map_leaves((args, kwargs), lambda each: each)  # a UNet empties ControlNet's lists
        state["begin"] = functools.partial(self.begin, hook=hook)

    def end(self, args: Any, kwargs: Any, result: Any) -> Any:
        job, state = self._job, vars(self._job.memory.between_steps)
        director, (args, kwargs) = state.pop("director", None), state.pop("given", (args, kwargs))
        state.pop("begin", None)
        if director is None or result is None:  # None: the model raised
            return None
        answer = director.finish(result)
        if answer is not None and director.has_skipped:
            job.report.modes[self._mode] = job.settings.modes[self._mode]
        return self.model.forward(*args, **kwargs) if answer is None else answer

    def _is_watched(self, args: Any, kwargs: Any, hook: _Hook) -> bool:
        """Whether other code would be shown a stand-in. A UNet's own `forward` may be replaced, as by ControlNet."""
        model, host = self.model, self._job.host
        try:
            host.graph_arguments(model, args, kwargs)
        except Patched as patched:
            if any(patched.layers):  # they have paths of their own unless they run inside the blocks
                return True
        if self._job.is_transformer and not (has_own_forward(model) or host.vouch_for(model)):
            return True
        if module_globals._global_forward_hooks or module_globals._global_forward_pre_hooks:
            return True
        causes = ((self._patches.cause_in(x, self._packages, x is model), kinds) for x, kinds in self._exposed.items())
        is_first = next(iter(model._forward_hooks.values())) is hook
        return not is_first or any(cause and cause.startswith(kinds) for cause, kinds in causes)

    def _source(self) -> tuple[Any, ...]:
        """It changes with whatever the model computes. Skipped blocks run no guards, so all are asked here."""
        modules = list(self.model.modules())
        self._changes += sum(region.has_changed() for region in list(self._regions.values()))
        named = map(vars(self.model).get, self._own_names)  # ControlNet notes each step's progress on the model
        switches = [each for each in named if isinstance(each, (int, float, str))]
        weights = (each for module in modules for each in module._parameters.values() if each is not None)
        with torch._C.DisableTorchFunctionSubclass():  # offloading makes new meta tensors all the time
            versions = [(id(each), version_of(each)) for each in weights if not each.is_meta]
        with contextlib.suppress(Ineligible):
            switches.append(self._job.host.token())  # type: ignore[arg-type]
        return self._changes, *switches, *versions, state_of_loras(filter(is_lora_layer, modules))


def _names_in(kind: type) -> set[str]:
    """The attributes that its methods may read."""
    members = (each for base in kind.__mro__ for each in vars(base).values())
    methods = filter(inspect.isfunction, (each.fget if isinstance(each, property) else each for each in members))
    codes = (getattr(inspect.unwrap(each), "__code__", each.__code__) for each in methods)
    return {name for code in codes for name in code.co_names}


@functools.lru_cache(maxsize=64)
def _parameters_of(forward: Any) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]
