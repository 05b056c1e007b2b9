"""A stretch of calls to one model: frozen settings go in, and a report comes out."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, Protocol

from torch import nn

from ..cache.about import Subject
from ..cache.graphs import Graphs
from ..capture.host import Host
from ..capture.vouched import PACKED
from ..engines.builds import Build
from ..engines.registry import AUTO, EAGER
from ..graph.nodes import Ineligible
from ..modes.base import Level
from ..modes.registry import MODES
from ..reporting import count, notify
from ..weights.memory import Memory
from .verdicts import USUAL, Lineup

SMALLEST_MODEL = 100 << 20  # bytes; `auto` never leaves a smaller one to the host


class Settings(NamedTuple):
    """What the user and the host ask of one job."""

    graphs: Graphs
    engine: str = AUTO
    modes: Mapping[str, Level] = {}  # those that are on
    wait: bool = False  # for a build
    capture_lasts: float = math.inf  # calls until the host moves the weights or needs the memory; 0 allows no capture
    channels_last: bool = False  # whether the model's convolution weights may lie so until the job ends
    times: bool = False  # whether `auto` times every engine that it could use, and not only until one beats the host
    wants_a_figure: bool = False  # even where no comparison decides anything
    is_denoiser: bool = True  # whose step stands for the speed of the whole job
    verifies_again: bool = False  # even a graph that was verified on this machine
    subject: Subject = Subject()
    # Moments come from `perf_counter`: on Windows, `monotonic` ticks every 16 ms, which would lose their order.
    began_at: float | None = None  # no engine changes after this; None lets one change between any two calls
    alternatives: tuple[str, ...] = ()  # of these modes, only the first that suits a graph is used


@dataclasses.dataclass
class Measured:
    """The graphs of a first step share it before it is filled in."""

    where: str  # "card" or "machine"
    speedup: float | None = None  # of a whole step


@dataclasses.dataclass
class Report:
    """What really happened. Several jobs may write to one."""

    engines: set[str] = dataclasses.field(default_factory=set)
    modes: dict[str, Level] = dataclasses.field(default_factory=dict)
    keys: set[str] = dataclasses.field(default_factory=set)  # of the graphs that ran
    breaks: set[str] = dataclasses.field(default_factory=set)  # the names of what ran between graphs
    sped_up: set[str] = dataclasses.field(default_factory=set)  # the regions in which a graph ran
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)  # those whose own code ran, with the causes
    patched: dict[str, str] = dataclasses.field(default_factory=dict)  # the layers among those, with the causes
    notices: dict[tuple[int, str], str] = dataclasses.field(default_factory=dict)  # by model and cause
    stepped_aside: dict[str, str] = dataclasses.field(default_factory=dict)  # by model: where it was not faster
    measured: Measured | None = None  # the denoiser's
    replaced_graphs: int = 0  # times that a change to a model gave a known kind of call another graph
    graph_runs: int = 0
    compiling: str | None = None  # the name of the region that is being recorded

    def include(self, other: "Report") -> None:
        for name in ("engines", "modes", "breaks", "sped_up", "left_out", "patched", "stepped_aside"):
            getattr(self, name).update(getattr(other, name))

    def mark(self) -> Callable[[], None]:
        """Gives a function that forgets which graphs have run since, for a call whose result is not used."""
        before = {name: getattr(self, name).copy() for name in ("engines", "modes", "sped_up")}
        return lambda: vars(self).update(before)


class Gate(Protocol):
    """Stands between a job's regions and their calls."""

    model: nn.Module
    hears_parts: bool

    def call(self, region: Any, job: "Job", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


@dataclasses.dataclass(eq=False)
class Job:
    """All that a region needs to answer a call."""

    host: Host
    memory: Memory
    settings: Settings
    report: Report
    is_transformer: bool = False
    may_overflow: bool = False  # one of its graphs, so far
    referee: Gate | None = None  # which sets the three below
    lineup: Lineup = USUAL
    measured: Measured | None = None
    captures_at_once: bool = False

    def follow(self, lineup: Lineup) -> None:
        self.lineup = lineup
        if not lineup.channels_last or lineup.engine != AUTO:  # only the usual engine turns them again
            self.memory.channels_last.restore()

    @functools.cached_property
    def choices(self) -> Hashable:
        """The settings that decide which graph answers."""
        return self.settings.engine, self.settings.alternatives, *self.settings.modes.items()

    @property
    def may_step_aside(self) -> bool:
        return self.settings.engine == AUTO and self.memory.derived.model_bytes >= SMALLEST_MODEL

    @property
    def skips_steps(self) -> bool:
        return any(MODES[name].spans_steps for name in self.settings.modes)

    @property
    def now(self) -> float:
        """As far as the choice of engines goes."""
        return self.settings.began_at or time.perf_counter()

    @property
    def waits(self) -> bool:
        return self.settings.wait and not self.host.is_interrupted()

    def may_switch_to(self, build: Build) -> bool:
        """An engine takes over only between jobs, unless the job waits for it."""
        if self.settings.began_at is None or self.waits:
            return build.finished.is_set()
        return build.finished_at < self.settings.began_at

    def count_eager_call(self, name: str, reason: Ineligible, *, quietly: bool = False) -> None:
        count("eager_calls")
        if not quietly:
            self.report.left_out[name] = str(reason)
            self.tell(f"{name} runs eagerly because {reason}", str(reason))

    def report_layers(self, causes: Mapping[str, str]) -> None:
        """Those that run outside the graphs, by name."""
        self.report.breaks.update(causes)
        self.report.patched.update(causes)
        for name, cause in causes.items():
            what = "runs outside the graph" if "." in name else "is not compiled as a whole"
            self.tell(f"{name} {what} because {cause}", cause)

    def tell_of_idle_modes(self) -> None:
        """After a whole step. A block has nothing to say if a mode leaves it alone, but the step has if all do."""
        settings, report = self.settings, self.report
        if not (idle := settings.modes.keys() - report.modes.keys()):
            return
        idle -= {*settings.alternatives[: -1 if idle.issuperset(settings.alternatives) else None]}
        is_compiled = report.sped_up and not report.left_out and self.lineup.engine != EAGER  # or other notices say why
        for mode in map(MODES.__getitem__, sorted(idle) if is_compiled else ()):
            start = f"{mode.noun} is off because"
            if not mode.spans_steps and not any(each.startswith(start) for each in report.notices.values()):
                is_quantised = PACKED in report.patched.values()
                cause = "the model's large layers are quantised already" if is_quantised else "no layer suits it"
                self.tell(f"{start} {cause}")

    def tell(self, message: str, cause: str = "") -> None:
        """One patch usually touches many blocks on every step, so each cause is told once."""
        if (key := (id(self.memory), cause or message)) not in self.report.notices:
            self.report.notices[key] = message
            notify(message)
