"""Divides a graph's calls by when they run."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from ..graph.nodes import PROMPT, calls_host, inputs_of, is_call, placeholders, results_of, spec
from ..graph.ops import Kind

_LARGEST_KEPT_CONSTANT = 1 << 16  # elements
_FEWEST_CALLS_PER_PROMPT = 4  # without a product; fewer would not repay the comparison


class Stages:
    """Constants are computed once, and a transformer's position tables and text once for each prompt.

    The prologue is what a GPU graph does on the CPU, such as moving a timestep over; it runs on each call but outside
    any capture. The body is the rest.
    """

    def __init__(self, graph: fx.Graph) -> None:
        sources = placeholders(graph)
        self.inputs = inputs_of(graph)
        self.weights = sources[len(self.inputs) :]
        self.results = results_of(graph)
        calls: list[Any] = [node for node in graph.nodes if node.op == "call_function"]

        self.derived = [node for node in calls if node.target.kind is Kind.DERIVED]
        calls = [node for node in calls if node.target.kind is not Kind.DERIVED]
        constants = _closure(calls, set(), lambda node: not _is_handed_out(node) and _is_small(node))
        calls = [node for node in calls if node not in constants]
        self.prompts = [node for node in self.inputs if node.meta["role"] == PROMPT]
        per_prompt = _per_prompt(calls, self.prompts, {*self.weights, *constants})
        calls = [node for node in calls if node not in per_prompt]

        devices = {spec(node).device for node in graph.nodes if node.meta.get("spec")}
        self.gpus = {device for device in devices if device.type == "cuda"}
        on_cpu = {node for node in sources if spec(node).device.type == "cpu"}
        prologue = _closure(calls, on_cpu | constants.keys(), _reads_only_the_cpu) if self.gpus else {}

        self.constants, self.prologue = list(constants), list(prologue)
        self.body = [node for node in calls if node not in prologue]
        self.kept = _read_outside(constants)
        # The body's first arguments: those that change from call to call.
        self.per_prompt, self.of_the_prompt = list(per_prompt), _read_outside(per_prompt)
        earlier = prologue.keys() | per_prompt.keys()
        self.fresh = [node for node in self.inputs if not earlier.issuperset(node.users)]
        self.fresh += [*_read_outside(prologue), *self.of_the_prompt]

    @property
    def body_parameters(self) -> list[fx.Node]:
        return [*self.fresh, *self.weights, *self.derived, *self.kept]


def _closure(calls: Sequence[fx.Node], known: set[fx.Node], admits: Callable[[fx.Node], bool]) -> dict[fx.Node, None]:
    """The admitted calls that read only `known` nodes and each other, in order."""
    found: dict[fx.Node, None] = {}
    for node in calls:
        is_ready = all(source in known or source in found for source in node.all_input_nodes)
        if is_ready and not calls_host(node) and admits(node):
            found[node] = None
    return found


def _per_prompt(calls: Sequence[Any], prompts: Sequence[fx.Node], steady: set[fx.Node]) -> dict[fx.Node, None]:
    """The work on the prompts alone, and the tables that the graph only hands on. Not a weight's cast for the image."""
    possible = _closure(calls, {*prompts, *steady}, lambda node: not _is_handed_out(node)) if prompts else {}
    wanted: set[fx.Node] = set(prompts)
    for node in possible:
        if not wanted.isdisjoint(node.all_input_nodes):
            wanted.add(node)
    wanted.update(node for node in possible if any(map(_is_handed_out, node.users)))
    for node in reversed(possible):
        if node in wanted:
            wanted.update(node.all_input_nodes, node.users if node.meta["spec"] is None else ())
    found: dict[Any, None] = {node: None for node in possible if node in wanted}
    work = [node.target.kind for node in found if node.target.kind not in (Kind.LAYOUT, Kind.INDEX)]
    return found if Kind.PRODUCT in work or len(work) >= _FEWEST_CALLS_PER_PROMPT else {}


def _read_outside(stage: dict[fx.Node, None]) -> list[fx.Node]:
    return [node for node in stage if any(user not in stage for user in node.users)]


def _is_handed_out(node: Any) -> bool:
    """Whether the caller gets its memory, and may write to it."""
    if is_call(node, "result", "own_result"):
        return True
    return any(_is_handed_out(user) for user in node.users if is_call(user, "own_result") or _may_lead_to_one(user))


def _may_lead_to_one(view: Any) -> bool:
    return is_call(view, "reshape", "permute", "getitem") and len(view.users) == 1


def _is_small(node: fx.Node) -> bool:
    return node.meta["spec"] is not None and math.prod(spec(node).shape) <= _LARGEST_KEPT_CONSTANT


def _reads_only_the_cpu(node: fx.Node) -> bool:
    sources = [source for source in node.all_input_nodes if source.meta["spec"] is not None]
    if not node.all_input_nodes:
        return spec(node).device.type == "cpu"
    return all(spec(source).device.type == "cpu" for source in sources)
