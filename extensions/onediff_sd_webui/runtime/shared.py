"""What the regions of one model have in common."""

from __future__ import annotations

from ..cache.about import Subject
from ..engines.names import AUTO
from ..engines.program import Layouts, Program
from ..engines.replay import Replay
from ..graph.nodes import Ineligible
from .builds import Build
from .derived import DerivedWeights
from .guards import Patched
from .host import Host
from .programs import Programs
from .reporting import count, notify


class Shared:
    def __init__(self, host: Host, programs: Programs, *, captures: bool = True, times: bool = False) -> None:
        self.host = host
        self.programs = programs
        self.captures = captures  # whether its graphs may become CUDA graphs
        self.times = times  # whether they are timed against eager
        self.backend = AUTO
        self.wait = False  # for a build
        self.job_began_at: float | None = None  # None: each call is a job of its own
        self.engines_used: set[str] = set()
        self.subject = Subject()  # what the present calls are for
        self.compiling: str | None = None  # the name of the region that is being recorded
        self.keys_used: set[str] = set()
        self.replaced_graphs = 0  # times that a change to the model gave a known kind of call another graph
        self.derived = DerivedWeights()
        self._told: dict[str, str] = {}

    @property
    def told(self) -> list[str]:
        return list(self._told.values())

    @property
    def waits(self) -> bool:
        return self.wait and not self.host.is_interrupted()

    def may_switch_to(self, build: Build) -> bool:
        if self.job_began_at is None or self.waits:
            return build.finished.is_set()
        return build.finished_at < self.job_began_at

    def replay(self, program: Program, layouts: Layouts | None = None) -> Replay:
        def tell_uncaptured(reason: str) -> None:
            self.tell(reason, f"a graph runs without CUDA graph capture because {reason}")

        return Replay(program, lambda: count("captures"), tell_uncaptured, layouts)

    def count_graph_call(self, engine: str, key: str, notice: str | None) -> None:
        self.engines_used.add(engine)
        self.keys_used.add(key)
        if notice:
            self.tell(notice, notice)
        count("graph_calls")

    def count_eager_call(self, name: str, reason: Ineligible) -> None:
        count("eager_calls")
        part = f"{name}.{reason.path}" if isinstance(reason, Patched) and reason.path else name
        self.tell(str(reason), f"{part} runs eagerly because {reason}")

    def tell(self, cause: str, message: str) -> None:
        """One patch usually touches many blocks on every step, so each cause is told once."""
        if cause not in self._told:
            self._told[cause] = message
            notify(message)

    def start_afresh(self) -> None:
        self._told.clear()
        self.keys_used.clear()
        self.engines_used.clear()
        self.replaced_graphs = 0
