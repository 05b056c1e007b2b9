"""Cuts a graph at its products and attention. What lies between them is bound by memory, and gains from fusion.

The products stay on the kernels that the passes chose. So a piece takes no large weight, and the pieces of equal
blocks are equal.
"""

import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ...graph import serialise
from ...graph.nodes import add_call, extract, is_call, main_device, spec
from ...graph.ops import Kind, Op
from ..program import Layouts
from ..stages import Stages

_VIEWS = ("reshape", "permute", "chunk", "split", "item")
_NORMS = ("group_norm", "wide_group_norm", "layer_norm", "channels_last_group_norm")
_OTHER_FUSIBLE = ("cast", "cat", "concat", "to_channels_last")
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

Kernel = Callable[..., Sequence[Tensor]]


class Fusion:
    def __init__(self, calls: list[Any], strides: Mapping[fx.Node, Any]) -> None:
        inside = set(calls)
        self.calls = calls
        self.inputs = list({source: None for node in calls for source in node.all_input_nodes if source not in inside})
        self.outputs = [node for node in calls if any(user not in inside for user in node.users)]
        self.graph = extract(self.inputs, calls, self.outputs)
        self.input_strides = [tuple(strides[node]) for node in self.inputs]
        # Each output's axes from the outermost in memory, so that later calls meet the layouts that they met before.
        self.output_orders = [_memory_order(strides[node]) for node in self.outputs]
        described = f"{serialise.dumps(self.graph)}{self.input_strides}{self.output_orders}"
        self.name = hashlib.sha256(described.encode()).hexdigest()[:16]


def cut(graph: fx.Graph, layouts: Layouts) -> list[Fusion]:
    stages, device = Stages(graph), main_device(graph)
    strides = dict(zip((*stages.body_parameters, *stages.body), layouts, strict=True))
    runs = itertools.groupby(stages.body, lambda node: _is_fusible(node, device))
    trimmed = [_without_outer_views(list(run)) for fusible, run in runs if fusible]
    return [Fusion(calls, strides) for calls in trimmed if _is_worth_a_kernel(calls)]


def fuse(graph: fx.Graph, pieces: Sequence[Fusion], kernels: Mapping[str, Kernel]) -> None:
    """Put one call in the place of each piece that has a kernel."""
    # From the end, so that the inputs of the piece in hand are still the nodes that it knows.
    for piece in reversed(pieces):
        if piece.name not in kernels:
            continue
        last, outer_views = piece.calls[-1], _views_among(piece)
        with graph.inserting_before(last):
            call = add_call(graph, Op("fused", kernels[piece.name], Kind.COMPUTE), None, *piece.inputs)
            for position, output in enumerate(piece.outputs):
                output.replace_all_uses_with(add_call(graph, "item", spec(output), call, position))
        for view in outer_views:
            last.prepend(view)
        for node in reversed(piece.calls):
            graph.erase_node(node)


def _views_among(piece: Fusion) -> list[fx.Node]:
    """The nodes that read a piece's outputs and stand between its calls. They must move behind it."""
    inside, node = set(piece.calls), piece.calls[0]
    readers: dict[fx.Node, None] = {}
    while node is not piece.calls[-1]:
        if node not in inside and any(source in inside or source in readers for source in node.all_input_nodes):
            readers[node] = None
        node = node.next
    return list(readers)


def _is_fusible(node: Any, device: torch.device) -> bool:
    if node.target.kind is not Kind.POINTWISE and not is_call(node, *_VIEWS, *_NORMS, *_OTHER_FUSIBLE):
        return False
    if any(is_call(each, "number") for each in node.all_input_nodes):
        return False
    specs = [each.meta["spec"] for each in (node, *node.all_input_nodes) if each.meta["spec"]]
    return all(each.device == device and each.dtype in _DTYPES and 0 not in each.shape for each in specs)


def _without_outer_views(run: list[Any]) -> list[Any]:
    """A view of an input or of an output is free outside the piece."""
    inside: dict[fx.Node, None] = {}
    for node in run:
        if not is_call(node, *_VIEWS) or node.args[0] in inside:
            inside[node] = None
    for node in reversed(list(inside)):
        if is_call(node, *_VIEWS) and not any(user in inside for user in node.users):
            del inside[node]
    return list(inside)


def _is_worth_a_kernel(calls: list[Any]) -> bool:
    inside = set(calls)
    # A kernel takes and gives tensors, and not the tuple of a `chunk`.
    if any(node.meta["spec"] is None and not inside.issuperset(node.users) for node in calls):
        return False
    working = [node for node in calls if not is_call(node, *_VIEWS, "to_channels_last")]
    return len(working) > 1 or any(is_call(node, *_NORMS) for node in working)


def _memory_order(strides: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))
