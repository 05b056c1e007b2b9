"""Runs wide 3x3 convolutions by Winograd's method, in fp32 on a CPU.

F(4x4, 3x3) leaves a quarter of the multiplications. The transformed weights are four times the original's size.
"""

from torch import fx

from ..graph.nodes import add_call, calls, is_weight, replace, spec
from ..kernels.winograd import tile_count, winograd_conv, winograd_filters
from .patterns import is_plain_conv

MIN_CHANNELS = 64  # with fewer, the transforms cost more than the matmuls save
# Transformed weights are four times the weight's size, so they are kept only where many tiles use them.
MIN_TILES_TO_KEEP_WEIGHTS = 128
# Transforming on every call still beats a direct convolution of the largest weights, which copies them anyway.
MIN_TILES_TO_TRANSFORM_EACH_CALL = 32
LARGE_WEIGHT = 1 << 20  # pairs of channels


def use_winograd(graph: fx.Graph) -> None:
    for node in calls(graph, "conv2d"):
        x, weight, bias, stride, padding, _, _ = node.args
        if not is_plain_conv(node) or stride != (1, 1):
            continue
        outputs, inputs, *window = spec(weight).shape
        if window != [3, 3] or min(outputs, inputs) < MIN_CHANNELS:
            continue
        batch, _, height, width = spec(node).shape
        tiles = tile_count(batch, height, width)
        if tiles >= MIN_TILES_TO_KEEP_WEIGHTS and is_weight(weight):
            with graph.inserting_before(node):
                kept = add_call(graph, winograd_filters, spec(weight)._replace(shape=(36, outputs, inputs)), weight)
            replace(node, winograd_conv, x, weight, kept, bias, padding[0])
        elif tiles >= MIN_TILES_TO_TRANSFORM_EACH_CALL and outputs * inputs >= LARGE_WEIGHT:
            replace(node, winograd_conv, x, weight, None, bias, padding[0])
