"""Makes an executable of one recorded piece, from top to bottom: plan, choose, rewrite, prepare, verify and keep."""

import hashlib
from collections.abc import Callable

from torch import Tensor, fx

from ..cache import machine
from ..cache.measurements import timed
from ..cache.memos import Memo
from ..cache.store import make_key
from ..capture.transcript import RecordedPiece
from ..engines.base import Engine, Runner, Task
from ..engines.diagnosis import EngineFailure, cause_of, is_the_machines_fault
from ..engines.program import Program
from ..engines.registry import ENGINES, REPLAY
from ..graph import serialise
from ..graph.nodes import Ineligible, Unsettled, main_device, results_of
from ..graph.numbers import lift_numbers
from ..modes.base import Plan
from ..modes.registry import MODES
from ..reporting import count
from .attention import choose_ways
from .choose import Choice
from .executable import Binding, Executable, Shortcut, Verified
from .job import Job
from .refusals import NOT_FINITE, Inexact, ModeDeclined, NotFinite
from .verify import can_verify, tolerance_for, verify


class PieceCompiler:
    """Lives only while its piece is compiled, since it holds the piece's tensors."""

    def __init__(self, job: Job, memo: Memo, piece: RecordedPiece, binding: Binding, reachable: list[Tensor]) -> None:
        self.numbers = lift_numbers(piece.graph, memo.numbers)
        self._job, self._memo, self._piece, self._binding, self._reachable = job, memo, piece, binding, reachable
        self._ways = choose_ways(piece.graph, piece.host_functions.attention, job.settings.graphs.measurements)  # type: ignore[arg-type]
        self._notices: list[str] = []

    def compile(self) -> Verified:
        functions, inputs = self._piece.host_functions, [*self._piece.inputs, *self.numbers]
        given = self._piece.graph, self._binding, inputs
        try:
            executable, outputs = functions.lend_to(self._with_modes, *given)
        except Inexact as reason:
            executable, outputs = self._as_recorded(*given, reason)
        return Verified(executable, executable(self._job, inputs, self._reachable, outputs))

    def _as_recorded(self, graph: fx.Graph, binding: Binding, inputs: list[Tensor], reason: Inexact) -> Verified:
        """On eager's own kernels. They may be the inexact ones, as torch's GroupNorm is for an image of one colour."""
        runner = ENGINES[REPLAY].prepare(Program(graph))
        try:
            tolerance = tolerance_for(graph, binding.host_functions.rounds_to_8_bits)
            found = self._verified(binding, inputs, tolerance, runner, REPLAY, make_key("as recorded"), "")
        except Inexact:
            # A host may hand over other values once a weight has become resident.
            raise (Unsettled(reason) if binding.host_functions.callees else reason) from None
        found.executable.notices = [f"{binding.region} runs on torch's own kernels, because with ours {reason}"]
        return found

    def _with_modes(self, graph: fx.Graph, binding: Binding, inputs: list[Tensor]) -> Verified:
        plans = self._plans(graph)
        while True:
            spare = [name for name in self._job.settings.alternatives if name in plans][1:]
            tried = {name: plan for name, plan in plans.items() if name not in spare}
            try:
                found = self._planned(graph, binding, inputs, tried)
            except Ineligible as reason:
                rewriting = [name for name, plan in tried.items() if plan.rewrite or plan.fit]
                if not rewriting or isinstance(reason, NotFinite):
                    raise
                for name in [reason.mode] if isinstance(reason, ModeDeclined) else rewriting:
                    self._note_that_it_is_off(name, reason)
                    del plans[name]
                if not isinstance(reason, ModeDeclined):
                    self._job.memory.derived.release()
            else:
                found.executable.notices += self._notices
                return found

    def _note_that_it_is_off(self, mode: str, reason: Ineligible) -> None:
        if mode not in self._job.settings.alternatives[:-1]:  # or the next one takes its place
            self._notices.append(f"{MODES[mode].noun} is off because {reason}")

    def _plans(self, graph: fx.Graph) -> dict[str, Plan]:
        """For as many of the modes that were asked for as suit the graph."""
        settings, plans = self._job.settings, dict[str, Plan]()
        for name in filter(settings.modes.__contains__, MODES):
            try:
                plan = MODES[name].plan(
                    graph, settings.modes[name], self._binding.is_part, settings.graphs.measurements
                )
                if plan and plan.split and any(other.split for other in plans.values()):
                    raise Ineligible("another mode already skips steps")
                plans.update({name: plan} if plan else {})
                if self._binding.is_part and MODES[name].spans_steps and self._job.memory.model() is None:
                    raise Ineligible("a function that runs in pieces has no blocks to skip; compile the module itself")
            except Ineligible as reason:
                self._note_that_it_is_off(name, reason)
        return plans

    def _planned(self, graph: fx.Graph, binding: Binding, inputs: list[Tensor], plans: dict[str, Plan]) -> Verified:
        for name, plan in plans.items():
            if split := plan.split:
                full = self._chosen(split.full, binding, inputs, plans)
                fewer = binding._replace(weight_slots=[binding.weight_slots[at] for at in split.shortcut_weights])
                short = self._chosen(split.shortcut, fewer, [*inputs, *full.outputs[len(results_of(graph)) :]], plans)
                full.executable.shortcut = Shortcut(
                    name, self._job.settings.modes[name], short.executable, split.answer
                )
                return full
        return self._chosen(graph, binding, inputs, plans)

    def _chosen(self, graph: fx.Graph, binding: Binding, inputs: list[Tensor], plans: dict[str, Plan]) -> Verified:
        """On the engine that was asked for, or that `auto` picks."""
        job, settings = self._job, self._job.settings
        values = [*inputs, *(self._reachable[slot] for slot in binding.weight_slots)]
        is_split = any(plan.split for plan in plans.values())  # then one graph hands its error on to the other
        plans = {name: plan.fit(graph, values) if plan.fit else plan for name, plan in plans.items()}
        plans = {name: plan for name, plan in plans.items() if plan.rewrite}
        task = Task(
            serialise.dumps(graph),
            main_device(graph),
            self._binding.is_part,
            {name: plan.rewrite for name, plan in plans.items() if plan.rewrite},
            " ".join(f"{n}={settings.modes[n]} {plans[n].identity} {machine.software(type(MODES[n]))}" for n in plans),
            settings.graphs,
            settings.subject,
            job.memory.derived.model_bytes,
            job.host.offloads_weights(),
            self._ways,
            job.lineup.channels_last,
        )
        own = tolerance_for(graph, binding.host_functions.rounds_to_8_bits)

        def verified(runner: Runner, *entry: str) -> Verified:
            used = {name: plan for name, plan in plans.items() if _shows_in(runner.program, plan)}
            tolerance = max([own, *(plan.tolerance for plan in (plans if is_split else used).values())])
            found = self._verified(binding, inputs, tolerance, runner, *entry)
            found.executable.modes = {name: settings.modes[name] for name in used}
            found.executable.may_overflow = any(plan.may_overflow for plan in used.values())
            return found

        def prepare(engine: Engine) -> Verified | None:
            _check(plans, engine.name)
            return self._prepared(task, verified, engine)

        chosen = Choice(job, task, prepare, lambda each: each.outputs(job, inputs, self._reachable)).make()
        job.may_overflow |= chosen.executable.may_overflow
        return chosen

    def _prepared(self, task: Task, verified: Callable[..., Verified], engine: Engine) -> Verified | None:
        """From memory, from the cache, or newly rewritten. None if a slow engine has yet to build it."""
        graphs, key = task.graphs, engine.key(task)
        layouts, build = task.layouts if engine.name == REPLAY else None, ENGINES.builds.find(key)
        program, digest = graphs.in_memory(key) or (None, "")
        if runner := engine.alive(task) or (program and engine.prepare(program, layouts)):
            found = verified(runner, engine.name, key, digest)
            return self._proven(key, digest, found)
        if key not in self._memo.verified and not engine.is_slow:
            self._expected()  # first, since nothing need be built if eager's own result is unsound
        product = build and build.product
        body, is_new = (product or graphs.read(key), bool(product)) if engine.is_slow else engine.obtain(task)
        if body is None:
            return None
        try:
            program, digest = engine.load(body), hashlib.sha256(body.encode()).hexdigest()[:32]
            found = verified(engine.prepare(program, layouts), engine.name, key, "" if is_new else digest)
        except Exception as error:
            if is_the_machines_fault(error) or isinstance(error, EngineFailure):
                raise  # which says nothing about the entry
            self._expected()  # nor does an error that eager raises too
            graphs.discard(key, "" if is_new else f"it was rejected: {cause_of(error)}")
            if is_new:
                raise
            return self._prepared(task, verified, engine)  # a fresh build shows whether the entry was to blame
        graphs.keep(key, (program, digest))
        if not is_new:
            count("cache_hits")
        elif build and graphs.is_writable:
            build.product = None
        return self._proven(key, digest, found)

    def _proven(self, key: str, digest: str, found: Verified) -> Verified:
        self._memo.verified[key] = digest
        return found

    def _verified(
        self,
        binding: Binding,
        inputs: list[Tensor],
        tolerance: float,
        runner: Runner,
        engine: str,
        key: str,
        digest: str,
    ) -> Verified:
        """A graph that has given eager's result on this machine before runs at once."""
        is_proven = digest and self._memo.verified.get(key) == digest and not self._job.settings.verifies_again
        expected = None if is_proven else self._expected()
        executable = Executable(runner, engine, key, binding, self._job)
        outputs, executable.first_seconds = timed(lambda: executable.outputs(self._job, inputs, self._reachable), ())
        if expected is not None:
            verify(outputs[: len(expected)], expected, tolerance)
        return Verified(executable, outputs)

    def _expected(self) -> list[Tensor]:
        if not can_verify(expected := self._piece.expected()):
            raise NotFinite(NOT_FINITE)
        return expected


def _shows_in(program: Program, plan: Plan) -> bool:
    return not plan.ops or any(op.name in plan.ops for op in program.body.ops)


def _check(plans: dict[str, Plan], engine: str) -> None:
    for name, plan in plans.items():
        try:
            if plan.check:
                plan.check(engine)
        except Ineligible as reason:
            raise ModeDeclined(name, reason) from None
