"""Sends fp32 linear layers on a CPU to oneDNN, along with the convolutions that are better as one matmul."""

import math
from typing import Any

from torch import fx

from ..graph.nodes import calls, replace, spec
from ..kernels.products import onednn_linear, onednn_patch_conv
from .patterns import is_plain_conv, is_plain_linear

MIN_MULTIPLICATIONS = 1 << 21  # below this, oneDNN's cost per call outweighs its speed


def is_large(node: Any) -> bool:
    """Of a linear layer or a convolution."""
    _, *depth = spec(node.args[1]).shape
    return math.prod((*spec(node).shape, *depth)) >= MIN_MULTIPLICATIONS


def use_onednn(graph: fx.Graph) -> None:
    for node in calls(graph, "linear"):
        if is_plain_linear(node) and is_large(node):
            replace(node, onednn_linear, *node.args)
    for node in calls(graph, "conv2d"):
        if is_plain_conv(node) and is_large(node):
            x, weight, bias, stride, padding, _, _ = node.args
            batch, outputs, height, width = spec(node).shape
            # A direct convolution copies the weight on each call, and this one copies the patches: pick the smaller.
            if spec(weight).shape[2:] == (1, 1) or batch * height * width <= outputs:
                replace(node, onednn_patch_conv, x, weight, bias, stride[0], padding[0])
