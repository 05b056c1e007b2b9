"""Makes one node of a GEGLU, whose linear layer yields the largest tensor of a step."""

from __future__ import annotations

from typing import Any

from torch import fx

from ..engines.kernels.products import onednn_geglu
from ..graph.nodes import calls, is_call, replace, spec
from .patterns import is_plain_linear


def fuse_geglu(graph: fx.Graph) -> None:
    for node in calls(graph, "mul"):
        linear = _gated_linear(node)
        if linear is not None:
            replace(node, onednn_geglu, *linear.args)


def _gated_linear(product: Any) -> Any:
    """The linear layer in `value, gate = linear(x).chunk(2, -1); value * gelu(gate)`, or None."""
    if len(product.args) != 2 or not is_call(product.args[1], "gelu"):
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
