"""Answers a call from graphs: one piece, or several with a hole after each but the last."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ..capture.edits import Containers
from ..capture.guards import OWN_BLOCK, PACKED, Guards
from ..capture.holes import function_of
from ..capture.snapshot import Snapshot
from ..capture.structure import Outline, flatten, layouts_of, rebuild
from ..capture.values import Handover
from ..graph.ambient import Ambient
from ..graph.nodes import Ineligible
from ..reporting import count
from .executable import Executable
from .job import Job

ARGUMENT, MODULE, CONSTANT = "argument", "module", "constant"  # where a hole's objects come from


class Call(NamedTuple):
    region: str
    is_block: bool
    is_in_a_transformer: bool
    args: tuple[Any, ...]  # these two as `Host.graph_arguments` gave them
    kwargs: dict[str, Any]
    outline: Outline
    inputs: list[Tensor]
    objects: list[Any]
    token: Hashable  # the host's


class HoleCall(NamedTuple):
    outline: Outline  # of the callee, its arguments and its keywords
    tensors: list[int]  # each a place, or the complement of a weight's slot
    objects: list[tuple[str, Any]]
    ambient: Ambient
    runs_python: bool  # that may change anything
    name: str
    cause: str

    def given(self, call: Call, places: list[Any], reachable: list[Tensor], snapshot: Snapshot) -> Any:
        tensors = [places[each] if each >= 0 else reachable[~each] for each in self.tensors]
        objects = [
            call.objects[key] if source == ARGUMENT else snapshot.modules[key][1] if source == MODULE else key
            for source, key in self.objects
        ]
        return rebuild(self.outline, tensors, objects)

    def tell(self, job: Job) -> None:
        if self.cause != OWN_BLOCK:
            job.report.holes.add(self.name)
            job.tell(f"{self.name} runs outside the graph because {self.cause}", self.cause)
        if self.runs_python or self.cause == PACKED:
            is_a_layer = self.objects[0][0] == MODULE
            job.report.patched[self.name if is_a_layer else (self.name, *self.tensors)] = self.cause


class Answer(NamedTuple):
    """What a hole did."""

    given: Any  # its callee, arguments and keywords, as it left them
    result: Any = None
    error: Exception | None = None
    form: Any = None  # the result's outline and layouts; None if no graph can go on from it
    tensors: Sequence[Tensor] = ()  # those of the result that it was not given


def ask(hole: HoleCall, given: Any) -> Answer:
    """Runs the hole."""
    callee, args, kwargs = given
    before, _ = flatten(given, [], with_modules=True)
    layouts = layouts_of(before)
    try:
        result = hole.ambient.call(function_of(callee), args, kwargs)
    except Exception as error:
        return Answer(given, error=error)
    try:
        tensors, outline = flatten((given, result), objects := list[Any](), with_modules=True)
    except Ineligible:
        return Answer(given, result)
    is_as_it_was = (outline[2][0], len(objects), layouts_of(before)) == (hole.outline, len(hole.objects), layouts)
    fresh = tensors[len(before) :]
    needs_gradients = hole.ambient.gradients and any(each.requires_grad for each in fresh)
    if needs_gradients or not (is_as_it_was and all(map(operator.is_, tensors, before))):
        return Answer(given, result)
    return Answer(given, result, form=(outline[2][1], layouts_of(fresh)), tensors=fresh)


@dataclass(eq=False)
class Piece:
    executable: Executable | None  # None where two holes are neighbours
    inputs: list[int]  # places
    numbers: list[Tensor]  # its further inputs
    handover: Handover
    hole: HoleCall | None = None
    after: dict[Hashable, Piece] = field(default_factory=dict)  # by the form of the hole's answer
    result: Outline = None  # in the last piece: of the call's result and its edits, over the inputs and its own results

    def answer(self, call: Call, outputs: Sequence[Tensor]) -> Any:
        result, edits = rebuild(self.result, [*call.inputs, *outputs])
        if edits:
            Containers(call.args, call.kwargs).apply(edits)
        return result


class Halt(NamedTuple):
    """Where the graphs could not go on. The holes up to here have run, and must not run again."""

    passed: list[tuple[Piece, Any]]  # each with the form of its hole's answer
    places: list[Any]
    answer: Answer  # the last hole's
    snapshot: Snapshot  # from before that hole
    changed_the_model: bool = False
    failure: Exception | None = None  # of the piece after it


class Route:
    """All the pieces for one kind of call."""

    def __init__(self, first: Piece, executables: list[Executable], edits_arguments: bool) -> None:
        self.first = first
        self.executables = executables
        self.edits_arguments = edits_arguments
        self.forks = 0  # further forms that its holes' answers have had
        self.idle_forks: set[Piece] = set()  # those that never came again

    def add_fork(self, halt: Halt, fork: Route) -> None:
        piece, form = halt.passed[-1]
        piece.after[form], self.executables = fork.first, self.executables + fork.executables
        self.edits_arguments |= fork.edits_arguments
        self.forks += 1
        self.idle_forks.add(fork.first)

    def run(self, job: Job, call: Call, guards: Guards, reachable: list[Tensor]) -> Any:
        """The call's result, or a Halt. It raises only while no hole has run."""
        piece, places, halt = self.first, list[Any](call.inputs), None
        passed: list[tuple[Piece, Any]] = []
        if self.edits_arguments:
            Containers(call.args, call.kwargs).refuse_twins()
        while True:
            try:
                inputs = [*map(places.__getitem__, piece.inputs), *piece.numbers]
                outputs = piece.executable(job, inputs, reachable) if piece.executable else []
            except Exception as error:
                if halt is None:
                    raise
                return halt._replace(failure=error)
            if piece.hole is None:
                count("graph_calls")
                return piece.answer(call, outputs)
            piece.handover.apply(places, outputs)
            del inputs, outputs, halt
            piece.hole.tell(job)
            runs_before = job.report.unguarded_runs
            answer = ask(piece.hole, piece.hole.given(call, places, reachable, guards.snapshot))
            passed.append((piece, answer.form))
            places += answer.tensors
            halt = Halt(passed, places, answer, guards.snapshot)
            job.report.unguarded_runs += piece.hole.runs_python
            if job.report.unguarded_runs != runs_before:
                if (now := reachable_after_a_hole(job, call, guards)) is None:
                    return halt._replace(changed_the_model=True)
                reachable = now
            if answer.form not in piece.after:
                return halt
            piece = piece.after[answer.form]
            self.idle_forks.discard(piece)


def reachable_after_a_hole(job: Job, call: Call, guards: Guards) -> list[Tensor] | None:
    """None if the hole changed something that the rest of the graph rests on."""
    try:
        reachable, changed = guards.check_again()
        return None if changed or job.host.token() != call.token else reachable
    except Ineligible:
        return None
