"""Answers a call from graphs: one piece, or several with a graph break after each but the last.

An unfamiliar result of a break is recorded as a new branch, until eight branches have never been reused.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ..capture.assumptions import Assumptions
from ..capture.edits import Containers
from ..capture.stored import Attribute
from ..capture.structure import Outline, flatten, layouts_of, rebuild
from ..capture.values import Handover
from ..graph.ambient import Ambient
from ..graph.nodes import Ineligible
from ..reporting import count
from .executable import Executable
from .job import Job


class Scope(enum.Enum):
    """How much of a model a region is."""

    MODEL = enum.auto()  # or a function
    TRANSFORMER = enum.auto()  # a model that is always divided, so that its equal blocks are built once
    BLOCK = enum.auto()
    LAYER = enum.auto()  # within a divided region


class RegionCall(NamedTuple):
    """One call of a region, taken apart."""

    region: str
    scope: Scope
    args: tuple[Any, ...]  # these two as `Host.graph_arguments` gave them
    kwargs: dict[str, Any]
    outline: Outline
    inputs: list[Tensor]
    objects: list[Any]
    stored: tuple[Attribute, ...]  # whose values are part of the outline and the inputs

    def containers(self) -> Containers:
        return Containers(self.args, self.kwargs, self.stored)


class Answer(NamedTuple):
    """What the op at a graph break gave."""

    result: Any = None
    error: Exception | None = None
    form: Any = None  # the result's outline and layouts; None if no graph can go on from it
    tensors: Sequence[Tensor] = ()  # those of the result that it was not given


class GraphBreak(NamedTuple):
    """A torch call that no graph can hold, and so is made between two pieces."""

    function: Callable[..., Any]
    outline: Outline  # of its arguments and keywords
    slots: list[int]  # of its tensors; for a weight, the complement of its slot among the region's
    objects: list[int]  # positions among the call's
    ambient: Ambient
    name: str
    cause: str

    def make(self, job: Job, tensors: list[Tensor], objects: list[Any]) -> Answer:
        job.report.breaks.add(self.name)
        job.tell(f"{self.name} runs outside the graph because {self.cause}", self.cause)
        layouts = layouts_of(tensors)
        try:
            result = self.ambient.call(
                self.function, *rebuild(self.outline, tensors, [objects[each] for each in self.objects])
            )
        except Exception as error:
            return Answer(error=error)
        try:
            given_and_new, (_, _, (_, outline)) = flatten((tensors, result))
        except Ineligible:
            return Answer(result)
        new = given_and_new[len(tensors) :]
        if layouts_of(tensors) != layouts or any(each.requires_grad for each in new):
            return Answer(result)
        return Answer(result, form=(outline, layouts_of(new)), tensors=new)


@dataclass(eq=False)
class Piece:
    """One graph, and what comes after it."""

    executable: Executable | None  # None where there is nothing to compute
    inputs: list[int]  # slots
    numbers: list[Tensor]  # its further inputs
    handover: Handover
    graph_break: GraphBreak | None = None
    next_slot: int = 0  # the first for the tensors that the break gives
    branches: dict[Hashable, Piece] = field(default_factory=dict)  # by the form of the break's answer
    result: Outline = None  # these two in the last piece: of the call's result, and of its edits to its arguments
    edits: Outline = None
    result_slots: Sequence[int] = ()

    def answer(self, call: RegionCall, slots: Mapping[int, Tensor]) -> Any:
        tensors = [slots[slot] for slot in self.result_slots]
        if self.edits:
            call.containers().apply(rebuild(self.edits, tensors))
        return rebuild(self.result, tensors)


class Halt(NamedTuple):
    """Where the graphs could not go on. The breaks up to here have run, and must not run again."""

    passed: list[tuple[Piece, Any]]  # each with the form of its break's answer
    slots: dict[int, Tensor]
    answer: Answer  # the last break's
    layouts: Mapping[str, Any]  # the route's
    failure: Exception | None = None  # of the piece after it


@dataclass(eq=False)
class Route:
    """All the pieces for one kind of call."""

    first: Piece
    executables: list[Executable]
    edits_arguments: bool
    layouts: dict[str, Any]  # of its torch calls' results, if it has breaks
    assumptions: Assumptions | None
    branch_count: int = 0
    unused_branches: set[Piece] = field(default_factory=set)  # since they were recorded

    def add_branch(self, halt: Halt, branch: Route) -> None:
        piece, form = halt.passed[-1]
        piece.branches[form], self.executables = branch.first, self.executables + branch.executables
        self.edits_arguments |= branch.edits_arguments
        self.layouts.update(branch.layouts)
        if branch.assumptions is not None:
            self.assumptions = self.assumptions or Assumptions()
            self.assumptions.include(branch.assumptions)
        self.branch_count += 1
        self.unused_branches.add(branch.first)

    def run(self, job: Job, call: RegionCall, reachable: list[Tensor]) -> Any:
        """The call's result, or a Halt. It raises only while no break has run."""
        piece, slots, halt = self.first, dict(enumerate(call.inputs)), None
        passed: list[tuple[Piece, Any]] = []
        if self.edits_arguments:
            call.containers().refuse_twins()
        while True:
            try:
                inputs = [*map(slots.__getitem__, piece.inputs), *piece.numbers]
                outputs = piece.executable(job, inputs, reachable) if piece.executable else []
            except Exception as error:
                if halt is None:
                    raise
                return halt._replace(failure=error)
            piece.handover.apply(slots, outputs)
            if (graph_break := piece.graph_break) is None:
                count("graph_calls")
                return piece.answer(call, slots)
            del inputs, outputs, halt
            answer = graph_break.make(
                job, [slots[x] if x >= 0 else reachable[~x] for x in graph_break.slots], call.objects
            )
            passed.append((piece, answer.form))
            slots.update(enumerate(answer.tensors, piece.next_slot))
            halt = Halt(passed, slots, answer, self.layouts)
            if answer.form not in piece.branches:
                return halt
            piece = piece.branches[answer.form]
            self.unused_branches.discard(piece)
