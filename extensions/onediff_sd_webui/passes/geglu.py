"""Makes one node of a GEGLU and the linear layer after it, so that a step's largest tensor is never whole."""

from typing import Any

from torch import fx

from ..graph.nodes import calls, is_call
from ..kernels.products import onednn_feed_forward
from .host_calls import fuse
from .onednn import is_large
from .patterns import geglu_input, is_plain_linear


def fuse_geglu(graph: fx.Graph) -> None:
    for node in calls(graph, "linear"):
        first: Any = geglu_input(node.args[0]) if is_plain_linear(node) else None
        if is_call(first, "linear") and is_plain_linear(first) and is_large(first):
            fuse(node, onednn_feed_forward, *first.args, *node.args[1:])
