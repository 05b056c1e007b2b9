"""Runs a graph node by node, freeing each value after its last use."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from ..graph.nodes import is_call, op_of, spec
from ..graph.ops import Kind, Op
from .stages import Stages

Layouts = list[Sequence[int] | None]  # the strides of a routine's parameters, and then of its values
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

    def __call__(self, arguments: Sequence[Any], layouts: Layouts | None = None) -> list[Any]:
        """Fills `layouts`, if it is given."""
        assert len(arguments) == self._parameter_count
        values = list(arguments)
        if layouts is not None:
            layouts[:] = map(_strides, values)
        for op, args, kwargs, flat, last_use_of in self._steps:
            if flat:
                values.append(op.function(*[values[a] if type(a) is _Slot else a for a in args], **kwargs))
            else:
                values.append(_call_with_nested_slots(op, args, kwargs, values))
            if layouts is not None:
                layouts.append(_strides(values[-1]))
            for slot in last_use_of:
                values[slot] = None
        return [values[slot] for slot in self._results]


def _call_with_nested_slots(op: Op, args: Any, kwargs: Any, values: list[Any]) -> Any:
    args, kwargs = fx.node.map_aggregate((args, kwargs), lambda a: values[a] if type(a) is _Slot else a)
    return op.function(*args, **kwargs)


def _strides(value: Any) -> tuple[int, ...] | None:
    return value.stride() if isinstance(value, Tensor) else None


def _bytes(node: fx.Node) -> int:
    return 0 if node.meta["spec"] is None else spec(node).bytes


def _holds_node(value: Any) -> bool:
    found: list[fx.Node] = []
    fx.node.map_arg(value, found.append)
    return bool(found)


class Derived(NamedTuple):
    op: Op
    inputs: list[int]  # these two are the positions of its arguments
    weights: list[int]
    bytes: int


def _derived(node: Any, stages: Stages) -> Derived:
    inputs, weights = (
        [kind.index(each) for each in node.args if each in kind] for kind in (stages.inputs, stages.weights)
    )
    return Derived(node.target, inputs, weights, _bytes(node))


class PerPrompt:
    def __init__(self, stages: Stages) -> None:
        read = {source for node in stages.per_prompt for source in node.all_input_nodes}
        self._inputs, self._weights = (
            [position for position, node in enumerate(kind) if node in read] for kind in (stages.inputs, stages.weights)
        )
        parameters = [node for node in (*stages.inputs, *stages.weights) if node in read]
        self.routine = Routine([*parameters, *stages.kept], stages.per_prompt, stages.of_the_prompt)
        self.bytes = sum(map(_bytes, (*stages.of_the_prompt, *parameters[: len(self._inputs)])))

    def sources(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return [inputs[each] for each in self._inputs], [weights[each] for each in self._weights]


@contextlib.contextmanager
def _one_way(stages: Stages, shares_halves: bool) -> Iterator[list[fx.Node]]:
    """The calls that are left of the body when each `either` knows its choice."""
    choices = {node: node.args for node in stages.body if is_call(node, "either")}
    for node, (_, half, whole) in choices.items():
        node.args = (True, half, None) if shares_halves else (False, None, whole)
    needed = set(stages.results)
    for node in reversed(stages.body):
        if node in needed:
            needed.update(node.all_input_nodes)
    try:
        yield [node for node in stages.body if node in needed]
    finally:
        for node, args in choices.items():
            node.args = args


class Program:
    """A graph's stages, ready to run, and shared by every region that recorded the same thing."""

    def __init__(self, graph: fx.Graph) -> None:
        stages = Stages(graph)
        self.derived = [_derived(node, stages) for node in stages.derived]
        turned = {node.args[0] for node in stages.body if is_call(node, "to_channels_last")}
        self.filters = [position for position, weight in enumerate(stages.weights) if weight in turned]
        self._make_constants = Routine([], stages.constants, stages.kept)
        self._constants: list[Any] | None = None
        self._prologue_reads_weights = bool(stages.prologue)
        self.per_prompt = PerPrompt(stages) if stages.per_prompt else None
        weights = stages.weights if stages.prologue else []
        read_by_prologue = [*stages.inputs, *weights, *stages.kept, *stages.of_the_prompt]
        self._prologue = Routine(read_by_prologue, stages.prologue, stages.fresh)
        self.body = Routine(stages.body_parameters, stages.body, stages.results)

        # Where cond and uncond may share work, the body computes both ways. Later calls take only one.
        checks = [node for node in stages.body if is_call(node, "halves_are_equal")]
        self.halved_inputs = [stages.inputs.index(source) for node in checks for source in node.all_input_nodes]
        self.ways = {False: self.body}
        for shares_halves in (False, True) if checks else ():
            with _one_way(stages, shares_halves) as calls:
                self.ways[shares_halves] = Routine(stages.body_parameters, calls, stages.results)

        work = [node for node in stages.body if node not in checks]
        touched = [*work, *(source for node in work for source in node.all_input_nodes)]
        stays_on_gpu = all(node.meta["spec"] is None or spec(node).device in stages.gpus for node in touched)
        capturable = len(stages.gpus) == 1 and stays_on_gpu and not any(map(_spoils_a_capture, stages.body))
        self.capture_device = next(iter(stages.gpus)) if capturable else None

    def constants(self) -> list[Any]:
        if self._constants is None:
            self._constants = self._make_constants([])
        return self._constants

    def fresh_values(self, inputs: Sequence[Tensor], weights: Sequence[Tensor], kept: Any = None) -> list[Tensor]:
        """The body's first arguments: those that change from call to call. `kept` is what `of_the_prompt` gave."""
        if kept is None:
            kept = self.of_the_prompt(*self.per_prompt.sources(inputs, weights)) if self.per_prompt else []
        return self._prologue([*inputs, *(weights if self._prologue_reads_weights else []), *self.constants(), *kept])

    def of_the_prompt(self, prompts: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
        assert self.per_prompt is not None
        return self.per_prompt.routine([*prompts, *weights, *self.constants()])


def _spoils_a_capture(node: Any) -> bool:
    """Python lists, as data or as an index, are copied to the GPU by a call that a capture does not allow."""
    if is_call(node, "host_attention"):
        return not node.args[3]
    if node.target.kind is not Kind.INDEX:
        return is_call(node, "tensor")
    index = node.args[1] if len(node.args) > 1 else ()
    return any(isinstance(part, (list, tuple)) for part in (index if isinstance(index, tuple) else [index]))
