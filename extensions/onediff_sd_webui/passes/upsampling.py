"""Folds a nearest doubling into the 3x3 convolution after it, which leaves 4/9 of the arithmetic."""

import math

from torch import fx

from ..graph.nodes import add_call, calls, is_weight, replace, spec
from ..kernels.upsampling import folded_filters, upsampled_conv
from .patterns import doubled_image

MIN_PIXELS = 4096  # with fewer, the larger weights cost more in traffic than the arithmetic saves


def fold_upsampling(graph: fx.Graph, *, keeps_weights: bool = True) -> None:
    for node in calls(graph, "conv2d"):
        x, (_, weight, bias, *_) = doubled_image(node), node.args
        outputs, inputs = spec(weight).shape[:2]
        if x is None or math.prod(spec(node).shape) < MIN_PIXELS * outputs:
            continue
        folded = None
        if keeps_weights and is_weight(weight):
            with graph.inserting_before(node):
                folded = add_call(
                    graph, folded_filters, spec(weight)._replace(shape=(4 * outputs, inputs, 2, 2)), weight
                )
        replace(node, upsampled_conv, x, weight, folded, bias)
