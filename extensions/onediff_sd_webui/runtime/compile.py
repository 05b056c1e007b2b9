"""The cold path, from top to bottom: record a call, and then plan, rewrite, prepare, verify and keep each piece."""

import functools
import hashlib
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from ..cache import machine
from ..cache.store import make_key
from ..capture.edits import CHANGES_ITS_ARGUMENTS, Containers, Edits
from ..capture.guards import Guards, refuse_gradients
from ..capture.low_rank import Collector, has_room_for_copies
from ..capture.observer import Observer
from ..capture.record import Recorder, Recording
from ..capture.structure import flatten, layouts_of, rebuild
from ..engines.base import Engine, Runner, Task
from ..engines.diagnosis import EngineFailure, cause_of, is_the_machines_fault
from ..engines.registry import ENGINES, REPLAY
from ..graph import serialise
from ..graph.ambient import Ambient, no_garbage_collection
from ..graph.nodes import Ineligible, Unsettled, main_device, results_of
from ..graph.numbers import lift_numbers
from ..modes.base import Plan
from ..modes.registry import MODES
from ..reporting import count
from .attention import choose_ways
from .choose import Choice
from .cutting import Cutter, eager_regions
from .executable import Binding, Executable, Shortcut, Verified
from .job import Job
from .pieces import Call, Halt, Piece
from .refusals import NOT_FINITE, WRITES_STATE, NewHoles, NotFinite, WritesState
from .verify import can_verify, tolerance_for, verify


class Compilation:
    def __init__(self, job: Job, guards: Guards, call: Call, kind: str) -> None:
        """`kind` names the model's class. It only keeps memos small, and finds no graph."""
        self.executables: list[Executable] = []
        self.has_new_numbers = False
        self._job, self._guards, self._call = job, guards, call
        self.edits_arguments = False
        self._containers = Containers(call.args, call.kwargs)
        layouts = str(layouts_of(call.inputs))
        device = next((each.device for each in call.inputs if not each.is_cpu), torch.device("cpu"))
        self._memo_key = make_key("memo", kind, layouts, str(Ambient.now().autocast), machine.identity(device))
        self._memo = job.settings.graphs.memo(self._memo_key)
        self._recorder = Recorder(call.inputs, self._find_weight, self._memo.layouts)
        model = job.memory.model()  # a block's copies must leave room for those of all the others
        modules = [module for _, module in guards.snapshot.modules] if model is None else list(model.modules())
        has_room = has_room_for_copies(modules, job.memory.merged_bytes)
        self._loras = Collector(self._find_weight, has_room, guards.snapshot.in_holes.__contains__)
        self._observer = Observer(job.host, guards, self._recorder, self._loras, call.is_in_a_transformer)
        self._cutter = Cutter(job, call, guards, self._recorder, self._observer, self._piece_before_a_hole)

    @property
    def has_computed(self) -> bool:
        """Whether some of the model's arithmetic was done eagerly."""
        return self._recorder.deferral.has_computed

    @property
    def is_lost(self) -> bool:
        return self._cutter.lost is not None

    def record(self, call: Callable[[], Any], objects: list[Any], halt: Halt | None, after: Ineligible | None) -> Any:
        """Runs the model's code. Its result may be hollow until `finish` or `eager_result`. See `Cutter.listening`."""
        count("recordings")
        self._job.memory.filters.restore()
        try:
            with (
                no_garbage_collection(),  # or the observer would take other people's finalisers for patches
                eager_regions(),
                self._cutter.listening(halt, after, objects),
                self._recorder.listening(),
                self._observer.observing(sys._getframe()),
            ):
                return call()
        except BaseException:
            if self._guards.written_to():  # it may have stored a hollow tensor
                self._recorder.catch_up()
            raise

    def eager_result(self, recorded: Any) -> Any:
        self._recorder.catch_up()
        if error := self._recorder.deferral.error:
            raise error
        return recorded

    def finish(self, recorded: Any) -> tuple[Piece, Any]:
        """The first new piece, and the call's result. Raises Ineligible where eager should answer."""
        guards, call, recorder = self._guards, self._call, self._recorder
        if self._observer.is_mendable:
            raise NewHoles(str(recorder.refusal))
        if guards.written_to():
            raise WritesState(str(recorder.refusal or WRITES_STATE))
        guards.refuse_patches()  # again, since the code may have led to more modules
        answer = recorded, self._edits()
        tensors, (_, _, (_, outline)) = flatten((call.inputs, answer))
        if flatten((call.inputs, rebuild(outline, tensors)))[1][2][1] != outline:
            raise Ineligible("its result cannot be put together again from its parts")
        results = tensors[len(call.inputs) :]
        piece, outputs = self._piece_if_any(recorder.finish(results), is_whole=not self._cutter.has_met_a_hole)
        if recorder.deferral.has_others_than(results):
            recorder.deferral.catch_up()
        for hollow, output in zip(results, outputs, strict=False):
            if recorder.deferral.is_hollow(hollow):
                hollow.data = output
        piece.result = outline
        result = piece.answer(call, outputs)
        for earlier, form in reversed(self._cutter.pieces):
            earlier.after[form], piece = piece, earlier
        self._memo.layouts.update(recorder.deferral.learned)
        settings, latest = self._job.settings, self.executables[-1].key if self.executables else ""
        settings.graphs.keep_memo(self._memo_key, self._memo, settings.subject, latest)
        self._job.report.keys.add(self._memo_key)
        return piece, result

    def _edits(self) -> Edits:
        """To the lists and dicts among the arguments. Any other change to those is refused."""
        call, edits = self._call, self._containers.edits(may_drop_tensors=self._call.is_block)
        self._containers.undo(edits)
        try:
            inputs, outline = flatten((call.args, call.kwargs), [])
        finally:
            self._containers.apply(edits)
        if outline != call.outline or not all(map(operator.is_, inputs, call.inputs)):
            raise Ineligible(CHANGES_ITS_ARGUMENTS)
        self.edits_arguments = bool(edits)
        return edits

    def _find_weight(self, tensor: Tensor) -> int | None:
        slot = self._guards.snapshot.slot_of(tensor)
        return 0 if slot is None and self._cutter.is_retracing else slot  # a hole may have replaced it

    def _piece_before_a_hole(self, recording: Recording) -> tuple[Piece, list[Tensor]]:
        try:
            return self._piece_if_any(recording, is_whole=False)
        finally:
            self._job.memory.filters.restore()

    def _piece_if_any(self, recording: Recording, is_whole: bool) -> tuple[Piece, list[Tensor]]:
        if not results_of(recording.graph):
            return Piece(None, [], [], recording.handover), []
        return self._piece(recording, is_whole)

    def _piece(self, recording: Recording, is_whole: bool) -> tuple[Piece, list[Tensor]]:
        job, call, graph, snapshot = self._job, self._call, recording.graph, self._guards.snapshot
        self._reachable, self._recording = snapshot.tensors(), recording
        self._is_part, self._notices = call.is_block or not is_whole, list[str]()
        refuse_gradients(call.inputs, self._reachable)
        if any(snapshot.slot_of(tensor) is not None for tensor in call.inputs):
            raise Unsettled("one of its inputs is also one of its weights")
        if not job.memory.derived.model_bytes:  # a function's
            job.memory.derived.fit_to(self._reachable)
        updates, name = self._loras.updates_for(recording), f"{call.region} {len(self.executables)}"
        if not updates:
            job.memory.merged.pop(name, None)
        binding = Binding(
            call.region, name, recording.weight_slots, updates, recording.attention, self._is_part, call.is_block
        )
        numbers = lift_numbers(graph, self._memo.numbers)
        self.has_new_numbers |= bool(numbers)
        inputs = [*recording.inputs, *numbers]
        try:
            executable, outputs = self._with_modes(graph, binding, inputs)
        finally:
            del self._recording, self._reachable  # they would keep tensors alive
        self.executables.append(executable)
        outputs = executable(job, inputs, snapshot.tensors(), outputs)
        return Piece(executable, recording.input_places, numbers, recording.handover), outputs

    def _with_modes(self, graph: fx.Graph, binding: Binding, inputs: list[Tensor]) -> Verified:
        self._ways = choose_ways(graph, binding.attention, self._job.settings.graphs.measurements)
        plans = self._plans(graph)
        try:
            found = self._planned(graph, binding, inputs, plans)
        except Ineligible as reason:
            rewriting = [name for name, plan in plans.items() if plan.rewrite or plan.fit]
            if not rewriting or isinstance(reason, NotFinite):
                raise
            self._notices += [f"{MODES[name].noun} is off because {reason}" for name in rewriting]
            self._job.memory.derived.release()
            found = self._planned(graph, binding, inputs, {n: plans[n] for n in plans if n not in rewriting})
        found.executable.notices += self._notices
        return found

    def _plans(self, graph: fx.Graph) -> dict[str, Plan]:
        """For as many of the modes that were asked for as suit the graph."""
        settings, plans = self._job.settings, dict[str, Plan]()
        for name, level in settings.modes.items():
            try:
                plan = MODES[name].plan(graph, level, self._is_part, settings.graphs.measurements)
                if plan and plan.split and any(other.split for other in plans.values()):
                    raise Ineligible("another mode already skips steps")
                plans.update({name: plan} if plan else {})
                if self._is_part and MODES[name].spans_steps and self._job.memory.model() is None:
                    raise Ineligible("a function that runs in pieces has no blocks to skip; compile the module itself")
            except Ineligible as reason:
                self._notices.append(f"{MODES[name].noun} is off because {reason}")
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
        plans = {name: plan.fit(graph, values) if plan.fit else plan for name, plan in plans.items()}
        plans = {name: plan for name, plan in plans.items() if plan.rewrite}
        task = Task(
            serialise.dumps(graph),
            main_device(graph),
            self._is_part,
            {name: plan.rewrite for name, plan in plans.items() if plan.rewrite},
            " ".join(f"{n}={settings.modes[n]} {plans[n].identity} {machine.software(type(MODES[n]))}" for n in plans),
            settings.graphs,
            settings.subject,
            job.memory.derived.model_bytes,
            job.host.offloads_weights(),
            self._ways,
        )
        tolerance = max([tolerance_for(graph), *(plan.tolerance for plan in plans.values())])
        prepare = functools.partial(self._prepared, task, functools.partial(self._verified, binding, inputs, tolerance))
        choice = Choice(job, task, prepare, lambda each: each.outputs(job, inputs, self._reachable))
        chosen = choice.make()
        chosen.executable.modes = {name: settings.modes[name] for name in task.mode_passes}
        chosen.executable.checks = [plan.check for plan in plans.values() if plan.check]
        return chosen

    def _prepared(self, task: Task, verified: Callable[..., Verified], engine: Engine) -> Verified | None:
        """From memory, from the cache, or newly rewritten. None if a slow engine has yet to build it."""
        graphs, key = task.graphs, engine.key(task)
        layouts, build = task.layouts if engine.name == REPLAY else None, ENGINES.builds.find(key)
        program, digest = graphs.in_memory(key) or (None, "")
        if runner := engine.alive(task) or (program and engine.prepare(program, layouts)):
            return verified(runner, engine.name, key, digest)
        if key not in self._memo.verified:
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
        self._memo.verified[key] = digest
        if not is_new:
            count("cache_hits")
        elif build and graphs.is_writable:
            build.product = None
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
        outputs = executable.outputs(self._job, inputs, self._reachable)
        if expected is not None:
            verify(outputs[: len(expected)], expected, tolerance)
            self._memo.verified[key] = digest  # of a new build, it is filled in once that is kept
        return Verified(executable, outputs)

    def _expected(self) -> list[Tensor]:
        if not can_verify(expected := self._recording.expected()):
            raise NotFinite(NOT_FINITE)
        return expected
