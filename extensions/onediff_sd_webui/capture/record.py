"""Records one call as a graph, or as several pieces. A refusal never disturbs the call: it only ends the recording."""

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ..graph.ambient import autocast_state
from ..graph.host_calls import HostFunctions
from ..graph.nodes import (
    INPUT,
    LATENTS,
    PROMPT,
    WEIGHT,
    Ineligible,
    Spec,
    add_call,
    input_for,
    inputs_of,
    is_call,
    spec,
)
from ..graph.ops import Kind
from . import mode_stacks
from .attention import AttentionSpan, HostAttention, Method
from .canonical import (
    OpCall,
    breaks_the_graph,
    canonical,
    is_cast,
    library_of,
    name_of,
    only_gives_new_tensors,
    reads_metadata,
    tensors_in,
    writes_first_argument,
)
from .deferral import Deferral
from .structure import flatten, rebuild
from .values import PRIVATE, SHARED, Handover, Slots, Storage, Value, Values
from .vouched import HostCall, Loan

_PLAIN_ARGUMENTS = (bool, int, float, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)
_PROJECTIONS = (functional.linear, torch.conv2d)
_TRUTH_OPS = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "greater", "less", "not", "logical"})  # they give bool
_NEW_DATA = "data ="


@dataclass
class RecordedPiece:
    """The torch calls between two graph breaks, or all of a call that has none."""

    graph: fx.Graph
    weight_slots: list[int]  # for each weight placeholder, what `find_weight` returned
    host_functions: HostFunctions
    input_slots: list[int]
    inputs: list[Tensor]
    expected: Callable[[], list[Tensor]]  # eager's results, which may have yet to be computed
    handover: Handover


class Recorder:
    """Hears each torch call from `start` to `stop`, and writes it into the present piece's graph."""

    def __init__(
        self,
        inputs: Sequence[Tensor],
        find_weight: Callable[[Tensor], int | None],
        layouts: Mapping[str, Any] | None = None,
        op_libraries: Collection[str] = (),
    ) -> None:
        self.refusal: Ineligible | None = None
        self.paused = False
        self.attention: AttentionSpan | None = None
        self.on_break: Callable[..., Any] | None = None  # makes a call that no graph can hold
        self.deferral = Deferral(layouts or {})
        self.slots = Slots(inputs)
        self._hosts_attention: list[HostAttention | None] = []
        self._host_functions = HostFunctions()
        self._find_weight, self._op_libraries = find_weight, op_libraries
        self._listeners = _FunctionListener(self), _DispatchListener(self)
        self._values = Values(self.slots, find_weight)
        self._busy = False
        self._without_role = {id(tensor): self._values.node(tensor) for tensor in inputs}
        self._roles_given: set[str] = set()

    @property
    def _graph(self) -> fx.Graph:
        return self._values.graph

    @property
    def is_recording(self) -> bool:
        return not (self._busy or self.paused or self.refusal)

    def give_role(self, role: str, value: object) -> None:
        """If it is one of the inputs. The first word on an input stands, and there may be several prompts."""
        if role not in self._roles_given and (node := self._without_role.pop(id(value), None)):
            node.meta["role"] = role
            self._roles_given |= {role} - {PROMPT}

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
        results, eagers, handover = self._values.hand_over(outputs)

        def expected() -> list[Tensor]:
            self.deferral.catch_up()
            if self.deferral.error:
                raise Ineligible("its own arithmetic failed")
            return [each() for each in eagers]

        values, self._values = self._values, Values(self.slots, self._find_weight)
        weight_slots = values.close(results)
        if input_for(values.graph, LATENTS) is None:
            largest = sorted(
                (node for node in inputs_of(values.graph) if node.meta["role"] != PROMPT),
                key=lambda node: (node.meta["role"] != INPUT, -spec(node).bytes),
            )
            for node in [*self._without_role.values(), *largest][:1]:
                node.meta["role"] = LATENTS
        functions, self._host_functions = self._host_functions, HostFunctions()
        functions.attention, self._hosts_attention, self._without_role = self._one_attention_function(), [], {}
        return RecordedPiece(
            values.graph, weight_slots, functions, values.input_slots, values.inputs, expected, handover
        )

    def _one_attention_function(self) -> HostAttention | None:
        first, *others = self._hosts_attention or [None]
        if any(each != first for each in others) and any(
            each and each.method is Method.CHOSEN for each in (first, *others)
        ):
            raise Ineligible("only some of its layers use the attention function that was chosen")
        return first

    def begin_attention(self, span: AttentionSpan | None) -> None:
        self.attention = span
        if span is not None and span.given and not self.refusal:
            try:
                self.unheard(self._open_attention, span, span.given)
            except Ineligible as reason:
                self.refuse(reason)

    def end_attention(self, result: object) -> None:
        span, self.attention = self.attention, None
        if span is None or not span.is_open or self.refusal:
            return
        if span.given and isinstance(result, Tensor):
            self.unheard(self._close_attention, span, result)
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
            self.unheard(self._note_or_refuse, self._note, function, args, {}, result)
        return result

    def call_host(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a call that the host vouches for, and note it as one node. Its arithmetic never waits."""
        self._catch_up_or_raise()
        try:
            tensors, outline = self.unheard(flatten, (args, kwargs))
        except Ineligible as reason:
            self.refuse(reason)
            return function(*args, **kwargs)
        takes_only_tensors = not kwargs and list(map(id, args)) == list(map(id, tensors))
        bound = function if takes_only_tensors else functools.partial(_call_rebuilt, function, outline)
        return self.unheard(self._run_on_host, self.unheard(HostCall, bound, tensors), tensors, None)

    def fetch(self, loan: Loan) -> tuple[Tensor, ...]:
        self._host_functions.releases.append(loan.release)
        return self.unheard(self._run_on_host, HostCall(loan.fetch, []), [], WEIGHT)  # type: ignore[no-any-return]

    def release(self, loan: Loan, fetched: Sequence[Tensor]) -> None:
        self.catch_up()
        self.unheard(self._run_on_host, loan.release, [], None)
        for value in filter(None, map(self._values.known, fetched)):
            value.storage.writes += 1  # so that a later read ends the recording

    def _catch_up_or_raise(self) -> None:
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
            self._note_or_refuse(self._note_host_call, callee, tensors, result, owner)
        return result

    def _note_host_call(self, callee: Any, tensors: list[Tensor], result: Any, owner: str | None) -> None:
        parts = result if type(result) is tuple else (result,) if isinstance(callee, HostCall) else ()
        if any(type(each) is not Tensor or self._storage_among(tensors, each) for each in parts):
            raise Ineligible("one of its layers gives something other than new, plain tensors")
        if self.attention is not None and self.attention.is_open:
            raise Ineligible("a layer inside an attention function unpacks its weight")
        callees, nodes = self._host_functions.callees, map(self._values.node, tensors)
        whole = Spec.of(result) if type(result) is Tensor else None
        node = add_call(self._graph, "host_call", whole, len(callees), *nodes)
        callees.append(callee)
        for position, part in enumerate(parts):
            own = node if whole else add_call(self._graph, "item", Spec.of(part), node, position)
            self._values.bind(part, own, Storage(owner))

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], from_python: bool) -> Any:
        """Make the call and note it."""
        if self._busy or self.refusal:
            return function(*args, **kwargs)
        is_unrecorded = self.paused or (self.attention is not None and self.attention.is_open)
        self._busy = True
        try:
            writes = bool(args) and isinstance(args[0], Tensor) and writes_first_argument(function, kwargs)
            owner = self._values.owner_of(args[0]) if writes and not is_unrecorded else None
            is_break = owner in (SHARED, INPUT) or (owner != WEIGHT and breaks_the_graph(function, args, kwargs))
            if is_break and from_python and self.on_break and not is_unrecorded and kwargs.get("out") is None:
                is_vouched = library_of(function) in self._op_libraries and only_gives_new_tensors(function)
                return (self.call_host if is_vouched else self.on_break)(function, args, kwargs)
            if owner == PRIVATE:
                self._values.adopt(args[0])
            try:
                result = self.deferral.run(function, args, kwargs, is_scratch=is_unrecorded, may_allocate=from_python)
            except Exception as error:
                # If the model catches this, the path that it takes next is a branch that no guard can see.
                self.refuse(f"{name_of(function)} raised {type(error).__name__}")
                raise
            if not self.paused:
                self._note_or_refuse(self._note, function, args, kwargs, result)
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

    def _note(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        span, values = self.attention, self._values
        if span is not None and span.is_open:
            if not span.given and function in _PROJECTIONS and values.weight_behind(args[1]) is span.output_projection:
                self._close_attention(span, args[0])
            elif not self._converts_a_weight(function, args):
                return

        if reads_metadata(function, result) or next(tensors_in((args, kwargs, result)), None) is None:
            return
        if name_of(function) == _NEW_DATA:
            self._note_new_data(*args)
            return
        if is_cast(function) and args and result is args[0]:
            return
        call = canonical(function, args, kwargs, result)
        if writes_first_argument(function, kwargs):
            self._note_write(call, args[0], name_of(function))
        elif isinstance(result, Tensor):
            node = self._add(call, result)
            if any(result is each for each in args):  # as from a dropout, or a reshape that changes nothing
                return
            storage = self._storage_among((call.args, call.kwargs), result)
            values.bind(result, node, storage).part_of = self._sliced_by(call) if storage else None
            if span is not None and function in _PROJECTIONS:
                self._notice_projection(span, values.weight_behind(call.args[1]), result)
        else:
            whole = self._add(call, None)
            for position, part in enumerate(result):
                node = add_call(self._graph, "item", Spec.of(part), whole, position)
                values.bind(part, node, self._storage_among((call.args, call.kwargs), part))

    def _notice_projection(self, span: AttentionSpan, weight: Tensor | None, projected: Tensor) -> None:
        if operands := span.notice(weight, projected):
            self._open_attention(span, operands)

    def _open_attention(self, span: AttentionSpan, operands: Sequence[Tensor]) -> None:
        span.open([self._values.node(each) for each in operands])
        for each in operands:  # the host's function may scale them in place
            self._values.preserve(each)

    def _close_attention(self, span: AttentionSpan, attended: Tensor) -> None:
        self._values.bind(attended, span.close(self._graph, Spec.of(attended)))
        self._hosts_attention.append(span.own)

    def _note_new_data(self, weight: Tensor, data: Tensor) -> None:
        """Some hosts widen a layer's weights for its call and then narrow them, which leaves them as they were."""
        if data is weight:
            return
        node, known = self._values.node(data), self._values.known(weight)
        if (
            known is None
            or known.storage.owner != WEIGHT
            or not is_call(node, "cast")
            or node.args[0] is not known.node
        ):
            raise Ineligible("it replaces a tensor's data")
        original: Any = known.node.args[0] if is_call(known.node, "cast") else None
        if original and spec(original) == spec(node) and spec(known.node).dtype.itemsize > spec(node).dtype.itemsize:
            node = original
        known.node = node

    def _converts_a_weight(self, function: Any, args: tuple[Any, ...]) -> bool:
        converts = is_cast(function) or name_of(function) == _NEW_DATA
        return converts and bool(args) and self._values.weight_behind(args[0]) is not None

    def _note_write(self, call: OpCall, target: Tensor, name: str) -> None:
        value = self._values.of(target)
        if owner := value.storage.owner:
            whose = "a tensor that has other views" if owner == SHARED else f"one of its {owner}s"
            raise Ineligible(f"it writes to {whose} ({name})")
        node = self._add(call, target)
        if call.op.name != "with_item":
            # A write keeps the target's dtype, whereas the pure op promotes.
            operands = [
                tensor.dtype for tensor in tensors_in((call.args, call.kwargs)) if tensor.dim() or not target.dim()
            ]
            promoted = functools.reduce(torch.promote_types, operands, target.dtype)
            is_a_test = call.op.__name__.removesuffix("_equal").partition("_")[0] in _TRUTH_OPS
            node.meta["spec"] = spec(node)._replace(dtype=torch.bool if is_a_test else promoted)
            node = add_call(self._graph, "cast", Spec.of(target), node, target.dtype, target.device)
        self._values.write(value, node)

    def _sliced_by(self, call: OpCall) -> tuple[Value, Any] | None:
        """For a call that gives a view."""
        if call.op.name == "cast":  # `.data` or `detach()`
            return self._values.of(call.args[0]), ...
        if call.op.name == "Tensor.__getitem__":
            return self._values.of(call.args[0]), self._convert(call.args[1], None)
        if call.op.name not in ("aten.select", "aten.slice") or call.kwargs or len(call.args) < 3:
            return None
        x, axis, *rest = call.args
        index = rest[0] if call.op.name == "aten.select" else slice(*[*rest, None][:3])
        return self._values.of(x), (*[slice(None)] * (axis % x.dim()), index)

    def _add(self, call: OpCall, result: Tensor | None) -> fx.Node:
        dtype = _autocast_dtype(call, result)
        args = self._convert(call.args, dtype)
        kwargs = {name: self._convert(value, dtype) for name, value in call.kwargs.items()}
        return add_call(self._graph, call.op, None if result is None else Spec.of(result), *args, **kwargs)

    def _convert(self, value: Any, dtype: torch.dtype | None) -> Any:
        """An argument with nodes in place of tensors, those of floating point cast to `dtype` if one is given."""
        if isinstance(value, Tensor):
            node = self._values.node(value)
            if dtype is None or value.dtype == dtype or not value.is_floating_point():
                return node
            return add_call(self._graph, "cast", spec(node)._replace(dtype=dtype), node, dtype, value.device)
        if isinstance(value, (tuple, list)):
            return (tuple if isinstance(value, tuple) else list)(self._convert(item, dtype) for item in value)
        if isinstance(value, slice):
            return slice(*self._convert((value.start, value.stop, value.step), dtype))
        if type(value) in _PLAIN_ARGUMENTS:
            return value
        if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
            return self._convert(value.item(), dtype)
        raise Ineligible(f"it passes a {type(value).__name__} to torch")

    def _storage_among(self, arguments: Any, result: Tensor) -> Storage | None:
        """None if it is new."""
        address = result.untyped_storage().data_ptr()
        for tensor in tensors_in(arguments):
            if tensor.untyped_storage().data_ptr() == address:
                return self._values.of(tensor).storage
        return None


def _call_rebuilt(function: Any, outline: Any, *tensors: Tensor) -> Any:
    args, kwargs = rebuild(outline, tensors)
    return function(*args, **kwargs)


def _autocast_dtype(call: OpCall, result: Tensor | None) -> torch.dtype | None:
    """The dtype to which autocast, which the listeners cannot see, converted this call's operands."""
    if result is None or not result.is_floating_point() or result.device.type not in autocast_state():
        return None
    if call.op.kind is Kind.PRODUCT:
        return result.dtype
    if call.op.kind in (Kind.COMPUTE, Kind.UNARY) and result.dtype == torch.float32:
        return result.dtype
    is_widened = result.dtype == torch.float32 and all(each.dtype != result.dtype for each in tensors_in(call.args))
    return result.dtype if call.op.kind is Kind.POINTWISE and is_widened else None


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
