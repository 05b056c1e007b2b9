"""A verified graph, bound to one region's weights for one kind of call."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..capture.attention import HostAttention
from ..capture.low_rank import Updates
from ..engines.base import Arguments, Runner
from ..engines.builds import Build
from ..engines.diagnosis import Finding
from ..engines.registry import ENGINES
from ..graph.ambient import plain_torch
from ..kernels.attention import lending
from ..modes.base import Level, Step
from ..weights import equality
from ..weights.derived import Wanted
from ..weights.digests import version_of
from .job import Job
from .timing import Timing


class Binding(NamedTuple):
    """How a graph meets its region."""

    region: str
    piece: str
    weight_slots: list[int]
    updates: Updates
    attention: HostAttention | None
    is_part: bool  # of a step, which has many of them
    is_in_a_block: bool


class Shortcut(NamedTuple):
    """The second graph of a mode that splits the recording."""

    mode: str
    level: Level
    executable: Executable
    answer: Callable[[Step], list[Tensor]]


class Executable:
    def __init__(self, runner: Runner, engine: str, key: str, binding: Binding, job: Job) -> None:
        self.runner, self.engine, self.key = runner, engine, key
        self.subject = job.settings.subject
        self.timing: Timing | None = None
        self.modes: dict[str, Level] = {}  # those whose passes it went through
        self.checks: list[Callable[[Sequence[Tensor]], None]] = []  # those modes', of each result
        self.shortcut: Shortcut | None = None
        self.notices: list[str] = []  # why this is not the engine or the mode that was asked for
        self.obstacle: Finding | None = None  # why that engine cannot run
        self.awaited: Build | None = None  # the build of that engine
        self.rivals: list[str] = []  # the keys of builds that `auto` would time against it
        self.expires_at = math.inf  # when `auto` has reason to time it again
        self._chosen_at = job.now
        self._binding = binding
        self._identity = object()

    @property
    def keys(self) -> list[str]:
        """Those of its graphs, and of the builds that will replace them."""
        own = [self.key, self.awaited.key] if self.awaited else [self.key]
        return own + self.shortcut.executable.keys if self.shortcut else own

    def is_outdated(self, job: Job) -> bool:
        """Whether the engine should be chosen again."""
        if self.shortcut is not None and self.shortcut.executable.is_outdated(job):
            return True
        if self.awaited is not None:
            return job.waits or job.may_switch_to(self.awaited)
        if not job.settings.times:
            return False
        rivals = (build for build in map(ENGINES.builds.find, self.rivals) if build and not build.failure)
        return self.expires_at < job.now or any(self._chosen_at < build.finished_at < job.now for build in rivals)

    def arguments(self, job: Job, inputs: Sequence[Tensor], reachable: list[Tensor]) -> Arguments:
        """With the graph's weights as they are now. Every check of values is made here."""
        program, version, memory = self.runner.program, job.host.weights_version(), job.memory
        if self._binding.updates:
            reachable = memory.merged[self._binding.piece].put_into(reachable, self._binding.updates, version)
        memory.derived.drop_replaced(self._binding.piece, reachable)
        weights = list(map(reachable.__getitem__, self._binding.weight_slots))
        if job.settings.turns_filters:
            memory.filters.turn(self._binding.region, map(weights.__getitem__, program.filters))
        wanted = [
            Wanted(each.op, {i: inputs[i] for i in each.inputs}, [weights[i] for i in each.weights], each.bytes)
            for each in program.derived
        ]
        halves: list[Any] = [inputs[position].chunk(2) for position in program.halved_inputs]
        derived, are_equal = memory.derived.fetch(wanted, version, halves, self._binding.is_part)
        shares_halves = bool(halves) and are_equal
        kept = self._of_the_prompt(job, inputs, weights, version)
        return Arguments(inputs, weights, derived, job.settings.capture_lasts, version, shares_halves, job.tell, kept)

    def _of_the_prompt(self, job: Job, inputs: Sequence[Tensor], weights: list[Tensor], version: Hashable) -> Any:
        """On a GPU, comparing the prompt waits for all work. So only a step's first piece does, and no block."""
        program, binding, memory = self.runner.program, self._binding, job.memory
        if program.per_prompt is None:
            return None
        on_cpu = all(map(equality.reads_are_free, inputs))
        if binding.is_in_a_block and not on_cpu:
            return None
        sources, budget = program.per_prompt.sources(inputs, weights), memory.derived.budget_for_prompts(on_cpu)
        size = program.per_prompt.bytes
        return memory.prompts.fetch(binding.piece, program.of_the_prompt, sources, version, size, budget)

    def outputs(self, job: Job, inputs: Sequence[Tensor], reachable: list[Tensor]) -> list[Tensor]:
        """Of its own graph, whatever step this is."""
        with plain_torch(), job.memory.derived.lock, lending(self._binding.attention):
            outputs = self.runner(self.arguments(job, inputs, reachable))
        for check in self.checks:
            check(outputs)
        return outputs

    def __call__(self, job: Job, inputs: list[Tensor], reachable: list[Tensor], known: Any = None) -> list[Tensor]:
        """`known` is its outputs, for the call that verified it: a mode must see a cold start as it does a warm one."""

        def run_full() -> list[Tensor]:
            return self.outputs(job, inputs, reachable) if known is None else known

        def run_shortcut(further: Sequence[Tensor]) -> list[Tensor]:
            assert self.shortcut is not None
            outputs = self.shortcut.executable.outputs(job, [*inputs, *further], reachable)
            job.report.modes[self.shortcut.mode] = self.shortcut.level
            return outputs

        if self.shortcut is None:
            outputs = run_full()
        else:
            source = (self._identity, tuple(map(id, reachable)), tuple(map(version_of, reachable)))
            state = vars(job.memory.between_steps).setdefault(self.shortcut.mode, {})
            step = Step(inputs, source, job.host.sampling(), state, job.tell, run_full, run_shortcut)
            with plain_torch():
                outputs = self.shortcut.answer(step)
        job.report.engines.add(self.engine)
        job.report.keys.add(self.key)
        job.report.sped_up.add(self._binding.region)
        job.report.modes.update(self.modes)
        for notice in self.notices:
            job.tell(notice)
        return outputs


class Verified(NamedTuple):
    executable: Executable
    outputs: list[Tensor]  # for the call that was recorded
