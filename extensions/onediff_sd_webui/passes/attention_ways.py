"""Gives each attention the way that was chosen for its shape."""

from collections.abc import Mapping
from typing import Any

from torch import fx

from ..graph.attention_order import Order
from ..graph.nodes import calls, is_call, replace, spec
from ..kernels.attention import HOST, fused_attention, host_attention, ordered_attention
from .host_calls import can_read_at
from .patterns import is_plain_attention, sole_user, widens

ANY_SHAPE = "any"
UNCAPTURED_HOST = "host, uncaptured"
Way = str | Order  # a fused backend, one of the host's two, or an order in which torch tries its backends
Ways = Mapping[str, Way]  # by shape


def attentions_in(graph: fx.Graph) -> list[Any]:
    return [*calls(graph, "attention", "grouped_attention")]


def can_race(node: Any) -> bool:
    """Whether a fused kernel or the host's function could be called directly."""
    return is_call(node, "attention") and is_plain_attention(node)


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
    shape = " ".join(f"{spec(each).shape[1:]} {spec(each).dtype}" for each in without_upcast(node)[1])
    return shape if can_race(node) else f"unraced {shape}"


def use_attention_ways(graph: fx.Graph, ways: Ways) -> None:
    for node in attentions_in(graph):
        way = ways.get(shape_of(node), ways.get(ANY_SHAPE) if can_race(node) else None)
        (last, operands), scale = without_upcast(node), node.args[5]
        if isinstance(way, tuple):
            replace(node, ordered_attention, way, is_call(node, "grouped_attention"), *node.args)
        elif way in (HOST, UNCAPTURED_HOST):
            if scale is None:
                replace(last, host_attention, *operands, way == HOST)
        elif way is not None:
            replace(last, fused_attention, *operands, scale, way)
