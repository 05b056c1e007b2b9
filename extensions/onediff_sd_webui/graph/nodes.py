"""What a graph is made of.

A graph is a `torch.fx.Graph`. Its placeholders are the call's inputs followed by the weights, each call node's
target is an `Op`, and each node that yields a tensor carries a `Spec`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from .ops import OPS, Kind, Op

# Of placeholders. A prompt is an input that is likely to stay the same from step to step.
INPUT, LATENTS, TIMESTEP, PROMPT, WEIGHT = ROLES = ("input", "latents", "timestep", "prompt", "weight")


class Ineligible(Exception):
    """A call cannot be replayed from a graph. The message completes "runs eagerly because ..."."""


class Unsettled(Ineligible):
    """A refusal that the next call may well not repeat."""


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Spec:
        return cls(tuple(tensor.shape), tensor.dtype, tensor.device)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def spec(node: Any) -> Spec:
    found: Spec = node.meta["spec"]
    return found


def op_of(value: Any) -> Op | None:
    return value.target if isinstance(value, fx.Node) and isinstance(value.target, Op) else None


def is_call(value: Any, *names: str) -> bool:
    """Whether `value` is a call of one of these ops. `torch.add` and `Tensor.add` both answer to "add"."""
    op = op_of(value)
    return op is not None and op.__name__ in names


def calls_host(value: Any) -> bool:
    op = op_of(value)
    return op is not None and op.kind is Kind.HOST


def is_weight(value: Any) -> bool:
    return isinstance(value, fx.Node) and value.meta.get("role") == WEIGHT


def calls(graph: fx.Graph, *names: str) -> Iterator[Any]:
    """The calls of these ops, from a copy of the node list so that a pass can edit the graph meanwhile."""
    return (node for node in list(graph.nodes) if is_call(node, *names))


def placeholders(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def inputs_of(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in placeholders(graph) if not is_weight(node)]


def input_for(graph: fx.Graph, role: str) -> fx.Node | None:
    """The one to which the host gave this role."""
    return next((node for node in placeholders(graph) if node.meta["role"] == role), None)


def add_placeholder(graph: fx.Graph, role: str, result: Spec) -> fx.Node:
    node = graph.placeholder(f"{role}{len(graph.nodes)}")
    node.meta.update(role=role, spec=result)
    return node


def add_call(graph: fx.Graph, op: Op | str, result: Spec | None, /, *args: Any, **kwargs: Any) -> fx.Node:
    target = OPS[op] if isinstance(op, str) else op
    node = graph.create_node("call_function", target, args, kwargs, name=f"n{len(graph.nodes)}")
    node.meta["spec"] = result
    return node


def add_permute(graph: fx.Graph, node: fx.Node, order: tuple[int, ...]) -> fx.Node:
    shape = tuple(spec(node).shape[axis] for axis in order)
    return add_call(graph, "permute", spec(node)._replace(shape=shape), node, order)


def replace(node: fx.Node, op: Op | str, /, *args: Any) -> fx.Node:
    """Put a call that yields the same value in the place of `node`."""
    with node.graph.inserting_before(node):
        replacement = add_call(node.graph, op, node.meta["spec"], *args)
    bypass(node, replacement)
    return replacement


def bypass(node: fx.Node, replacement: fx.Node) -> None:
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)


def drop_unused(graph: fx.Graph) -> None:
    """A pure call that nothing reads can go."""
    for node in reversed(list(graph.nodes)):
        if node.op == "call_function" and not node.users and not calls_host(node):
            graph.erase_node(node)


def extract(parameters: Sequence[fx.Node], body: Sequence[Any], results: Sequence[fx.Node]) -> fx.Graph:
    """These calls as a graph of their own, whose inputs are `parameters`."""
    graph = fx.Graph()
    copies = {node: add_placeholder(graph, INPUT, spec(node)) for node in parameters}
    for node in body:
        args: Any = fx.node.map_arg(node.args, copies.__getitem__)
        kwargs: Any = fx.node.map_arg(node.kwargs, copies.__getitem__)
        copies[node] = add_call(graph, node.target, node.meta["spec"], *args, **kwargs)
    graph.output(tuple(copies[node] for node in results))
    return graph


def results_of(graph: fx.Graph) -> list[Any]:
    output: Any = next(iter(reversed(graph.nodes)))
    return list(output.args[0])


def main_device(graph: fx.Graph) -> torch.device:
    """Where the work is done: a GPU's graph may have a few nodes on the CPU."""
    devices = (spec(node).device for node in graph.nodes if node.meta.get("spec"))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
