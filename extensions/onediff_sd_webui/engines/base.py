"""What the runtime asks of an engine. The defaults rewrite a graph and run it as `replay` does."""

import dataclasses
import enum
import functools
import hashlib
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .. import passes
from ..cache import machine
from ..cache.about import About, Subject
from ..cache.graphs import Graphs
from ..cache.store import make_key
from ..graph import serialise
from ..kernels.products import has_onednn
from ..reporting import count
from .builds import Build
from .diagnosis import Finding
from .program import Layouts, Program
from .registry import ENGINES, REPLAY
from .workers.wire import Progress


@dataclasses.dataclass(frozen=True)
class Task:
    """A recorded graph for an engine to prepare. It holds no tensor, so a slow build keeps no model alive."""

    text: str
    device: torch.device
    is_block: bool
    mode_passes: Mapping[str, passes.Pass]
    mode_identity: str  # all that decides what those passes do
    graphs: Graphs
    subject: Subject
    model_bytes: int
    offloads_weights: bool
    attention: passes.Ways = dataclasses.field(default_factory=dict)
    channels_last: bool = True  # whether images may lie so on a GPU
    threads: int = dataclasses.field(default_factory=torch.get_num_threads)
    layouts: Layouts = dataclasses.field(default_factory=list)  # as the first call on `replay` shows them

    @functools.cached_property
    def key(self) -> str:
        text = hashlib.sha256(self.text.encode()).hexdigest()
        return make_key(text, str(self.is_block), self.mode_identity, str(self.attention), str(self.channels_last))

    def after(self, rewrite: passes.Pass) -> str:
        graph = serialise.loads(self.text)
        rewrite(graph)
        return serialise.dumps(graph)


class Arguments(NamedTuple):
    inputs: Sequence[Tensor]
    weights: Sequence[Tensor]
    derived: Sequence[Tensor | None]
    capture_lasts: float  # calls; 0 allows none
    weights_version: Hashable  # None: any call may follow an unseen write
    shares_halves: bool  # the program can, and those of its inputs are equal
    tell: Callable[[str], None]  # takes a notice for the user
    of_the_prompt: Sequence[Tensor] | None = None  # what the program computes once for each, if that was kept
    captures_at_once: bool = False  # since the whole step is about to be timed


class Runner(Protocol):
    """One region's use of a program. It raises EngineFailure if its engine has stopped."""

    program: Program

    def __call__(self, arguments: Arguments) -> list[Tensor]: ...


class Standing(enum.Enum):
    """What `auto` may do with an engine unasked."""

    NEVER = enum.auto()
    RIVAL = enum.auto()  # time it against the others; a slow engine only where its build exists
    FAVOURITE = enum.auto()  # use it unless a rival is timed as faster


class Engine:
    is_slow = False  # to build, so that it builds in the background while `replay` answers
    takes_blocks = True
    takes_mode_passes = True
    patience = 20.0  # seconds to wait for another process that is building the same graph

    def __init__(self, name: str) -> None:
        self.name = name

    def why_not(self, task: Task) -> Finding | None:
        """Why it cannot build this here. A slow engine still runs what was built elsewhere."""
        return self.obstacle_on(task.device)

    def obstacle_on(self, device: torch.device) -> Finding | None:
        """Why it can build nothing for this device, as far as is known without a trial."""
        return None

    def standing(self, task: Task) -> Standing:
        return Standing.RIVAL if self.is_slow else Standing.NEVER

    def own_passes(self, task: Task) -> Sequence[passes.Pass]:
        return ()

    def key(self, task: Task) -> str:
        return make_key(task.key, self.name, machine.software(type(self)), f"onednn={has_onednn()}")

    def build(self, task: Task, report: Progress) -> str:
        """The body of a cache entry. Raises EngineFailure."""
        others: Any = {"of_modes": list(task.mode_passes.values()), "of_engine": self.own_passes(task)}
        return task.after(functools.partial(passes.rewrite, is_block=task.is_block, attention=task.attention, **others))

    def load(self, body: str) -> Program:
        return Program(serialise.loads(body))

    def prepare(self, program: Program, layouts: Layouts | None = None) -> Runner:
        """The runner's first call fills `layouts`, if it is given."""
        return ENGINES[REPLAY].prepare(program, layouts)

    def alive(self, task: Task) -> Runner | None:
        """For an engine that cannot store its builds, and holds them instead."""
        return None

    def obtain(self, task: Task, report: Progress = lambda _done, _total: None) -> tuple[str, bool]:
        """The body from the cache or else from `build`, and whether it is new."""
        about, build = About(task.subject, self.name), functools.partial(self.build, task, report)
        body, is_new = task.graphs.read_or_build(self.key(task), about, build, self.patience)
        if is_new:
            count("compiles")
        return body, is_new

    def start(self, task: Task) -> Build:
        """In the background."""

        def work(build: Build) -> None:
            body, is_new = self.obtain(task, build.report)
            build.product = body if is_new else None

        return ENGINES.builds.submit(self.key(task), self.name, task.subject, work)

    @property
    def bytes_held(self) -> int:
        return 0

    def free_memory(self, unless_free_bytes: float) -> None:
        """Give up what later calls can make again at once."""

    def release(self, keys: Collection[str] | None) -> None:
        """End what it holds for these graphs, or for all."""

    def rest(self) -> None:
        """No build has been asked for in a while."""
