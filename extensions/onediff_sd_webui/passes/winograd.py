"""Runs wide 3x3 convolutions by Winograd's method, in fp32 on a CPU."""

from __future__ import annotations

from torch import fx

from ..engines.kernels.winograd import tile_count, winograd_conv, winograd_filters
from ..graph.nodes import add_call, calls, is_weight, replace, spec
from .patterns import is_plain_conv

# Transformed filters are four times the weight's size. With fewer tiles they save too little for their memory,
# and with fewer channels the transforms cost more than the products save.
MIN_TILES = 128
MIN_CHANNELS = 64


def use_winograd(graph: fx.Graph) -> None:
    for node in calls(graph, "conv2d"):
        x, weight, bias, stride, padding, _, _ = node.args
        if not (is_plain_conv(node) and is_weight(weight) and stride == (1, 1)):
            continue
        outputs, inputs, *window = spec(weight).shape
        batch, _, height, width = spec(node).shape
        if window == [3, 3] and min(outputs, inputs) >= MIN_CHANNELS and tile_count(batch, height, width) >= MIN_TILES:
            with graph.inserting_before(node):
                filters = add_call(graph, winograd_filters, spec(weight)._replace(shape=(36, outputs, inputs)), weight)
            replace(node, winograd_conv, x, weight, filters, bias, padding[0])
