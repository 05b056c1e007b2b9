"""Repeats a call only to time it, and leaves its arguments, the generators and the modes' state as they were."""

import contextlib
import random
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ..cache.measurements import timed
from ..capture.edits import Containers
from ..capture.host import Host
from ..capture.stored import refill
from ..capture.structure import flatten_call
from ..reporting import uncounted
from .job import Job, Report


class Lap(NamedTuple):
    """In seconds."""

    launching: float  # until the call returned
    whole: float  # until the device had finished


class Arguments:
    """Those of a call that is about to be made. It may write to its tensors, and edit its lists and dicts."""

    def __init__(self, host: Host, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Raises Ineligible if a patch among them may run."""
        self.args, self.kwargs = args, kwargs
        read = host.graph_arguments(module, args, kwargs)  # without the host's own objects, which may lead anywhere
        tensors, self.outline = flatten_call(*read, objects := list[Any]())
        self.generators = [each for each in objects if isinstance(each, torch.Generator)]
        self.devices = {each.device for each in tensors}
        self._values, self._containers = [(each, each.clone()) for each in tensors], Containers(*read, ())
        self._hosts_containers = [(each, each.copy()) for each in _containers_in((*args, *kwargs.values()))]

    def put_back(self) -> None:
        self._containers.undo()
        for container, contents in self._hosts_containers:
            refill(container, contents)
        for tensor, values in self._values:
            if not torch.allclose(tensor, values, rtol=0, atol=0, equal_nan=True):  # not every tensor can be written
                tensor.copy_(values)


class Rehearsal:
    """Made before the real call of `module`, and used after it."""

    def __init__(self, job: Job, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.given = Arguments(job.host, module, args, kwargs)
        self._job, self._module = job, module
        held = (each for layer in module.modules() for each in vars(layer).values())
        self._generators = [torch.default_generator, *self.given.generators]
        self._generators += [each for each in held if isinstance(each, torch.Generator)]
        self._generators += [torch.cuda.default_generators[x.index] for x in self.given.devices if x.type == "cuda"]
        self._random_states = self._states()

    def as_it_is_now(self) -> Arguments:
        return Arguments(self._job.host, self._module, self.given.args, self.given.kwargs)

    def rewind(self) -> None:
        """To the moment before the real call."""
        self.given.put_back()
        self._set_states(self._random_states)
        self._job.host.cancel_prefetch(self._module.modules())

    @contextlib.contextmanager
    def unnoticed(self) -> Iterator[None]:
        """Afterwards all is as the real call left it."""
        job, state = self._job, vars(self._job.memory.between_steps)
        left, random_states = self.as_it_is_now(), self._states()
        report, lineup, modes_state = job.report, job.lineup, dict(state)
        try:
            job.report = Report(notices=dict(report.notices), keys=report.keys)
            with uncounted("graph_calls", "eager_calls"):
                yield
        finally:
            job.report, job.lineup = report, lineup
            state.clear()
            state.update(modes_state)
            left.put_back()
            self._set_states(random_states)

    def run(self, function: Callable[[Any, Any], Any]) -> Lap:
        """`function` takes the arguments and the keywords. No mode that skips steps has seen an earlier one."""
        self.rewind()
        vars(self._job.memory.between_steps).clear()

        def launch() -> float:
            start = time.perf_counter()
            function(self.given.args, self.given.kwargs)
            return time.perf_counter() - start

        return Lap(*timed(launch, self.given.devices))

    def _states(self) -> list[Any]:
        return [random.getstate(), *(each.get_state() for each in self._generators)]

    def _set_states(self, states: list[Any]) -> None:
        random.setstate(states[0])
        for generator, state in zip(self._generators, states[1:], strict=True):
            generator.set_state(state)


def _containers_in(values: Iterable[Any]) -> Iterator[Any]:
    for each in values:
        if type(each) in (list, dict):
            yield each
        if type(each) in (list, dict, tuple):
            yield from _containers_in(each.values() if type(each) is dict else each)
