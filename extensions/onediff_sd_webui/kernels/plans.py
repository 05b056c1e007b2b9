"""Launch plans: a kernel's arguments are checked and packed once for each layout, and later only the addresses change.

A kernel's wrapper is ordinary Python that checks, views and allocates tensors. Its first call is traced, and a small
function is generated that makes the same allocations and launches for any arguments that lie in memory in the same way.
"""

import itertools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..graph.ambient import another_tracer_is_active
from ..graph.ops import Op, own_result
from .fields import packed
from .source import Source
from .tracing import Condition, Launched, NewBuffer, Trace, View

PLANNED_OPS: set[Op] = {own_result}
_MOST_PLANS = 8  # for one call; further layouts take the wrapper


def planned(op: Op) -> Op:
    """Marks an op whose wrapper decides only by its arguments' layouts, and by what it tells the current trace."""
    PLANNED_OPS.add(op)
    return op


class PlannedCall:
    """`run` stands for a function of tensors. Plans hold no tensor and no state, so threads may share them."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._forget()

    def _forget(self) -> None:
        self.run: Callable[..., Any] = self._without_a_plan  # the newest plan, which hands other layouts to the next
        self._conditions: list[Condition] = []
        self._plans = 0

    def _without_a_plan(self, *arguments: Any) -> Any:
        if any(each.read() is not each.value for each in self._conditions):
            self._forget()
        if self._plans >= _MOST_PLANS or another_tracer_is_active() or not all(map(_is_ordinary, arguments)):
            return self._function(*arguments)
        trace = Trace([each if each is None else each.detach() for each in arguments])
        result, described = trace.run(self._function)
        self.run = _Writer(trace, arguments).plan(described, self._function, self.run)
        self._conditions += trace.conditions
        self._plans += 1
        return result


def _is_ordinary(value: Any) -> bool:
    is_tensor = type(value) in (Tensor, nn.Parameter)
    return value is None or (is_tensor and value.layout == torch.strided and (value.is_cpu or value.is_cuda))


class _Writer:
    """Writes the function for one trace. Buffer 3 is called `b3`, and its address `p3`."""

    def __init__(self, trace: Trace, arguments: Sequence[Tensor | None]) -> None:
        self._trace, self._arguments, self._source = trace, arguments, Source()
        self._constant = self._source.constant
        self._addressed: set[int] = set()
        self._wholes = {
            at: View(at, 0, tuple(each.shape), each.stride(), each.element_size())
            for at, each in enumerate(arguments)
            if each is not None
        }

    def plan(self, result: Any, wrapper: Callable[..., Any], otherwise: Callable[..., Any]) -> Callable[..., Any]:
        """After an incomplete trace, it hands this layout to the wrapper, so that it is not traced again."""
        parameters = [f"b{at}" for at in range(len(self._arguments))]
        given, checks = ", ".join(parameters), " and ".join(self._checks())
        body = self._body(result) if self._trace.is_complete else [f"return {self._constant(wrapper)}({given})"]
        self._source.lines += [f"if not ({checks}): return {self._constant(otherwise)}({given})", *body]
        return self._source.function(parameters)

    def _checks(self) -> list[str]:
        constant, alignment = self._constant, self._trace.alignment
        checks = [f"{constant(each.read)}() is {constant(each.value)}" for each in self._trace.conditions]
        for at, each in enumerate(self._arguments):
            checks.append(f"type(b{at}) is {constant(type(each))}")
            if each is None:
                continue
            checks.append(f"b{at}.stride() == {constant(each.stride())} and b{at}.shape == {constant(each.shape)}")
            if self._trace.steps or not self._trace.is_complete:  # views alone suit any dtype and device
                on_device = "is_cpu" if each.is_cpu else f"device == {constant(each.device)}"
                checks.append(f"b{at}.dtype is {constant(each.dtype)} and b{at}.{on_device}")
            if alignment > 1:
                checks.append(f"(p{at} := b{at}.data_ptr()) % {alignment} == {each.data_ptr() % alignment}")
                self._addressed.add(at)
        return checks

    def _body(self, result: Any) -> list[str]:
        is_several = type(result) in (tuple, list)
        results = list(result) if is_several else [result]
        lines = []
        for step in self._trace.steps:
            lines += self._launch(step) if isinstance(step, Launched) else [self._new_buffer(step, results)]
        listed = "".join(f"{self._value(each)}, " for each in results)
        several = f"[{listed}]" if isinstance(result, list) else f"({listed})"
        return [*lines, f"return {several if is_several else self._value(result)}"]

    def _new_buffer(self, step: NewBuffer, results: Sequence[Any]) -> str:
        whole, function, args = step.whole, step.function, step.args
        if function is None:  # allocated as the result that fills it, which saves a view
            whole = next((each for each in results if isinstance(each, View) and _fills(each, whole)), whole)
            function, args = torch.empty_strided, (whole.shape, whole.strides)
        self._wholes[whole.buffer] = whole
        given = [*map(self._value, args), *(f"{name}={self._constant(each)}" for name, each in _safe(step.kwargs))]
        return f"b{whole.buffer} = {self._constant(function)}({', '.join(given)})"

    def _launch(self, step: Launched) -> list[str]:
        """Each run of fields between two addresses is packed now."""
        lines, layout, values = [], "", []
        for are_addresses, run in itertools.groupby(step.fields, lambda field: isinstance(field, View)):
            fields: list[Any] = list(run)
            if not are_addresses:
                layout += f"{len(content := packed(*fields))}s"
                values.append(self._constant(content))
                continue
            for view in fields:
                if view.buffer not in self._addressed:
                    self._addressed.add(view.buffer)
                    lines.append(f"p{view.buffer} = b{view.buffer}.data_ptr()")
                layout += "q"
                offset = f" + {self._constant(view.offset * view.element_size)}" if view.offset else ""
                values.append(f"p{view.buffer}{offset}")
        pack = self._constant(struct.Struct(layout).pack)
        return [*lines, f"{self._constant(step.launch)}({pack}({', '.join(values)}))"]

    def _value(self, value: Any) -> str:
        if not isinstance(value, View):
            return self._constant(value)
        name = f"b{value.buffer}"
        if value == self._wholes[value.buffer]:
            return name
        offset = f", {name}.storage_offset() + {self._constant(value.offset)}" if value.offset else ""
        return f"{name}.as_strided({self._constant(value.shape)}, {self._constant(value.strides)}{offset})"


def _fills(view: View, whole: View) -> bool:
    span = 1 + sum((side - 1) * stride for side, stride in zip(view.shape, view.strides, strict=True))
    return (view.buffer, view.offset) == (whole.buffer, 0) and span == math.prod(view.shape) == math.prod(whole.shape)


def _safe(kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
    """torch has just accepted these keywords, so they are its own parameters' names."""
    assert all(name.isidentifier() for name in kwargs)
    return list(kwargs.items())
