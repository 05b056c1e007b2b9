"""Runs a graph node by node, freeing each value after its last use."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from ..graph.nodes import is_call, op_of, placeholders, spec
from ..graph.ops import Kind, Op

_LARGEST_KEPT_CONSTANT = 1 << 16  # elements
_NO_KEYWORDS: dict[str, Any] = {}


class _Slot(int):
    """Among a step's arguments, the position of an earlier value."""

    __slots__ = ()


class _Step(NamedTuple):
    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    flat: bool  # its slots all stand directly among the positional arguments
    last_use_of: tuple[int, ...]


class Routine:
    """Computes `results` from `parameters` through the given calls. It keeps no node, since a graph takes megabytes."""

    def __init__(self, parameters: Sequence[fx.Node], body: Sequence[fx.Node], results: Sequence[fx.Node]) -> None:
        slots = {node: _Slot(position) for position, node in enumerate((*parameters, *body))}
        last_user = {source: node for node in body for source in node.all_input_nodes if source not in results}
        self._parameter_count = len(parameters)
        self._results = [slots[node] for node in results]
        self._steps: list[_Step] = []
        self.peak_bytes = live = 0  # the most memory that its own values take at once, counting views as copies
        for node in body:
            op = op_of(node)
            assert op is not None
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), slots.__getitem__)
            flat = not _holds_node(([value for value in node.args if not isinstance(value, fx.Node)], node.kwargs))
            done = [source for source in node.all_input_nodes if last_user.get(source) is node]
            self._steps.append(_Step(op, args, kwargs or _NO_KEYWORDS, flat, tuple(map(slots.__getitem__, done))))
            live += _bytes(node)
            self.peak_bytes = max(self.peak_bytes, live)
            live -= sum(_bytes(source) for source in done if slots[source] >= len(parameters))

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        assert len(arguments) == self._parameter_count
        values = list(arguments)
        for op, args, kwargs, flat, last_use_of in self._steps:
            if flat:
                values.append(op.function(*[values[a] if type(a) is _Slot else a for a in args], **kwargs))
            else:
                values.append(_call_with_nested_slots(op, args, kwargs, values))
            for slot in last_use_of:
                values[slot] = None
        return [values[slot] for slot in self._results]


def _call_with_nested_slots(op: Op, args: Any, kwargs: Any, values: list[Any]) -> Any:
    args, kwargs = fx.node.map_aggregate((args, kwargs), lambda a: values[a] if type(a) is _Slot else a)
    return op.function(*args, **kwargs)


def _bytes(node: fx.Node) -> int:
    return 0 if node.meta["spec"] is None else math.prod(spec(node).shape) * spec(node).dtype.itemsize


def _holds_node(value: Any) -> bool:
    found: list[fx.Node] = []
    fx.node.map_arg(value, found.append)
    return bool(found)


class Program:
    """A graph in three stages, shared by every region that recorded the same thing.

    Constants are computed once. The prologue is what a GPU graph does on the CPU, such as moving a timestep over;
    it runs on each call but outside any capture. The body is the rest.
    """

    def __init__(self, graph: fx.Graph) -> None:
        sources = placeholders(graph)
        inputs = [node for node in sources if node.meta["role"] == "input"]
        weights = sources[len(inputs) :]
        *calls, output = (node for node in graph.nodes if node.op != "placeholder")
        results = list(output.args[0])

        derived = [node for node in calls if node.target.kind is Kind.DERIVED]
        # For each: the op, its weight's position, and the size of its result.
        self.derived: list[tuple[Op, int, int]] = [(n.target, weights.index(n.args[0]), _bytes(n)) for n in derived]
        calls = [node for node in calls if node.target.kind is not Kind.DERIVED]

        constants = _closure(calls, set(), lambda node: node not in results and _is_small(node))
        calls = [node for node in calls if node not in constants]

        devices = {spec(node).device for node in graph.nodes if node.meta.get("spec")}
        gpus = {device for device in devices if device.type == "cuda"}
        on_cpu = {node for node in sources if spec(node).device.type == "cpu"}
        prologue = _closure(calls, on_cpu | constants.keys(), _reads_only_the_cpu) if gpus else {}
        body = [node for node in calls if node not in prologue]

        kept = _read_outside(constants)
        fresh = [node for node in inputs if any(user not in prologue for user in node.users)] + _read_outside(prologue)
        self._make_constants = Routine([], list(constants), kept)
        self._constants: list[Any] | None = None
        self._prologue = Routine([*inputs, *(weights if prologue else []), *kept], list(prologue), fresh)
        self._prologue_reads_weights = bool(prologue)
        self.body = Routine([*fresh, *weights, *derived, *kept], body, results)

        touched = [*fresh, *body, *(source for node in body for source in node.all_input_nodes)]
        stays_on_gpu = all(node.meta["spec"] is None or spec(node).device in gpus for node in touched)
        capturable = len(gpus) == 1 and stays_on_gpu and not any(map(_uploads_data, body))
        self.capture_device = next(iter(gpus)) if capturable else None

    def constants(self) -> list[Any]:
        if self._constants is None:
            self._constants = self._make_constants([])
        return self._constants

    def fresh_values(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
        """The body's first arguments: those that change from call to call."""
        return self._prologue([*inputs, *(weights if self._prologue_reads_weights else []), *self.constants()])


def _closure(calls: Sequence[fx.Node], known: set[fx.Node], admits: Callable[[fx.Node], bool]) -> dict[fx.Node, None]:
    """The admitted calls that read only `known` nodes and each other, in order."""
    found: dict[fx.Node, None] = {}
    for node in calls:
        if all(source in known or source in found for source in node.all_input_nodes) and admits(node):
            found[node] = None
    return found


def _read_outside(stage: dict[fx.Node, None]) -> list[fx.Node]:
    return [node for node in stage if any(user not in stage for user in node.users)]


def _uploads_data(node: Any) -> bool:
    """Python lists, as data or as an index, are copied to the GPU by a call that a capture does not allow."""
    if node.target.kind is not Kind.INDEX:
        return is_call(node, "tensor")
    index = node.args[1] if len(node.args) > 1 else ()
    return any(isinstance(part, (list, tuple)) for part in (index if isinstance(index, tuple) else [index]))


def _is_small(node: fx.Node) -> bool:
    return node.meta["spec"] is not None and math.prod(spec(node).shape) <= _LARGEST_KEPT_CONSTANT


def _reads_only_the_cpu(node: fx.Node) -> bool:
    sources = [source for source in node.all_input_nodes if source.meta["spec"] is not None]
    if not node.all_input_nodes:
        return spec(node).device.type == "cpu"
    return all(spec(source).device.type == "cpu" for source in sources)
