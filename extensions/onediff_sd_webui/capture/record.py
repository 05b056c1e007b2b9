"""Records one call as a graph, or as several pieces. A refusal never disturbs the call: it only ends the recording.

A TorchFunctionMode writes each torch call into a torch.fx.Graph, and a TorchDispatchMode catches those that bypass it.
The graph holds no weights and no names, so equal blocks have equal graphs. Autocast becomes explicit casts, inferred
from each result's dtype. An in-place write becomes a pure op, and a changed input is copied back afterwards, so a graph
can fail without changing its caller's tensors.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ..graph.nodes import (
    INPUT,
    WEIGHT,
    Ineligible,
)
from . import collectives, mode_stacks
from .assumptions import Assumptions
from .attention import AttentionSpan
from .canonical import (
    breaks_the_graph,
    name_of,
    writes_first_argument,
)
from .deferral import Deferral
from .footprints import Footprint
from .library_ops import LibraryCall, library_call, library_of
from .structure import flatten, rebuild
from .transcript import RecordedPiece, Transcript
from .values import PRIVATE, SHARED, Slots
from .vouched import HostCall, Loan


class Recorder:
    """Hears each torch call from `start` to `stop`, and decides whether it is made, noted or a graph break."""

    def __init__(
        self,
        inputs: Sequence[Tensor],
        find_weight: Callable[[Tensor], int | None],
        layouts: Mapping[str, Any] | None = None,
        op_libraries: Collection[str] = (),
    ) -> None:
        self.refusal: Ineligible | None = None
        self.paused = False
        self.on_break: Callable[..., Any] | None = None  # makes a call that no graph can hold
        self.deferral = Deferral(layouts or {})
        self.slots = Slots(inputs)
        self.transcript = Transcript(inputs, self.slots, find_weight)
        self.assumptions = Assumptions()
        self.lies_apart: Callable[[int], bool] = lambda slot: False  # whether a write to this input changes no other
        self._inputs, self._find_weight, self._op_libraries = inputs, find_weight, op_libraries
        self._is_first_piece = True
        self._listeners = _FunctionListener(self), _DispatchListener(self)
        self._busy = self._meets_collectives = False

    @property
    def is_recording(self) -> bool:
        return not (self._busy or self.paused or self.refusal)

    def refuse(self, reason: str | Ineligible) -> None:
        self.note_refusal(reason)
        self.catch_up()

    def note_refusal(self, reason: str | Ineligible) -> None:
        self.refusal = self.refusal or (Ineligible(reason) if isinstance(reason, str) else reason)

    def catch_up(self) -> None:
        """Before code that could read a tensor's values unheard. An error waits in `deferral.error`."""
        with contextlib.suppress(Exception):
            self.unheard(self.deferral.catch_up)

    def start(self) -> None:
        mode_stacks.push(self._listeners)

    def stop(self) -> None:
        mode_stacks.remove(self._listeners)

    def record(self, function: Callable[..., Any], *args: Any) -> Any:
        """For a call that needs no guards."""
        try:
            self.start()
            return function(*args)
        finally:
            self.stop()

    def unheard(self, function: Callable[..., Any], *args: Any) -> Any:
        was_busy, self._busy = self._busy, True
        try:
            return mode_stacks.call_without(self._listeners, function, *args)
        finally:
            self._busy = was_busy

    def cut(self, outputs: Sequence[Tensor] | None = None) -> RecordedPiece:
        """The piece that ends here: at a graph break, or with the call's `outputs`."""
        if self.refusal:
            raise self.refusal
        piece, self._is_first_piece = self.transcript.cut(outputs, self._compute), False
        if piece.handover.written:
            self.assumptions.written, self.assumptions.weights = list(piece.handover.written), piece.weight_slots
        return piece

    def _compute(self) -> None:
        self.deferral.catch_up()
        if self.deferral.error:
            raise Ineligible("its own arithmetic failed")

    def begin_attention(self, span: AttentionSpan | None) -> None:
        self.transcript.attention = span
        if span is not None and span.given and not self.refusal:
            try:
                self.unheard(self.transcript.open_attention, span, span.given)
            except Ineligible as reason:
                self.refuse(reason)

    def end_attention(self, result: object) -> None:
        span, self.transcript.attention = self.transcript.attention, None
        if span is None or not span.is_open or self.refusal:
            return
        if span.given and isinstance(result, Tensor):
            self.unheard(self.transcript.close_attention, span, result)
        else:
            self.refuse("an attention function did not end in its output projection")

    def expect_collective(self) -> bool:
        """Whether it can be a graph break. A graph would replace an attention function, or repeat it."""
        self._meets_collectives = True
        return self.on_break is not None and self.transcript.attention is None

    def record_as(self, function: Any, args: tuple[Any, ...], call: Callable[[], Any]) -> Any:
        """Make `call`, and note only one torch call that gives the same."""
        self.paused = True
        try:
            result = call()
        finally:
            self.paused = False
        if not self.refusal:
            self.unheard(self._note_or_refuse, self.transcript.note, function, args, {}, result)
        return result

    def call_host(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a call that the host vouches for, and note it as one node. Its arithmetic never waits."""
        self.catch_up_or_raise()
        try:
            callee, tensors = self.unheard(_bound, function, args, kwargs)
        except Ineligible as reason:
            self.refuse(reason)
            return function(*args, **kwargs)
        return self.unheard(self._run_on_host, callee, tensors, None)

    def fetch(self, loan: Loan) -> tuple[Tensor, ...]:
        self.transcript.host_functions.releases.append(loan.release)
        return self.unheard(self._run_on_host, HostCall(loan.fetch, []), [], WEIGHT)  # type: ignore[no-any-return]

    def release(self, loan: Loan, fetched: Sequence[Tensor]) -> None:
        self.catch_up()
        self.unheard(self._run_on_host, loan.release, [], None)
        for value in filter(None, map(self.transcript.values.known, fetched)):
            value.storage.is_released = True

    def catch_up_or_raise(self) -> None:
        self.catch_up()
        if self.deferral.error:
            raise self.deferral.error

    def _run_on_host(self, callee: Callable[..., Any], tensors: list[Tensor], owner: str | None) -> Any:
        try:
            result = callee(*tensors)
        except Exception as error:
            self.refuse(f"one of its layers raised {type(error).__name__}")
            raise
        self.deferral.has_computed = True
        if not self.refusal:
            self._note_or_refuse(self.transcript.note_host_call, callee, tensors, result, owner)
        return result

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], from_python: bool) -> Any:
        """Make the call and note it."""
        if self._busy or self.refusal:
            return function(*args, **kwargs)
        if self._meets_collectives and from_python:
            hear = functools.partial(self._run, from_python=True)
            return self.unheard(collectives.hear, hear, self._has_made, function, args, kwargs)
        return self._run(function, args, kwargs, from_python)

    def _has_made(self, tensor: Tensor) -> bool:
        return self.transcript.values.owner_of(tensor) not in (INPUT, WEIGHT)

    def _run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], from_python: bool) -> Any:
        is_unrecorded = self.paused or (self.transcript.attention is not None and self.transcript.attention.is_open)
        self._busy = True
        try:
            if is_unrecorded:
                result = self._make(function, args, kwargs, [], is_scratch=True, may_allocate=from_python)
            else:
                may_break = from_python and self.on_break is not None and kwargs.get("out") is None
                if may_break and library_of(function) in self._op_libraries:
                    call = library_call(function, args, kwargs)
                    if call is not None and all(map(self._may_write, call.written)):
                        return self._call_library(function, args, kwargs, call)
                writes = bool(args) and isinstance(args[0], Tensor) and writes_first_argument(function, kwargs)
                is_break = breaks_the_graph(function, args, kwargs)
                written = [args[0]] if writes and not is_break and self._may_write(args[0]) else []
                if writes and not written:
                    is_break = self.transcript.values.owner_of(args[0]) != WEIGHT  # which the transcript refuses
                if is_break and may_break:
                    return self.on_break(function, args, kwargs)  # type: ignore[misc]
                result = self._make(function, args, kwargs, written, is_scratch=False, may_allocate=from_python)
            if name_of(function) == "requires_grad":
                self._assume_gradient_flags(args[0])
            if not self.paused:
                self._note_or_refuse(self.transcript.note, function, args, kwargs, result)
            return result
        finally:
            self._busy = False

    def _make(self, function: Any, args: Any, kwargs: Any, written: list[Tensor], **how: bool) -> Any:
        values = self.transcript.values
        for each in written:
            values.prepare_write(each)
        inputs = [each for each in written if values.owner_of(each) == INPUT]
        try:
            return self.deferral.run(function, args, kwargs, written, inputs, **how)
        except Exception as error:
            # If the model catches this, the path that it takes next is a branch that no guard can see.
            self.refuse(f"{name_of(function)} raised {type(error).__name__}")
            raise

    def _may_write(self, tensor: Tensor) -> bool:
        """Whether a graph can hold a write to it. After a break, other slots may be views of an input."""
        values, written = self.transcript.values, self.transcript.written_inputs
        if (owner := values.owner_of(tensor)) != INPUT or not self._is_first_piece:
            return owner in (None, PRIVATE)
        slot = values.of(tensor).storage.slot
        if slot not in written and not Footprint.of(self._inputs[slot]).overlaps_itself and self.lies_apart(slot):
            written.append(slot)
        return slot in written

    def _call_library(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], call: LibraryCall) -> Any:
        result = self._make(op, args, kwargs, call.written, is_scratch=False, may_allocate=True, is_vouched=True)

        def note(_: Any) -> None:
            callee, tensors = _bound(call.pure, args, kwargs)
            if call.written:
                self.transcript.note_host_write(callee, tensors, call.written)
            else:
                self.transcript.note_host_call(callee, tensors, result, None)

        self._note_or_refuse(note, op)
        return None if call.written else result

    def _assume_gradient_flags(self, tensor: Tensor) -> None:
        """No gradients are wanted, so only an input, a weight or a view of one can say that it requires them."""
        flags, base = self.assumptions.requires_grad, tensor if tensor._base is None else tensor._base
        for each in (tensor, base):
            if (slot := self._find_weight(each)) is not None:
                flags[~slot] = each.requires_grad
        if self.transcript.values.owner_of(tensor) in (INPUT, SHARED):
            flags.update({slot: each.requires_grad for slot, each in enumerate(self._inputs)})

    def _note_or_refuse(self, note: Callable[..., None], function: Any, *others: Any) -> None:
        try:
            note(function, *others)
        except Ineligible as reason:
            self.refuse(str(reason))
        except Exception as error:
            self.refuse(f"{name_of(function)} could not be recorded ({type(error).__name__}: {error})")


def _bound(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[HostCall, list[Tensor]]:
    """The call as one that takes only its tensors, and those."""
    tensors, outline = flatten((args, kwargs))
    takes_only_tensors = not kwargs and list(map(id, args)) == list(map(id, tensors))
    bound = function if takes_only_tensors else functools.partial(_call_rebuilt, function, outline)
    return HostCall(bound, tensors), tensors


def _call_rebuilt(function: Any, outline: Any, *tensors: Tensor) -> Any:
    args, kwargs = rebuild(outline, tensors)
    return function(*args, **kwargs)


class _FunctionListener(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder = self._recorder
        return mode_stacks.call_without(recorder._listeners, recorder.run, func, args, kwargs or {}, True)


class _DispatchListener(TorchDispatchMode):
    """Hears the calls that bypass the function listener: TorchScript, `set_`, and simple indexing on torch 2.1."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch spends seconds importing its compiler on the first call

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._recorder.run(func, args, kwargs or {}, False)


LISTENER_CODE = (_FunctionListener.__torch_function__.__code__, Recorder.run.__code__)
