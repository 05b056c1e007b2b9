"""Cuts a recording at each graph break: has the piece before it compiled and run, and then makes the call for real."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..capture.canonical import name_of
from ..capture.record import Recorder
from ..capture.structure import flatten, rebuild
from ..capture.transcript import RecordedPiece
from ..capture.values import SHARED
from ..graph.ambient import Ambient
from ..graph.nodes import Ineligible, Unsettled
from .job import Job
from .refusals import as_refusal
from .routes import Answer, GraphBreak, Piece, RegionCall


class Cutter:
    """Collects the pieces of one recording."""

    def __init__(
        self,
        job: Job,
        call: RegionCall,
        recorder: Recorder,
        weight_slot: Callable[[Tensor], int | None],
        compile_piece: Callable[[RecordedPiece], tuple[Piece, list[Tensor]]],  # with its results
    ) -> None:
        self.pieces: list[tuple[Piece, Hashable]] = []  # each with the form of its break's answer
        self._job, self._call, self._recorder = job, call, recorder
        self._weight_slot, self._compile_piece = weight_slot, compile_piece

    def on_break(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        try:
            piece, graph_break, tensors = self._cut(function, (args, kwargs))
        except Exception as error:
            recorder.refuse(as_refusal(error))
            if recorder.deferral.error:
                raise recorder.deferral.error from None
            return function(*args, **kwargs)
        answer = graph_break.make(self._job, tensors, self._call.objects)
        self.pieces.append((piece, answer.form))
        return hand_back(recorder, tensors, answer)

    def _cut(self, function: Any, given: Any) -> tuple[Piece, GraphBreak, list[Tensor]]:
        recorder, own = self._recorder, list(map(id, self._call.objects))
        if torch._C._len_torch_function_stack():
            raise Ineligible(f"it calls {name_of(function)} under another torch mode")
        tensors, outline = flatten(given, objects := list[Any]())
        if stranger := next((x for x in objects if id(x) not in own or type(x) is not torch.Generator), None):
            raise Ineligible(f"it uses a {type(stranger).__name__} that is not one of its arguments")
        recorded = recorder.cut()
        slots = list(map(self._slot_of, tensors))
        piece, outputs = self._compile_piece(recorded)
        fill(recorder, recorded, outputs)
        name, cause = f"a part of {self._call.region}", f"graphs cannot hold this call of {name_of(function)}"
        positions = [own.index(id(each)) for each in objects]
        piece.graph_break = GraphBreak(function, outline, slots, positions, Ambient.now(), name, cause)
        piece.next_slot = recorder.slots.count
        return piece, piece.graph_break, tensors

    def _slot_of(self, tensor: Tensor) -> int:
        if (slot := self._recorder.slots.find(tensor)) is not None:
            self._recorder.slots.share(slot)
            return slot
        if (slot := self._weight_slot(tensor)) is None:
            raise Ineligible(f"it uses a tensor of shape {tuple(tensor.shape)} that is neither an input nor a weight")
        return ~slot


def fill(recorder: Recorder, recorded: RecordedPiece, outputs: list[Tensor]) -> dict[int, Tensor]:
    """The model's tensors get the graph's values, so that this call gives the pixels of every later one.

    Returns what the slots then hold.
    """
    deferral, alive = recorder.deferral, recorder.slots.alive()
    new = {slot: tensor for slot, tensor in alive.items() if slot >= recorded.handover.first}
    if deferral.has_others_than(new.values()):
        deferral.catch_up()
    deferral.forget()
    deferral.use_what_was_learned()
    slots = {**dict(zip(recorded.input_slots, recorded.inputs, strict=True)), **alive}
    recorded.handover.apply(slots, outputs)
    for slot, tensor in new.items():
        tensor.data = slots[slot]
    return slots


def hand_back(recorder: Recorder, given: list[Tensor], answer: Answer) -> Any:
    """The break's result for the model's code, which gave it these tensors."""
    if answer.error is not None:
        recorder.refuse(Unsettled(f"one of its calls raised {type(answer.error).__name__}"))
        raise answer.error
    if answer.form is None:
        recorder.refuse(Unsettled("one of its calls changes a tensor's shape in place, or returns an object"))
        return answer.result
    aliases = [each.data for each in answer.tensors]  # which only the model holds, so that its code ends their lives
    for each in aliases:
        recorder.slots.add(each, SHARED)
    return rebuild(answer.form[0], [*given, *aliases])
