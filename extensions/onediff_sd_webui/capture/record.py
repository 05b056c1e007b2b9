"""Records one call as a graph, or as several pieces. A refusal never disturbs the call: it only ends the recording."""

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
from . import mode_stacks
from .attention import AttentionSpan
from .canonical import (
    breaks_the_graph,
    library_of,
    name_of,
    only_gives_new_tensors,
    writes_first_argument,
)
from .deferral import Deferral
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
        self._op_libraries = op_libraries
        self._listeners = _FunctionListener(self), _DispatchListener(self)
        self._busy = False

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
        return self.transcript.cut(outputs, self._compute)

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
            tensors, outline = self.unheard(flatten, (args, kwargs))
        except Ineligible as reason:
            self.refuse(reason)
            return function(*args, **kwargs)
        takes_only_tensors = not kwargs and list(map(id, args)) == list(map(id, tensors))
        bound = function if takes_only_tensors else functools.partial(_call_rebuilt, function, outline)
        return self.unheard(self._run_on_host, self.unheard(HostCall, bound, tensors), tensors, None)

    def fetch(self, loan: Loan) -> tuple[Tensor, ...]:
        self.transcript.host_functions.releases.append(loan.release)
        return self.unheard(self._run_on_host, HostCall(loan.fetch, []), [], WEIGHT)  # type: ignore[no-any-return]

    def release(self, loan: Loan, fetched: Sequence[Tensor]) -> None:
        self.catch_up()
        self.unheard(self._run_on_host, loan.release, [], None)
        for value in filter(None, map(self.transcript.values.known, fetched)):
            value.storage.writes += 1  # so that a later read ends the recording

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
        is_unrecorded = self.paused or (self.transcript.attention is not None and self.transcript.attention.is_open)
        self._busy = True
        try:
            writes = bool(args) and isinstance(args[0], Tensor) and writes_first_argument(function, kwargs)
            owner = self.transcript.values.owner_of(args[0]) if writes and not is_unrecorded else None
            is_break = owner in (SHARED, INPUT) or (owner != WEIGHT and breaks_the_graph(function, args, kwargs))
            if is_break and from_python and self.on_break and not is_unrecorded and kwargs.get("out") is None:
                is_vouched = library_of(function) in self._op_libraries and only_gives_new_tensors(function)
                return (self.call_host if is_vouched else self.on_break)(function, args, kwargs)
            if owner == PRIVATE:
                self.transcript.values.adopt(args[0])
            try:
                result = self.deferral.run(function, args, kwargs, is_scratch=is_unrecorded, may_allocate=from_python)
            except Exception as error:
                # If the model catches this, the path that it takes next is a branch that no guard can see.
                self.refuse(f"{name_of(function)} raised {type(error).__name__}")
                raise
            if not self.paused:
                self._note_or_refuse(self.transcript.note, function, args, kwargs, result)
            return result
        finally:
            self._busy = False

    def _note_or_refuse(self, note: Callable[..., None], function: Any, *others: Any) -> None:
        try:
            note(function, *others)
        except Ineligible as reason:
            self.refuse(str(reason))
        except Exception as error:
            self.refuse(f"{name_of(function)} could not be recorded ({type(error).__name__}: {error})")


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
