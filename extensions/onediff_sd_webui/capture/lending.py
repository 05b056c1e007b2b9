"""Records the calls of the host's functions that fetch, release or multiply by a layer's weights, whoever makes them.

The observer reports where each begins and ends. It runs untouched in between, and becomes one node.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from ..graph.nodes import WEIGHT, Ineligible
from .host import Host
from .record import Recorder
from .structure import flatten, rebuild
from .values import Storage, Value
from .vouched import Duty, FunctionLoan, HostCall, Vouched, Way

OnReturn = Callable[[Any], None]


@dataclass(eq=False)
class _Out:
    """A loan of the recorded call itself, until its release."""

    loan: FunctionLoan
    layer: nn.Module
    weight: Tensor | None
    values: list[Value]
    holder: FrameType | None = None  # of the context manager that has been entered


class LendingRecorder:
    """For one recording. `on_whole_call` hears of each layer whose arithmetic is left to the host."""

    def __init__(
        self,
        host: Host,
        vouched: Mapping[nn.Module, Vouched],
        recorder: Recorder,
        on_whole_call: Callable[[nn.Module], None],
    ) -> None:
        self._host, self._recorder, self._on_whole_call = host, recorder, on_whole_call
        self._vouched = {layer: each for layer, each in vouched.items() if each.way in (Way.LEND, Way.CALL)}
        self._out: list[_Out] = []
        self.is_in_a_node = False  # the host's function is running, unrecorded

    def start(self) -> None:
        """The graph that is verified fetches each weight again, and so does eager if a later run fails."""
        cancel = functools.partial(self._host.cancel_prefetch, self._vouched)
        self._recorder.transcript.host_functions.releases.append(cancel)
        cancel()

    def stop(self) -> None:
        if self._out:
            self._recorder.note_refusal("it fetches a weight and does not release it")
        self._out = []

    def on_call(self, frame: FrameType) -> OnReturn | None:
        """Of one of the host's `layer_functions`. None if this call is to be recorded as it runs."""
        recorder, function = self._recorder, frame.f_globals.get(frame.f_code.co_name)
        if not self._vouched or not function or getattr(inspect.unwrap(function), "__code__", 0) is not frame.f_code:
            return None
        if recorder.refusal:  # whatever the function calls is no patch
            return lambda _: None
        note: OnReturn | None = recorder.unheard(self._begin, function, frame)
        if note is None:
            return None
        if torch._C._len_torch_function_stack() > 1:  # the recorder could not return to its place on the stack
            raise Ineligible("it fetches a weight under another torch mode")
        recorder.stop()
        self.is_in_a_node = True
        return functools.partial(self._end, note)

    def _begin(self, function: Any, frame: FrameType) -> OnReturn | None:
        duty, (args, kwargs) = self._host.layer_functions[frame.f_code.co_name], _arguments_of(frame)
        if duty in (Duty.RELEASE, Duty.HOLD):
            return self._begin_release(duty, frame, args)
        layer, *others = args
        if not isinstance(layer, nn.Module) or layer not in self._vouched:
            return None
        if duty is Duty.FETCH:
            return self._begin_fetch(function, frame.f_globals, args, kwargs)
        if self._vouched[layer].way is not Way.CALL:
            return None
        self._recorder.catch_up()
        self._on_whole_call(layer)
        tensors, outline = flatten((others, kwargs))
        call = HostCall(functools.partial(_call_on, function, layer, outline), tensors)
        return lambda result: self._recorder.transcript.note_host_call(call, tensors, call.checked(result), None)

    def _end(self, note: OnReturn, result: Any) -> None:
        try:
            self._recorder.deferral.has_computed = True
            note(result)
        except Exception as error:  # it would surface inside the model's own code
            self._recorder.refuse(
                error if isinstance(error, Ineligible) else f"a fetch could not be recorded ({error})"
            )
        self.is_in_a_node = False
        self._recorder.start()

    def _begin_fetch(self, function: Any, namespace: dict[str, Any], args: Any, kwargs: Any) -> OnReturn:
        self._recorder.catch_up()  # or the log would hold every weight that needs no release
        layer, duties = args[0], self._host.layer_functions
        ends = {duty: namespace[name] for name, duty in duties.items() if name in namespace}
        args, kwargs = tuple(map(_emptied, args)), {name: _emptied(each) for name, each in kwargs.items()}
        fetch, unpacks = functools.partial(function, *args, **kwargs), self._vouched[layer].unpacks
        loan = FunctionLoan(layer, fetch, ends.get(Duty.RELEASE), ends.get(Duty.HOLD), unpacks)
        if self._host.first_fetch_differs(layer):  # eager and the graph that is verified must get the same values
            loan.rehearse()
        return functools.partial(self._note_fetch, loan, layer)

    def _note_fetch(self, loan: FunctionLoan, layer: nn.Module, result: Any) -> None:
        if type(result) is not tuple:
            raise Ineligible("the host could not fetch one of its weights")
        transcript, plain = self._recorder.transcript, loan.expect(result)
        transcript.host_functions.releases.append(loan.release)
        transcript.note_host_call(loan.fetch, [], plain, WEIGHT)
        given, values = (each for each in result[:2] if each is not None), transcript.values
        lent = [values.bind(x, values.node(own), Storage(WEIGHT)) for x, own in zip(given, plain, strict=True)]
        if len(result) > 2:
            self._out.append(_Out(loan, layer, result[0], lent))

    def _begin_release(self, duty: Duty, frame: FrameType, args: tuple[Any, ...]) -> OnReturn | None:
        found = (out for out in self._out if args[0] is (out.layer if duty is Duty.RELEASE else out.weight))
        if (out := next(found, None)) is None:
            return None
        if duty is Duty.HOLD and out.holder is not frame:
            out.holder = frame
            return lambda _: None
        self._recorder.catch_up()
        self._out.remove(out)
        self._recorder.transcript.note_host_call(out.loan.release, [], None, None)
        for value in out.values:  # the host keeps these tensors, but a later read of them or of a view is refused
            value.storage.is_released = True
            value.tensor = _gone  # type: ignore[assignment]
        return lambda _: None


def _gone() -> None:
    return None


def _arguments_of(frame: FrameType) -> tuple[tuple[Any, ...], dict[str, Any]]:
    names, others, keywords, values = inspect.getargvalues(frame)
    count = frame.f_code.co_argcount
    args = (*map(values.get, names[:count]), *values.get(others or "", ()))
    return args, {**{name: values[name] for name in names[count:]}, **values.get(keywords or "", {})}


def _emptied(argument: Any) -> Any:
    """A fetch reads only the dtype and device of the layer's input, so its node need not wait for that."""
    return torch.empty(0, dtype=argument.dtype, device=argument.device) if isinstance(argument, Tensor) else argument


def _call_on(function: Any, layer: nn.Module, outline: Any, *tensors: Tensor) -> Any:
    args, kwargs = rebuild(outline, tensors)
    return function(layer, *args, **kwargs)
