"""Runs wide 3x3 convolutions by Winograd's method, in fp32 on a CPU."""

from __future__ import annotations

from torch import fx

from ..engines.kernels.winograd import tile_count, winograd_conv, winograd_filters
from ..graph.nodes import add_call, calls, is_weight, replace, spec
from .patterns import is_plain_conv

# With fewer channels or tiles, the transforms cost more than the products save.
MIN_CHANNELS = 64
MIN_TILES = 32
# Transformed filters are four times the weight's size. Layers with fewer tiles have the largest weights.
MIN_TILES_TO_KEEP_FILTERS = 128


def use_winograd(graph: fx.Graph) -> None:
    for node in calls(graph, "conv2d"):
        x, weight, bias, stride, padding, _, _ = node.args
        if not is_plain_conv(node) or stride != (1, 1):
            continue
        outputs, inputs, *window = spec(weight).shape
        batch, _, height, width = spec(node).shape
        tiles = tile_count(batch, height, width)
        if window != [3, 3] or min(outputs, inputs) < MIN_CHANNELS or tiles < MIN_TILES:
            continue
        filters = None
        if tiles >= MIN_TILES_TO_KEEP_FILTERS and is_weight(weight):
            with graph.inserting_before(node):
                filters = add_call(graph, winograd_filters, spec(weight)._replace(shape=(36, outputs, inputs)), weight)
        replace(node, winograd_conv, x, weight, filters, bias, padding[0])
