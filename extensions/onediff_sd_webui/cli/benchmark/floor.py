"""The least time that the arithmetic could take: counted operations over the best rate that a matmul reaches."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from ...cache.graphs import Graphs
from ...cache.measurements import timed
from ...engines.native.engine import Native
from ...kernels import products
from ...kernels.declared.linear import native_linear
from ...samples.full_size import Part


def operations(part: Part, size: int) -> tuple[int, int]:
    """In all matmuls of a part that has no weights yet; and those of them in 3x3 convolutions that Winograd suits."""
    in_3x3 = []

    def count(layer: Any, _inputs: Any, output: Tensor) -> None:
        in_3x3.append(2 * output.numel() * layer.weight[0].numel())

    for layer in part.modules():
        if isinstance(layer, nn.Conv2d) and (layer.kernel_size, layer.stride) == ((3, 3), (1, 1)):
            layer.register_forward_hook(count)
    part.requires_grad_(True)  # the counter follows the backward pass too, and fails where there can be none
    with torch.enable_grad(), FlopCounterMode(display=False) as counter:
        part(*(each.to("meta") for each in part.inputs(size, 0)))
    return counter.get_total_flops(), sum(in_3x3)


def peak_rate(device: torch.device, dtype: torch.dtype, cache: Path) -> float:
    """In operations a second, by the best kernel at hand."""
    rows, depth, width = (1536, 1280, 1280) if device.type == "cpu" else (8192, 8192, 8192)
    x, weight = (torch.randn(side, depth, device=device).to(dtype) for side in (rows, width))
    kernels: list[Callable[[], Any]] = [lambda: x @ weight.T]
    if (device.type, dtype) == ("cpu", torch.float32):
        if products.has_onednn():
            kernels.append(lambda: products.product(x, weight, None))
        if Native("native").load_kernels(Graphs(cache), device) is None:
            kernels.append(lambda: native_linear(x, weight, None, False, None))
    best = min(timed(kernel, [device])[1] for kernel in kernels for _ in range(10))
    return 2 * math.prod((rows, depth, width)) / best
