"""Writes the torch calls that the recorder hears into graphs, one for each piece."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from ..graph.ambient import autocast_state
from ..graph.attention_order import NOTED_ORDER, order_in_force, settle_order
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
from .attention import AttentionSpan, HostAttention, Method
from .canonical import (
    OpCall,
    canonical,
    is_cast,
    name_of,
    reads_metadata,
    tensors_in,
    writes_first_argument,
)
from .values import SHARED, Handover, Slots, Storage, Value, Values
from .vouched import ON_BYTES, HostCall, Int8Layer

_PLAIN_ARGUMENTS = (bool, int, float, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)
_PROJECTIONS = (functional.linear, torch.conv2d)
_TRUTH_OPS = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "greater", "less", "not", "logical"})  # they give bool
_NEW_DATA = "data ="
_ATTENTION = "scaled_dot_product_attention"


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


class Transcript:
    """Of one call. Its methods raise Ineligible for what no graph can express."""

    def __init__(self, inputs: Sequence[Tensor], slots: Slots, find_weight: Callable[[Tensor], int | None]) -> None:
        self.attention: AttentionSpan | None = None
        self.values = Values(slots, find_weight)
        self.host_functions = HostFunctions()
        self.written_inputs: list[int] = []  # the slots of those that this piece may write to
        self._slots, self._find_weight = slots, find_weight
        self._hosts_attention: list[HostAttention | None] = []
        self._without_role = {id(tensor): self.values.node(tensor) for tensor in inputs}
        self._roles_given: set[str] = set()
        for device in {each.device for each in inputs if each.is_cuda}:
            settle_order(device)

    @property
    def _graph(self) -> fx.Graph:
        return self.values.graph

    def give_role(self, role: str, value: object) -> None:
        """If it is one of the inputs. The first word on an input stands, and there may be several prompts."""
        if role not in self._roles_given and (node := self._without_role.pop(id(value), None)):
            node.meta["role"] = role
            self._roles_given |= {role} - {PROMPT}

    def cut(self, outputs: Sequence[Tensor] | None, compute: Callable[[], None]) -> RecordedPiece:
        """`compute` does the arithmetic that has waited."""
        results, eagers, handover = self.values.hand_over(outputs)

        def expected() -> list[Tensor]:
            compute()
            return [each() for each in eagers]

        values, self.values = self.values, Values(self._slots, self._find_weight)
        weight_slots, self.written_inputs = values.close(results), []
        if input_for(values.graph, LATENTS) is None:
            largest = sorted(
                (node for node in inputs_of(values.graph) if node.meta["role"] != PROMPT),
                key=lambda node: (node.meta["role"] != INPUT, -spec(node).bytes),
            )
            for node in [*self._without_role.values(), *largest][:1]:
                node.meta["role"] = LATENTS
        functions, self.host_functions = self.host_functions, HostFunctions()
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

    def note_host_call(self, callee: Any, tensors: list[Tensor], result: Any, owner: str | None) -> None:
        parts = result if type(result) is tuple else (result,) if isinstance(callee, HostCall) else ()
        if any(type(each) is not Tensor or self._storage_among(tensors, each) for each in parts):
            raise Ineligible("one of its layers gives something other than new, plain tensors")
        for part, node in zip(parts, self._call_host(callee, tensors, parts, type(result) is Tensor), strict=True):
            self.values.bind(part, node, Storage(owner))

    def note_int8_layer(self, layer: torch.nn.Module, int8: Int8Layer, result: Tensor) -> None:
        """After the call that gave `result`."""
        node, callees = self.values.node(result), self.host_functions.callees
        shape, dtype, _ = spec(node.all_input_nodes[0])
        node.meta[ON_BYTES] = int8, len(callees)
        multiply = functools.partial(int8.multiply, layer, int8.group, dtype)
        callees.append(HostCall(multiply, [torch.empty(shape, device="meta")]))

    def note_host_write(self, callee: Any, tensors: list[Tensor], written: list[Tensor]) -> None:
        """`callee` gives the new values of `written`."""
        for target, node in zip(written, self._call_host(callee, tensors, written, len(written) == 1), strict=True):
            self.values.write(self.values.of(target), node)

    def _call_host(self, callee: Any, tensors: list[Tensor], parts: Sequence[Tensor], is_bare: bool) -> list[fx.Node]:
        """The nodes of its results. `is_bare`: it gives one tensor, and no tuple."""
        if self.attention is not None and self.attention.is_open:
            raise Ineligible("a layer inside an attention function unpacks its weight")
        callees, nodes = self.host_functions.callees, map(self.values.node, tensors)
        node = add_call(self._graph, "host_call", Spec.of(parts[0]) if is_bare else None, len(callees), *nodes)
        callees.append(callee)
        if is_bare:
            return [node]
        return [add_call(self._graph, "item", Spec.of(part), node, position) for position, part in enumerate(parts)]

    def note(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        span, values = self.attention, self.values
        if span is not None and span.is_open:
            if name_of(function) == _ATTENTION:
                span.order = order_in_force()
            if not span.given and function in _PROJECTIONS and values.weight_behind(args[1]) is span.output_projection:
                self.close_attention(span, args[0])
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
            if name_of(function) == _ATTENTION:
                node.meta[NOTED_ORDER] = order_in_force()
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
            self.open_attention(span, operands)

    def open_attention(self, span: AttentionSpan, operands: Sequence[Tensor]) -> None:
        span.open([self.values.node(each) for each in operands])
        for each in operands:  # the host's function may scale them in place
            self.values.preserve(each)

    def close_attention(self, span: AttentionSpan, attended: Tensor) -> None:
        self.values.bind(attended, span.close(self._graph, Spec.of(attended)))
        self._hosts_attention.append(span.own)

    def _note_new_data(self, weight: Tensor, data: Tensor) -> None:
        """Some hosts widen a layer's weights for its call and then narrow them, which leaves them as they were."""
        if data is weight:
            return
        node, known = self.values.node(data), self.values.known(weight)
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
        return converts and bool(args) and self.values.weight_behind(args[0]) is not None

    def _note_write(self, call: OpCall, target: Tensor, name: str) -> None:
        value = self.values.of(target)
        if (owner := value.storage.owner) and not (owner == INPUT and value.storage.slot in self.written_inputs):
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
        self.values.write(value, node)

    def _sliced_by(self, call: OpCall) -> tuple[Value, Any] | None:
        """For a call that gives a view."""
        if call.op.name == "cast":  # `.data` or `detach()`
            return self.values.of(call.args[0]), ...
        if call.op.name == "Tensor.__getitem__":
            return self.values.of(call.args[0]), self._convert(call.args[1], None)
        if call.op.name not in ("aten.select", "aten.slice") or call.kwargs or len(call.args) < 3:
            return None
        x, axis, *rest = call.args
        index = rest[0] if call.op.name == "aten.select" else slice(*[*rest, None][:3])
        return self.values.of(x), (*[slice(None)] * (axis % x.dim()), index)

    def _add(self, call: OpCall, result: Tensor | None) -> fx.Node:
        dtype = _autocast_dtype(call, result)
        args = self._convert(call.args, dtype)
        kwargs = {name: self._convert(value, dtype) for name, value in call.kwargs.items()}
        return add_call(self._graph, call.op, None if result is None else Spec.of(result), *args, **kwargs)

    def _convert(self, value: Any, dtype: torch.dtype | None) -> Any:
        """An argument with nodes in place of tensors, those of floating point cast to `dtype` if one is given."""
        if isinstance(value, Tensor):
            node = self.values.node(value)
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
        storage = result.untyped_storage()._cdata  # not its address, which all empty tensors share
        for tensor in tensors_in(arguments):
            if tensor.untyped_storage()._cdata == storage:
                return self.values.of(tensor).storage
        return None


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
