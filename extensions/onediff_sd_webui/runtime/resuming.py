"""Takes a call up again where its graphs halted, without making any of its graph breaks twice.

The model's code runs from the start with no arithmetic. At the last break that has run, each tensor that is alive gets
the value that the graphs gave it, and the code goes on from there.
"""

from collections.abc import Callable
from typing import Any

from ..capture.record import Recorder
from ..capture.structure import empty_in, flatten
from ..graph.nodes import INPUT, Ineligible
from .breaks import hand_back
from .routes import Answer, Halt


class Resumer:
    """Answers the recorder's breaks up to the halt, and then leaves them to whoever did so before."""

    def __init__(self, recorder: Recorder, halt: Halt, refusal: Ineligible | None) -> None:
        """`refusal`: why the rest of the call is not to be recorded."""
        self._recorder, self._halt, self._refusal = recorder, halt, refusal
        self._ahead = halt.passed[::-1]
        self._afterwards: Callable[..., Any] | None = recorder.on_break
        recorder.on_break, recorder.deferral.is_dry = self._on_break, True
        recorder.lies_apart = halt.passed[0][0].handover.written.__contains__  # as when the route was recorded

    def check_arrival(self) -> None:
        """Only a change to the model from another thread can keep its code from coming the same way."""
        if self._recorder.deferral.is_dry:
            raise RuntimeError("OneDiff cannot finish this call, because the model was changed while it ran")

    def _on_break(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder, (piece, form) = self._recorder, self._ahead.pop()
        handover = recorder.cut().handover
        tensors, outline = flatten((args, kwargs), [])
        slots = list(map(recorder.slots.find, tensors))
        assert piece.graph_break is not None
        wanted = [each if each >= 0 else None for each in piece.graph_break.slots]
        if (outline, slots, handover) != (piece.graph_break.outline, wanted, piece.handover):
            recorder.refuse("the model was changed while it ran")
            self.check_arrival()
        for slot in slots:
            if slot is not None:
                recorder.slots.share(slot)
        recorder.deferral.forget()
        if self._ahead:
            return hand_back(recorder, tensors, Answer(form=form, tensors=[empty_in(x).zero_() for x in form[1]]))
        for slot, tensor in recorder.slots.alive().items():
            if recorder.slots.owners[slot] != INPUT:
                tensor.data = self._halt.slots[slot]
        recorder.on_break, recorder.deferral.is_dry = self._afterwards, False
        if self._refusal:
            recorder.refuse(self._refusal)
        return hand_back(recorder, tensors, self._halt.answer)
