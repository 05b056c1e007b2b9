"""Lets a mode see each call of a model and of its blocks, whoever's `forward` stands between them."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..capture.structure import map_leaves
from ..graph.ambient import another_tracer_is_active
from ..modes.base import ModelCall
from ..modes.registry import MODES
from ..weights.digests import version_of
from .cutting import regions_are_eager
from .job import Job


@contextlib.contextmanager
def directed(model: nn.Module, job: Job, *, is_transformer: bool) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for name in [name for name in job.settings.modes if MODES[name].spans_steps][:1]:
            hook = _Hook(job, name, is_transformer, [each._parameters for each in model.modules()])
            undo.enter_context(model.register_forward_pre_hook(hook, with_kwargs=True))
            undo.enter_context(model.register_forward_hook(hook, with_kwargs=True, always_call=True))
        yield


class _Hook:
    """Called before the model's `forward`, and again with its result."""

    def __init__(self, job: Job | None = None, mode: str = "", is_transformer: bool = False, tables: Any = ()) -> None:
        self._job, self._mode, self._is_transformer, self._tables = job, mode, is_transformer, tables

    def __reduce__(self) -> tuple[Any, ...]:
        """That of a copy of the model does nothing."""
        return _Hook, ()

    def __call__(self, model: nn.Module, args: Any, kwargs: Any, *result: Any) -> Any:
        job = self._job
        if job is None or regions_are_eager() or another_tracer_is_active():
            return None
        state = vars(job.memory.between_steps)
        if not result:
            call = self._call(job, model, args, kwargs, state.setdefault(self._mode, {}))
            state["director"] = MODES[self._mode].director(job.settings.modes[self._mode], call)
            state["given"] = map_leaves((args, kwargs), lambda each: each)  # a UNet empties ControlNet's lists
            return None
        director, (args, kwargs) = state.pop("director", None), state.pop("given", (args, kwargs))
        if director is None or result[0] is None:  # None: the model raised
            return None
        answer = director.finish(result[0])
        if answer is not None and director.has_skipped:
            job.report.modes[self._mode] = job.settings.modes[self._mode]
        return model.forward(*args, **kwargs) if answer is None else answer

    def _call(self, job: Job, model: nn.Module, args: Any, kwargs: Any, state: dict[str, Any]) -> ModelCall:
        named = {**dict(zip(_parameters_of(type(model).forward), args, strict=False)), **kwargs}
        return ModelCall(named, self._is_transformer, self._weights, job.host, state, job.tell)

    def _weights(self) -> tuple[Any, ...]:
        """Offloading makes new meta tensors all the time."""
        weights = (each for table in self._tables for each in table.values() if each is not None)
        with torch._C.DisableTorchFunctionSubclass():
            return tuple((id(each), version_of(each)) for each in weights if not each.is_meta)


@functools.lru_cache(maxsize=64)
def _parameters_of(forward: Any) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]
