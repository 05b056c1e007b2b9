"""A graph as the routines that run it: one for each of its stages."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from ..graph.nodes import calls_host, is_call, spec
from ..graph.ops import Kind, Op
from .routine import Layouts as Layouts
from .routine import Routine as Routine
from .routine import bytes_of
from .stages import Stages


class Derived(NamedTuple):
    op: Op
    inputs: list[int]  # these two are the positions of its arguments
    weights: list[int]
    bytes: int


def _derived(node: Any, stages: Stages) -> Derived:
    inputs, weights = (
        [kind.index(each) for each in node.args if each in kind] for kind in (stages.inputs, stages.weights)
    )
    return Derived(node.target, inputs, weights, bytes_of(node))


class PerPrompt:
    def __init__(self, stages: Stages) -> None:
        read = {source for node in stages.per_prompt for source in node.all_input_nodes}
        self._inputs, self._weights = (
            [position for position, node in enumerate(kind) if node in read] for kind in (stages.inputs, stages.weights)
        )
        parameters = [node for node in (*stages.inputs, *stages.weights) if node in read]
        self.routine = Routine([*parameters, *stages.kept], stages.per_prompt, stages.of_the_prompt)
        self.bytes = sum(map(bytes_of, (*stages.of_the_prompt, *parameters[: len(self._inputs)])))

    def sources(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return [inputs[each] for each in self._inputs], [weights[each] for each in self._weights]


@contextlib.contextmanager
def _one_way(stages: Stages, shares_halves: bool) -> Iterator[list[fx.Node]]:
    """The calls that are left of the body when each `either` knows its choice."""
    choices = {node: node.args for node in stages.body if is_call(node, "either")}
    for node, (_, half, whole) in choices.items():
        node.args = (True, half, None) if shares_halves else (False, None, whole)
    needed = {*stages.results, *(node for node in stages.body if calls_host(node))}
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
        # The positions of the convolution weights that are best kept channels-last.
        self.channels_last_weights = [position for position, weight in enumerate(stages.weights) if weight in turned]
        self._make_constants = Routine([], stages.constants, stages.kept)
        self._constants: list[Any] | None = None
        self._prologue_reads_weights = bool(stages.prologue)
        self.per_prompt = PerPrompt(stages) if stages.per_prompt else None
        weights = stages.weights if stages.prologue else []
        read_by_prologue = [*stages.inputs, *weights, *stages.kept, *stages.of_the_prompt]
        self._prologue = Routine(read_by_prologue, stages.prologue, stages.fresh)
        self._inputs_are_the_fresh_values = stages.fresh == stages.inputs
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
        if self._inputs_are_the_fresh_values:
            return [*inputs]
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
        return is_call(node, "tensor") or calls_host(node)
    index = node.args[1] if len(node.args) > 1 else ()
    return any(isinstance(part, (list, tuple)) for part in (index if isinstance(index, tuple) else [index]))
