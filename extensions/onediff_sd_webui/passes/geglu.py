"""Makes one node of a GEGLU and the linear layer after it, so that a step's largest tensor is never whole."""

from __future__ import annotations

from typing import Any

from torch import fx

from ..engines.kernels.products import onednn_feed_forward
from ..graph.nodes import calls, is_call, replace, spec
from .patterns import is_plain_linear


def fuse_geglu(graph: fx.Graph) -> None:
    for node in calls(graph, "linear"):
        first = _gated_linear(node.args[0]) if is_plain_linear(node) else None
        if first is not None:
            replace(node, onednn_feed_forward, *first.args, *node.args[1:])


def _gated_linear(product: Any) -> Any:
    """The linear layer in `value, gate = linear(x).chunk(2, -1); value * gelu(gate)`, or None."""
    if not is_call(product, "mul") or len(product.args) != 2 or not is_call(product.args[1], "gelu"):
        return None
    value, (gate, approximate) = product.args[0], product.args[1].args
    if approximate != "none" or not (is_call(value, "item") and is_call(gate, "item")):
        return None
    halves = value.args[0]
    if (value.args, gate.args) != ((halves, 0), (halves, 1)) or not (is_call(halves, "chunk") and halves.args):
        return None
    linear = halves.args[0]
    if not (is_call(linear, "linear") and is_plain_linear(linear)):
        return None
    *rows, width = spec(product).shape
    return linear if spec(linear).shape == (*rows, 2 * width) and spec(value) == spec(gate) else None
