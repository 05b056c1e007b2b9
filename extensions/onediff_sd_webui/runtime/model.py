"""A model as nested regions: the whole of it, and its blocks for when the whole is patched or bypassed."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from ..capture.forwards import is_own_forward
from ..capture.host import ATTRIBUTE, Host
from ..capture.patches import describe_callable
from ..engines.registry import AUTO, ENGINES
from ..weights.memory import Memory
from .blocks import blocks_in, stack_of
from .directing import directed
from .executable import Executable
from .job import Job, Report, Settings
from .region import Region


class CompiledModel:
    """Its regions keep their recordings while detached, so attaching again costs nothing.

    It lives on the module until it is released, so that it dies with the module and never keeps one alive.
    """

    def __init__(self, module: nn.Module, host: Host, name: str = "", *, whole: bool = True) -> None:
        """Without `whole`, only the blocks are compiled."""
        previous = CompiledModel.of(module)
        if previous is not None:
            previous.release()
        self.module, self.host, self.memory = module, host, Memory(module)
        self.name = name or type(module).__name__
        self.latest: Job | None = None
        self._whole = whole
        self._regions: dict[nn.Module, Region] = {}
        self._directing = contextlib.ExitStack()
        vars(module)[ATTRIBUTE] = self

    @staticmethod
    def of(module: nn.Module) -> CompiledModel | None:
        found = vars(module).get(ATTRIBUTE)
        return found if isinstance(found, CompiledModel) else None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module is not compiled."""
        return tuple, ()

    def executables(self, *, whole: bool) -> list[Executable]:
        """Those of the whole module, or else those of its blocks."""
        regions = [region for region in list(self._regions.values()) if (region.module is self.module) == whole]
        return [executable for region in regions for executable in region.executables]

    @contextlib.contextmanager
    def job(self, settings: Settings, report: Report | None = None) -> Iterator[Report]:
        """Meanwhile graphs answer the module's calls. Afterwards it is as it was."""
        try:
            yield self.begin(settings, report)
        finally:
            self.detach()
            self.memory.end_sampling()

    def begin(self, settings: Settings, report: Report | None = None) -> Report:
        """A job that lasts until `detach`."""
        last = self.latest.settings if self.latest else settings
        if last.graphs is not settings.graphs:
            self.forget()  # or the new folder would never get them
        if (last.engine, last.modes) != (settings.engine, settings.modes):
            self.memory.free()
        self.latest = Job(self.host, self.memory, settings, report or Report())
        self._attach_all(self.latest)
        for region in self._regions.values():
            region.wake()
        return self.latest.report

    def _attach_all(self, job: Job) -> None:
        job.memory.derived.fit_to(list(self.module.parameters()))
        blocks = dict(blocks_in(self.module, self.why_left_alone))
        stack = stack_of(self.module, blocks, self.host)
        parts = {self.module: self.name} if self._whole else {}
        parts.update({block: f"{self.name}.{path}" for path, block in blocks.items()})
        for gone in self._regions.keys() - parts.keys():
            self._detach(self._regions.pop(gone))
        for module, part_name in parts.items():
            if module not in self._regions:
                self._regions[module] = Region(part_name, module, None, is_block=module is not self.module)
            self._regions[module].is_in_a_transformer = bool(stack)
            self._attach(module, self._regions[module], job)
        takes_blocks = job.settings.engine == AUTO or ENGINES[job.settings.engine].takes_blocks
        whole, apart = self._regions.get(self.module), stack if takes_blocks else frozenset()
        if whole is not None and whole.blocks != apart:
            whole.blocks = apart
            whole.forget()
        self._directing.close()
        self._directing.enter_context(directed(self.module, job, is_transformer=bool(stack)))

    def detach(self) -> None:
        for region in self._regions.values():
            self._detach(region)
        self._directing.close()
        self.memory.filters.restore()

    @contextlib.contextmanager
    def lent(self, job: Job) -> Iterator[None]:
        """Attached as part of another's job, and afterwards nothing of it is on the module."""
        vars(self.module)[ATTRIBUTE] = self
        try:
            self._attach_all(job)
            yield
        finally:
            self.detach()
            vars(self.module).pop(ATTRIBUTE, None)

    def release(self) -> None:
        """Detach, and free the recordings too, even of regions that other code still holds."""
        self.detach()
        self.forget()
        self.memory.free()
        if CompiledModel.of(self.module) is self:
            del vars(self.module)[ATTRIBUTE]

    def forget(self) -> None:
        for region in self._regions.values():
            region.forget()

    def forget_graphs(self, keys: Collection[str]) -> None:
        for region in self._regions.values():
            region.forget_graphs(keys)

    def why_left_alone(self, module: nn.Module) -> str | None:
        """Other code's forward could only run eagerly, and wrappers that wrap each other end in endless recursion."""
        if self._place_in(module) is not None:
            return None
        return f"its forward was replaced ({describe_callable(self.host, module.forward)})"

    def _place_in(self, module: nn.Module) -> tuple[dict[str, Any], str] | None:
        """Where its own `forward` is, or a region that stands for it."""
        if "forward" not in vars(module):
            return vars(module), "forward"
        places = [(vars(module), "forward"), *self.host.wrapped_forwards(module)]
        return next(((table, key) for table, key in places if is_own_forward(module, table.get(key))), None)

    def _attach(self, module: nn.Module, region: Region, job: Job) -> None:
        region.job = job
        if (place := self._place_in(module)) is None:
            cause = self.why_left_alone(module) or ""
            job.report.left_out[region.name] = cause
            job.tell(f"{region.name} is not compiled as a whole because {cause}", cause)
            return
        table, key = place
        if (current := table.get(key)) is not region:
            # Other code may have put back a bound method, or a region that it found there and that is no longer in use.
            region.function = current.function if isinstance(current, Region) else current
            table[key] = region

    def _detach(self, region: Region) -> None:
        """If unknown code has wrapped the region since, that wrapper stays, and the region passes its calls through."""
        region.job = None
        assert region.module is not None
        table, key = self._place_in(region.module) or ({}, "")
        if table.get(key) is not region:
            return
        if region.function is None and table is vars(region.module) and key == "forward":
            del table[key]
        else:
            table[key] = region.__wrapped__
