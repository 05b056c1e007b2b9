"""Gives each attention the way that was chosen for its shape."""

from collections.abc import Mapping
from typing import Any

from torch import fx

from ..graph.nodes import calls, replace, spec
from ..kernels.attention import HOST, fused_attention, host_attention
from .host_calls import can_read_at
from .patterns import is_plain_attention, sole_user, widens

ANY_SHAPE = "any"
UNCAPTURED_HOST = "host, uncaptured"
Ways = Mapping[str, str]  # by shape: a fused backend, or one of the host's two


def without_upcast(node: Any) -> tuple[Any, list[Any]]:
    """The node that stands for the result, and Q, K and V, all in the model's own precision."""
    operands, narrowed = list(node.args[:3]), sole_user(node, "cast")
    if narrowed and all(widens(each) and spec(each.args[0])[1:] == spec(narrowed)[1:] for each in operands):
        narrow = [each.args[0] for each in operands]
        if can_read_at(narrowed, narrow):
            return narrowed, narrow
    return node, operands


def shape_of(node: Any) -> str:
    """Without the batch, of which cond and uncond may share half."""
    return " ".join(f"{spec(each).shape[1:]} {spec(each).dtype}" for each in without_upcast(node)[1])


def use_attention_ways(graph: fx.Graph, ways: Ways) -> None:
    for node in filter(is_plain_attention, calls(graph, "attention")):
        way, (last, operands), scale = ways.get(shape_of(node), ways.get(ANY_SHAPE)), without_upcast(node), node.args[5]
        if way in (HOST, UNCAPTURED_HOST):
            if scale is None:
                replace(last, host_attention, *operands, way == HOST)
        elif way is not None:
            replace(last, fused_attention, *operands, scale, way)
