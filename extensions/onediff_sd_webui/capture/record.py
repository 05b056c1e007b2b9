"""Records one call as a graph, or as several pieces. A refusal never disturbs the call: it only ends the recording."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn, overrides
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode_temporarily

from ..graph.ambient import autocast_state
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
    Call,
    canonical,
    has_to_be_a_hole,
    is_cast,
    name_of,
    reads_metadata,
    tensors_in,
    writes_first_argument,
)
from .deferral import Deferral
from .holes import Listener
from .values import PRIVATE, SHARED, Handover, Memory, Places, Value, Values

_PLAIN_ARGUMENTS = (bool, int, float, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)
_PROJECTIONS = (functional.linear, torch.conv2d)
_NEW_DATA = "data ="


@dataclass
class Recording:
    """Of one piece."""

    graph: fx.Graph
    weight_slots: list[int]  # for each weight placeholder, what `find_weight` returned
    attention: HostAttention | None
    input_places: list[int]
    inputs: list[Tensor]
    expected: Callable[[], list[Tensor]]  # eager's results, which may have yet to be computed
    handover: Handover


class Recorder:
    def __init__(
        self,
        inputs: Sequence[Tensor],
        find_weight: Callable[[Tensor], int | None],
        layouts: Mapping[str, Any] | None = None,
    ) -> None:
        self.refusal: Ineligible | None = None
        self.paused = False
        self.attention: AttentionSpan | None = None
        self.on_unknown_op: Listener | None = None
        self.deferral = Deferral(layouts or {})
        self.places = Places(inputs)
        self._hosts_attention: list[HostAttention | None] = []
        self._find_weight = find_weight
        self._values = Values(self.places, find_weight)
        self._busy = False
        self._without_role = {id(tensor): self._values.node(tensor) for tensor in inputs}
        self._roles_given: set[str] = set()

    @property
    def _graph(self) -> fx.Graph:
        return self._values.graph

    def give_role(self, role: str, value: object) -> None:
        """If it is one of the inputs. The first word on an input stands, and there may be several prompts."""
        if role not in self._roles_given and (node := self._without_role.pop(id(value), None)):
            node.meta["role"] = role
            self._roles_given |= {role} - {PROMPT}

    def refuse(self, reason: str | Ineligible) -> None:
        self.refusal = self.refusal or (Ineligible(reason) if isinstance(reason, str) else reason)
        self.catch_up()

    def catch_up(self) -> None:
        """Before code that could read a tensor's values unheard. An error waits in `deferral.error`."""
        with self.deaf(), contextlib.suppress(Exception):
            self.deferral.catch_up()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with _DispatchListener(self), _FunctionListener(self):
            yield

    @contextlib.contextmanager
    def deaf(self) -> Iterator[None]:
        was_busy, self._busy = self._busy, True
        try:
            with contextlib.ExitStack() as stack:
                if isinstance(overrides._get_current_function_mode(), _FunctionListener):
                    stack.enter_context(overrides._pop_mode_temporarily())
                if torch._C._len_torch_dispatch_stack():
                    stack.enter_context(_pop_mode_temporarily())
                yield
        finally:
            self._busy = was_busy

    def finish(self, outputs: Sequence[Tensor]) -> Recording:
        """The last piece."""
        if self.refusal:
            raise self.refusal
        results = [(self._values.node(tensor), torch.empty_like(tensor).stride()) for tensor in outputs]
        return self._recording(results, lambda: list(outputs), Handover())

    def cut(self) -> Recording:
        """The piece that ends here, before a hole."""
        results, eagers, handover = self._values.hand_over()
        return self._recording(results, lambda: [each() for each in eagers], handover)

    def _recording(self, results: Any, eagers: Callable[[], list[Tensor]], handover: Handover) -> Recording:
        def expected() -> list[Tensor]:
            self.deferral.catch_up()
            if self.deferral.error:
                raise Ineligible("its own arithmetic failed")
            return eagers()

        values, self._values = self._values, Values(self.places, self._find_weight)
        weight_slots = values.close(results)
        if input_for(values.graph, LATENTS) is None:
            largest = sorted(inputs_of(values.graph), key=lambda node: (node.meta["role"] != INPUT, -spec(node).bytes))
            for node in [*self._without_role.values(), *largest][:1]:
                node.meta["role"] = LATENTS
        attention, self._hosts_attention, self._without_role = self._one_attention_function(), [], {}
        return Recording(values.graph, weight_slots, attention, values.input_places, values.inputs, expected, handover)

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
            with self.deaf():
                try:
                    self._open_attention(span, span.given)
                except Ineligible as reason:
                    self.refuse(reason)

    def end_attention(self, result: object) -> None:
        span, self.attention = self.attention, None
        if span is None or not span.is_open or self.refusal:
            return
        if span.given and isinstance(result, Tensor):
            with self.deaf():
                self._close_attention(span, result)
        else:
            self.refuse("an attention function did not end in its output projection")

    def before_hole(self, callee: Any, args: tuple[Any, ...]) -> None:
        """A patched layer may be one of an attention's projections."""
        if self.paused:
            raise Ineligible("a patch lies inside a LoRA's layer")
        if self.attention is not None and self.attention.is_open:
            if self.attention.given or _weight_of(callee) is not self.attention.output_projection:
                raise Ineligible("a patch lies inside an attention function")
            self._close_attention(self.attention, args[0])

    def after_hole(self, callee: Any, result: Any) -> None:
        if self.attention is not None:
            self._notice_projection(self.attention, _weight_of(callee), result)

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, from_python: bool) -> Any:
        """Make the call and note it."""
        if self._busy or self.refusal:
            return function(*args, **kwargs)
        is_unrecorded = self.paused or (self.attention is not None and self.attention.is_open)
        self._busy = True
        try:
            writes = bool(args) and isinstance(args[0], Tensor) and writes_first_argument(function, kwargs)
            owner = self._values.owner_of(args[0]) if writes and not is_unrecorded else None
            is_hole = owner in (SHARED, INPUT) or (owner != WEIGHT and has_to_be_a_hole(function, args))
            if is_hole and from_python and self.on_unknown_op and not is_unrecorded and kwargs.get("out") is None:
                return self.on_unknown_op(function, args, kwargs)
            if owner == PRIVATE:
                self._values.adopt(args[0])
            try:
                result = self.deferral.run(function, args, kwargs, is_scratch=is_unrecorded, may_allocate=from_python)
            except Exception as error:
                # If the model catches this, the path that it takes next is a branch that no guard can see.
                self.refuse(f"{name_of(function)} raised {type(error).__name__}")
                raise
        finally:
            self._busy = False
        if not self.paused:
            self.note(function, args, kwargs, result)
        return result

    def note(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """Note that `result` is what this call gives."""
        self._busy = True
        try:
            self._note(function, args, kwargs, result)
        except Ineligible as reason:
            self.refuse(str(reason))
        except Exception as error:
            self.refuse(f"{name_of(function)} could not be recorded ({type(error).__name__}: {error})")
        finally:
            self._busy = False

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
            memory = self._memory_of(result, call)
            values.bind(result, node, memory).part_of = self._sliced_by(call) if memory else None
            if span is not None and function in _PROJECTIONS:
                self._notice_projection(span, values.weight_behind(call.args[1]), result)
        else:
            whole = self._add(call, None)
            for position, part in enumerate(result):
                node = add_call(self._graph, "item", Spec.of(part), whole, position)
                values.bind(part, node, self._memory_of(part, call))

    def _notice_projection(self, span: AttentionSpan, weight: Tensor | None, product: Any) -> None:
        if operands := span.notice(weight, product):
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
        if known is None or known.memory.owner != WEIGHT or not is_call(node, "cast") or node.args[0] is not known.node:
            raise Ineligible("it replaces a tensor's data")
        original: Any = known.node.args[0] if is_call(known.node, "cast") else None
        if original and spec(original) == spec(node) and spec(known.node).dtype.itemsize > spec(node).dtype.itemsize:
            node = original
        known.node = node

    def _converts_a_weight(self, function: Any, args: tuple[Any, ...]) -> bool:
        converts = is_cast(function) or name_of(function) == _NEW_DATA
        return converts and bool(args) and self._values.weight_behind(args[0]) is not None

    def _note_write(self, call: Call, target: Tensor, name: str) -> None:
        value = self._values.of(target)
        if owner := value.memory.owner:
            whose = "a tensor that a patch has seen" if owner == SHARED else f"one of its {owner}s"
            raise Ineligible(f"it writes to {whose} ({name})")
        node = self._add(call, target)
        if call.op.name != "with_item":
            # A write keeps the target's dtype, whereas the pure op promotes.
            operands = [
                tensor.dtype for tensor in tensors_in((call.args, call.kwargs)) if tensor.dim() or not target.dim()
            ]
            promoted = functools.reduce(torch.promote_types, operands, target.dtype)
            node.meta["spec"] = spec(node)._replace(dtype=promoted)
            node = add_call(self._graph, "cast", Spec.of(target), node, target.dtype, target.device)
        self._values.write(value, node)

    def _sliced_by(self, call: Call) -> tuple[Value, Any] | None:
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

    def _add(self, call: Call, result: Tensor | None) -> fx.Node:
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

    def _memory_of(self, result: Tensor, call: Call) -> Memory | None:
        """None if it is new."""
        address = result.untyped_storage().data_ptr()
        for tensor in tensors_in((call.args, call.kwargs)):
            if tensor.untyped_storage().data_ptr() == address:
                return self._values.of(tensor).memory
        return None


def _weight_of(callee: Any) -> Tensor | None:
    return getattr(callee, "weight", None) if isinstance(callee, nn.Module) else None


def _autocast_dtype(call: Call, result: Tensor | None) -> torch.dtype | None:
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
        with _pop_mode_temporarily() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext():
            return self._recorder.run(func, args, kwargs or {}, from_python=True)


class _DispatchListener(TorchDispatchMode):
    """Hears the calls that bypass the function listener: TorchScript, `set_`, and simple indexing on torch 2.1."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch spends seconds importing its compiler on the first call

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._recorder.run(func, args, kwargs or {}, from_python=False)


LISTENER_CODE = (_FunctionListener.__torch_function__.__code__, Recorder.run.__code__)
