"""Questions that several passes ask about a node."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..graph.nodes import spec


def is_cpu_fp32(node: Any) -> bool:
    """Whether the call reads and yields only fp32 tensors on the CPU, none of them empty."""
    specs = [spec(each) for each in (node, *node.all_input_nodes)]
    return all(each.dtype == torch.float32 and each.device.type == "cpu" and math.prod(each.shape) for each in specs)


def is_plain_conv(node: Any) -> bool:
    """A batched fp32 convolution on the CPU, with no dilation or groups, and the same steps along both axes."""
    _, _, _, stride, padding, dilation, groups = node.args
    return (
        is_cpu_fp32(node)
        and len(spec(node).shape) == 4
        and (dilation, groups) == ((1, 1), 1)
        and not isinstance(padding, str)
        and stride[0] == stride[1]
        and padding[0] == padding[1]
    )


def is_plain_linear(node: Any) -> bool:
    x, weight, bias = node.args
    return (
        is_cpu_fp32(node)
        and len(spec(x).shape) >= 2
        and len(spec(weight).shape) == 2
        and (bias is None or spec(bias).shape == spec(weight).shape[:1])
    )
