"""A verified graph, bound to one region's weights for one kind of call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..capture.low_rank import Updates
from ..engines.base import Arguments, Runner
from ..engines.builds import Build
from ..engines.diagnosis import Finding
from ..engines.registry import ENGINES
from ..graph.ambient import plain_torch
from ..graph.host_calls import HostFunctions
from ..modes.base import Level, Step
from ..weights import equality
from ..weights.derived import Wanted
from ..weights.digests import version_of
from .job import Job
from .overflow import refuse_overflow
from .verdicts import Lineup


class Binding(NamedTuple):
    """How a graph meets its region."""

    region: str
    piece: str
    weight_slots: list[int]
    updates: Updates
    host_functions: HostFunctions
    called_whole: Mapping[str, str]  # the layers that nodes call as they are, with the causes
    is_part: bool  # of a step, which has many of them
    is_nested: bool  # its region is a block or a layer


class Shortcut(NamedTuple):
    """The second graph of a mode that splits the recording."""

    mode: str
    level: Level
    executable: Executable
    answer: Callable[[Step], list[Tensor]]


class Executable:
    """Runs one piece on the weights as they are at that moment, and reports what ran."""

    def __init__(self, runner: Runner, engine: str, key: str, binding: Binding, job: Job) -> None:
        self.runner, self.engine, self.key = runner, engine, key
        self.subject = job.settings.subject
        self.lineup = job.lineup  # the latest that it was found to suit
        self.measured = job.measured
        self.first_seconds = 0.0  # until its first run returned
        self.modes: dict[str, Level] = {}  # those whose passes it went through
        self.may_overflow = False  # because of those
        self.shortcut: Shortcut | None = None
        self.notices: list[str] = []  # why this is not the engine or the mode that was asked for
        self.obstacle: Finding | None = None  # why that engine cannot run
        self.awaited: Build | None = None  # the build of that engine
        self.rivals: list[str] = []  # the keys of builds that `auto` would time against it
        self._chosen_at, self._chosen_for = job.now, job.lineup
        self._binding = binding
        self._identity = object()

    @property
    def keys(self) -> list[str]:
        """Those of its graphs, and of the builds that will replace them."""
        own = [self.key, self.awaited.key] if self.awaited else [self.key]
        return own + self.shortcut.executable.keys if self.shortcut else own

    @property
    def may_be_captured(self) -> bool:
        return self.runner.program.capture_device is not None

    @property
    def turns_images(self) -> bool:
        """Channels-last, on a GPU."""
        return bool(self.runner.program.channels_last_weights)

    def suits(self, lineup: Lineup) -> bool:
        own = self._chosen_for
        return lineup.engine in (own.engine, self.engine) and lineup.channels_last == own.channels_last

    def is_outdated(self, job: Job) -> bool:
        """Whether the engine should be chosen again."""
        if job.lineup is not self.lineup:
            if not self.suits(job.lineup):
                return True
            self.lineup = job.lineup
        if self.shortcut is not None and self.shortcut.executable.is_outdated(job):
            return True
        if self.awaited is not None:
            return job.waits or job.may_switch_to(self.awaited)
        if not job.settings.times:
            return False
        rivals = (build for build in map(ENGINES.builds.find, self.rivals) if build and not build.failure)
        return any(self._chosen_at < build.finished_at < job.now for build in rivals)

    def arguments(self, job: Job, inputs: Sequence[Tensor], reachable: list[Tensor]) -> Arguments:
        """With the graph's weights as they are now. Every check of values is made here."""
        program, binding, version, memory = self.runner.program, self._binding, job.host.weights_version(), job.memory
        weights = list(map(reachable.__getitem__, binding.weight_slots))
        if binding.updates:
            merged = memory.merged[binding.piece].copies(reachable, binding.updates, version)
            weights = list(map(merged.get, binding.weight_slots, weights))
        if program.derived or memory.derived.holds_any:
            memory.derived.drop_replaced(binding.region, dict(zip(binding.weight_slots, map(id, weights), strict=True)))
        if program.channels_last_weights and job.settings.channels_last:
            memory.channels_last.turn(binding.region, map(weights.__getitem__, program.channels_last_weights))
        lasts, at_once = job.settings.capture_lasts if job.lineup.captures else 0, job.captures_at_once
        if not (program.derived or program.halved_inputs or program.per_prompt):
            return Arguments(inputs, weights, (), lasts, version, False, job.tell, None, at_once)
        wanted = [
            Wanted(each.op, {i: inputs[i] for i in each.inputs}, [weights[i] for i in each.weights], each.bytes)
            for each in program.derived
        ]
        halves: list[Any] = [inputs[position].chunk(2) for position in program.halved_inputs]
        derived, are_equal = memory.derived.fetch(wanted, version, halves, binding.is_part)
        shares_halves = bool(halves) and are_equal
        kept = self._of_the_prompt(job, inputs, weights, version) if program.per_prompt else None
        return Arguments(inputs, weights, derived, lasts, version, shares_halves, job.tell, kept, at_once)

    def _of_the_prompt(self, job: Job, inputs: Sequence[Tensor], weights: list[Tensor], version: Hashable) -> Any:
        """On a GPU, comparing the prompt waits for all work. So only a step's first piece does, and no block."""
        program, binding, memory = self.runner.program, self._binding, job.memory
        assert program.per_prompt is not None
        on_cpu = all(map(equality.reads_are_free, inputs))
        if binding.is_nested and not on_cpu:
            return None
        sources, budget = program.per_prompt.sources(inputs, weights), memory.derived.budget_for_prompts(on_cpu)
        size = program.per_prompt.bytes
        return memory.prompts.fetch(binding.piece, program.of_the_prompt, sources, version, size, budget)

    def outputs(self, job: Job, inputs: Sequence[Tensor], reachable: list[Tensor]) -> list[Tensor]:
        """Of its own graph, whatever step this is."""
        with plain_torch(), job.memory.derived.lock:
            functions, arguments = self._binding.host_functions, self.arguments(job, inputs, reachable)
            is_alone = not (functions.callees or functions.attention)
            outputs: list[Tensor] = self.runner(arguments) if is_alone else functions.lend_to(self.runner, arguments)
        if self.may_overflow:
            refuse_overflow(job, outputs)
        return outputs

    def __call__(self, job: Job, inputs: list[Tensor], reachable: list[Tensor], known: Any = None) -> list[Tensor]:
        """`known` is its outputs, for the call that verified it: a mode must see a cold start as it does a warm one."""
        if self.shortcut is not None:
            outputs = self._answer_step(self.shortcut, job, inputs, reachable, known)
        else:
            outputs = self.outputs(job, inputs, reachable) if known is None else known
        report = job.report
        report.graph_runs += 1
        report.engines.add(self.engine)
        report.keys.add(self.key)
        report.sped_up.add(self._binding.region)
        report.modes.update(self.modes)
        if self._binding.called_whole and not self._binding.called_whole.keys() <= report.breaks:
            job.report_layers(self._binding.called_whole)
        for notice in self.notices:
            job.tell(notice)
        return outputs

    def _answer_step(
        self, shortcut: Shortcut, job: Job, inputs: list[Tensor], reachable: list[Tensor], known: Any
    ) -> list[Tensor]:
        def run_full() -> list[Tensor]:
            return self.outputs(job, inputs, reachable) if known is None else known

        def run_shortcut(further: Sequence[Tensor]) -> list[Tensor]:
            outputs = shortcut.executable.outputs(job, [*inputs, *further], reachable)
            job.report.modes[shortcut.mode] = shortcut.level
            return outputs

        strengths = tuple(each.strength for updates in self._binding.updates.values() for each in updates)
        source = (self._identity, tuple(map(id, reachable)), tuple(map(version_of, reachable)), strengths)
        state = vars(job.memory.between_steps).setdefault(shortcut.mode, {})
        with plain_torch():
            return shortcut.answer(Step(inputs, source, job.host.sampling(), state, job.tell, run_full, run_shortcut))


class Verified(NamedTuple):
    """An executable that has given eager's result."""

    executable: Executable
    outputs: list[Tensor]  # for the call that was recorded
