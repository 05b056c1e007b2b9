"""A routine's calls as plain data, and as one straight-line Python function."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..graph.host_calls import host_call, lent
from ..graph.ops import OPS, Op
from ..kernels.plans import PlannedCall
from ..kernels.source import Source


class Slot(int):
    """Among a step's arguments, the position of a parameter or of an earlier step's value."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"v{int(self)}"


class Statement(NamedTuple):
    slot: Slot
    op: Op | PlannedCall
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reads: tuple[Slot, ...]  # those among its arguments, each once


def generate(
    parameters: Sequence[Slot],
    steps: Sequence[Statement],
    results: Slot | list[Slot],
    on_each_value: Callable[[Any], None] | None = None,
) -> Callable[..., Any]:
    """A function that makes these calls in order, and drops each value right after its last use."""
    source = Source()
    last_reader = {slot: step.slot for step in steps for slot in (step.slot, *step.reads)}
    kept = {*parameters, *(results if isinstance(results, list) else [results])}
    if any(step.op is host_call for step in steps):
        source.lines.append(f"callees = {source.constant(lent)}.get().callees")
    for step in steps:
        source.lines.append(f"{step.slot!r} = {_call(source, step)}")
        if on_each_value:
            source.lines.append(f"{source.constant(on_each_value)}({step.slot!r})")
        if done := [slot for slot in (step.slot, *step.reads) if last_reader[slot] == step.slot and slot not in kept]:
            source.lines.append(f"del {', '.join(map(repr, done))}")
    source.lines.append(f"return {results!r}")
    return source.function([*map(repr, parameters)])


def _call(source: Source, step: Statement) -> str:
    """A step under dynamic VRAM has thousands of the first two kinds, so they are spelled out."""
    arguments = list(_arguments(source, step))
    if step.op is host_call and arguments:
        return f"callees[{arguments[0]}]({', '.join(arguments[1:])})"
    if step.op is OPS["item"] and len(step.args) == 2:
        return f"{arguments[0]}[{arguments[1]}]"
    return f"{source.constant(step.op)}.{'function' if isinstance(step.op, Op) else 'run'}({', '.join(arguments)})"


def _arguments(source: Source, step: Statement) -> Iterator[str]:
    for value in step.args:
        yield _expression(source, value)
    if step.kwargs:  # whose names may come from a file, so they are objects too
        yield f"**{_expression(source, step.kwargs)}"


def _expression(source: Source, value: Any) -> str:
    if type(value) is Slot:
        return repr(value)
    if not _holds_a_slot(value):
        return source.constant(value)
    items = [_expression(source, each) for each in _items(value)]
    if isinstance(value, dict):
        return "{" + ", ".join(f"{source.constant(key)}: {item}" for key, item in zip(value, items, strict=True)) + "}"
    listed = "".join(f"{item}, " for item in items)
    if isinstance(value, slice) or hasattr(value, "_fields"):
        return f"{source.constant(type(value))}({listed})"
    return f"[{listed}]" if isinstance(value, list) else f"({listed})"


def _items(value: Any) -> Sequence[Any]:
    if isinstance(value, (tuple, list)):
        return value
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    return list(value.values()) if isinstance(value, dict) else ()


def _holds_a_slot(value: Any) -> bool:
    return type(value) is Slot or any(map(_holds_a_slot, _items(value)))
