"""A model as nested regions: the whole of it, and its blocks, and the layers of whichever of those is divided.

A Job owns settings and a report, a CompiledModel owns graphs and derived weights, and a Graphs owns a cache folder.
Only the registries, the counters and the kernels' libraries and scratch memory are global.
"""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from ..capture.forwards import is_own_forward
from ..capture.host import ATTRIBUTE, Host
from ..capture.patches import PatchFinder, describe_callable
from ..capture.vouched import Way
from ..engines import toolchain
from ..engines.registry import AUTO, ENGINES
from ..weights.memory import Memory
from .blocks import blocks_in, layers_in, stack_of
from .directing import directed
from .executable import Executable
from .job import Job, Report, Settings
from .referee import appoint_referee
from .region import Region
from .routes import Scope


class CompiledModel:
    """Its regions keep their recordings while detached, so attaching again costs nothing.

    It lives on the module until it is released, so that it dies with the module and never keeps one alive.
    """

    def __init__(
        self, module: nn.Module, host: Host, name: str = "", *, whole: bool = True, is_on_loan: bool = False
    ) -> None:
        """Without `whole`, only the blocks are compiled."""
        self.module, self.host, self.memory = module, host, Memory(module)
        self.name = name or type(module).__name__
        self.latest: Job | None = None
        self._whole = whole
        self._patches = PatchFinder(host)
        self._regions: dict[nn.Module, Region] = {}
        self._blocks: frozenset[nn.Module] = frozenset()
        self._divided: set[nn.Module] = set()
        self._directing = contextlib.ExitStack()
        self._loans = 0
        self._compiler = toolchain.private_install_in_use()
        self._lock = threading.RLock()
        if not is_on_loan:
            if (previous := CompiledModel.of(module)) is not None:
                previous.release()
            vars(module).update({ATTRIBUTE: self, "__getstate__": self._plain_state})

    @classmethod
    def on_loan(cls, module: nn.Module, job: Job, *, whole: bool) -> CompiledModel:
        """For another's job. Nothing of it is on the module but between `borrow` and `give_back`."""
        model = cls(module, job.host, whole=whole, is_on_loan=True)
        model.latest, model.memory = job, job.memory
        return model

    @staticmethod
    def of(module: nn.Module) -> CompiledModel | None:
        found = vars(module).get(ATTRIBUTE)
        return found if isinstance(found, CompiledModel) and found.module is module else None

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
            if self.latest:  # where other code has replaced its `forward`, no region has seen a whole step
                self.latest.tell_of_idle_modes()
        finally:
            self.detach()
            self.memory.end_sampling()

    def begin(self, settings: Settings, report: Report | None = None) -> Report:
        """A job that lasts until `detach`."""
        last = self.latest.settings if self.latest else settings
        # Or a new folder would never get the graphs.
        if last.graphs is not settings.graphs or settings.graphs.measurements.must_choose_anew(self):
            self.forget()
        if self._compiler != (compiler := toolchain.private_install_in_use()):  # `native` may now be able to run
            self._compiler = compiler
            self.forget()
        if (last.engine, last.modes) != (settings.engine, settings.modes):
            self.memory.free()
        self.latest = Job(self.host, self.memory, settings, report or Report())
        self.memory.derived.fit_to(list(self.module.parameters()))
        self._attach_all()
        for region in self._regions.values():
            region.wake()
        self.latest.may_overflow = any(x.may_overflow for each in self._regions.values() for x in each.executables)
        appoint_referee(self.latest, self.name, self.module, self._blocks, self._regions.values)
        self._directing.close()
        self._directing.enter_context(directed(self.module, self.latest, self._regions, self._patches))
        return self.latest.report

    def detach(self) -> None:
        for region in list(self._regions.values()):
            self._detach(region)
        self._directing.close()
        self.memory.channels_last.restore()

    def borrow(self) -> None:
        with self._lock:
            self._loans += 1
            if self._loans > 1 or CompiledModel.of(self.module) is not None:
                return
            for region in list(self._regions.values()):
                self._attach(region)
            if not self._regions:
                self._attach_all()

    def give_back(self) -> None:
        with self._lock:
            self._loans = max(self._loans - 1, 0)
            if not self._loans:
                self.detach()

    def release(self) -> None:
        """Detach, and free the recordings too, even of regions that other code still holds."""
        self.detach()
        self.forget()
        self.memory.free()
        if CompiledModel.of(self.module) is self:
            del vars(self.module)[ATTRIBUTE]
            vars(self.module).pop("__getstate__", None)

    def forget(self) -> None:
        for region in list(self._regions.values()):
            region.forget()

    def forget_graphs(self, keys: Collection[str]) -> None:
        for region in list(self._regions.values()):
            region.forget_graphs(keys)

    def why_left_alone(self, module: nn.Module) -> str | None:
        """Other code's forward could only run eagerly, and wrappers that wrap each other end in endless recursion."""
        if self._entry_in(module) is not None:
            return None
        return f"its forward was replaced ({describe_callable(self.host, module.forward)})"

    def _plain_state(self) -> dict[str, Any]:
        """What `copy` and `pickle` take of the module, so that even a shallow copy runs its own forward."""
        state = getattr(type(self.module), "__getstate__", vars)(self.module)
        is_ours = isinstance(forward := state.get("forward"), Region) and forward.function is None
        ours = {ATTRIBUTE, "__getstate__", *(["forward"] if is_ours else [])}
        return {name: value for name, value in state.items() if name not in ours}

    def _attach_all(self) -> None:
        assert self.latest is not None
        blocks = dict(blocks_in(self.module))
        self.latest = job = dataclasses.replace(
            self.latest, referee=None, is_transformer=bool(stack_of(self.module, blocks, self.host))
        )
        takes_blocks = job.settings.engine == AUTO or ENGINES[job.settings.engine].takes_blocks
        scope = Scope.TRANSFORMER if job.is_transformer and takes_blocks else Scope.MODEL
        parts = {self.module: (self.name, scope)} if self._whole else {}
        parts.update({block: (f"{self.name}.{path}", Scope.BLOCK) for path, block in blocks.items()})
        self._blocks, wanted = frozenset(blocks.values()), set(parts)
        for module, (name, scope) in parts.items():
            self._attach(self._region_for(module, name, scope))
        if not self._whole or self.why_left_alone(self.module):
            self._divided.add(self.module)
        for path, module in self.module.named_modules():  # each before those inside it
            if module in self._divided or (module in self._blocks and self.why_left_alone(module)):
                wanted.update(self._attach_layers(module, f"{self.name}.{path}".rstrip(".")))
        for gone in self._regions.keys() - wanted:
            self._detach(self._regions.pop(gone))

    def _divide(self, region: Region) -> None:
        assert region.module is not None
        with self._lock:
            self._divided.add(region.module)
            self._attach_layers(region.module, region.name)
            taken = (each for each in region.module.modules() if vars(each).get("_compiled_call_impl"))
            for inner in {each for module in taken for each in module.modules()} & self._regions.keys():
                self._detach(self._regions[inner])  # torch.compile must meet only the model's own code

    def _attach_layers(self, module: nn.Module, name: str) -> list[nn.Module]:
        job = self.latest
        assert job is not None

        def gains_alone(layer: Any) -> bool:
            """A GPU runs a single layer on the same kernel with a graph as without one, unless a mode rewrites it."""
            rewrites = len(job.settings.modes) > job.skips_steps
            if (vouched := job.host.vouch_for(layer)) and vouched.way is Way.LEND:  # its weight may lie elsewhere
                return vouched.device is not None and vouched.device.type == "cpu"
            return type(layer.weight) is nn.Parameter and (layer.weight.is_cpu or rewrites)

        is_nested = module is not self.module
        layers = dict(
            layers_in(module, self._blocks, self.host, self.why_left_alone, gains_alone, f"{name}.", is_nested)
        )
        for path, layer in layers.items():
            self._attach(self._region_for(layer, path, Scope.LAYER))
        return list(layers.values())

    def _region_for(self, module: nn.Module, name: str, scope: Scope) -> Region:
        if module not in self._regions:
            self._regions[module] = Region(name, module, None, self._patches, self._divide)
        self._regions[module].scope = scope
        return self._regions[module]

    def _entry_in(self, module: nn.Module) -> tuple[dict[str, Any], str] | None:
        """Where its own `forward` is, or a region that stands for it."""
        if "forward" not in vars(module):
            return vars(module), "forward"
        entries = [(vars(module), "forward"), *self.host.wrapped_forwards(module)]
        return next(((table, key) for table, key in entries if is_own_forward(module, table.get(key))), None)

    def _attach(self, region: Region) -> None:
        module, job = region.module, self.latest
        assert module is not None and job is not None
        region.job = job
        if (entry := self._entry_in(module)) is None:
            cause = self.why_left_alone(module) or ""
            job.report.left_out[region.name] = cause
            job.tell(f"{region.name} is not compiled as a whole because {cause}", cause)
            return
        table, key = entry
        if (current := table.get(key)) is not region:
            # Other code may have put back a bound method, or a region that it found there and that is no longer in use.
            region.function = current.function if isinstance(current, Region) else current
            table[key] = region

    def _detach(self, region: Region) -> None:
        """If unknown code has wrapped the region since, that wrapper stays, and the region passes its calls through."""
        region.job = None
        assert region.module is not None
        table, key = self._entry_in(region.module) or ({}, "")
        if table.get(key) is not region:
            return
        if region.function is None and table is vars(region.module) and key == "forward":
            del table[key]
        else:
            table[key] = region.__wrapped__
