"""fp32 matmuls on oneDNN, which unlike MKL uses the widest vector instructions on every maker's CPU."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from ..graph.ops import Kind, define

_ROWS_PER_BLOCK = 1024  # so that the hidden values are used while still in the processor's cache


@functools.cache
def has_onednn() -> bool:
    try:
        ones = torch.ones(2, 2, dtype=torch.float32, device="cpu")
        return bool(torch.equal(product(ones, ones, None), ones + ones))
    except (AttributeError, RuntimeError):
        return False


def product(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str = "none") -> Tensor:
    algorithm = "none" if activation == "gelu" else ""  # oneDNN's name for the exact GELU
    bias = None if bias is None else bias.contiguous()
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(
        x.contiguous(), weight.contiguous(), bias, activation, [], algorithm
    )
    return result


@define(Kind.PRODUCT, allocates=True)
def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return product(x, weight, bias)


@define(Kind.PRODUCT)
def onednn_feed_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, last_weight: Tensor, last_bias: Tensor | None
) -> Tensor:
    """A linear layer on `value * gelu(gate)`, where value and gate are the halves of another's output."""
    value_weight, gate_weight = weight.chunk(2)
    value_bias, gate_bias = (None, None) if bias is None else bias.chunk(2)
    rows = x.reshape(-1, x.shape[-1])
    result = x.new_empty(len(rows), len(last_weight))
    for block, out in zip(rows.split(_ROWS_PER_BLOCK), result.split(_ROWS_PER_BLOCK), strict=True):
        hidden = product(block, value_weight, value_bias).mul_(product(block, gate_weight, gate_bias, "gelu"))
        out.copy_(product(hidden, last_weight, last_bias))
    return result.view(*x.shape[:-1], -1)


@define(Kind.PRODUCT)
def onednn_patch_conv(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
    """A convolution as one matmul over its patches. Unlike a direct one, it reads the weight as it lies."""
    pixels = x.permute(0, 2, 3, 1)
    if padding:
        pixels = functional.pad(pixels, (0, 0, padding, padding, padding, padding))
    patches = pixels.unfold(1, weight.shape[2], stride).unfold(2, weight.shape[3], stride)
    return product(patches.flatten(3), weight.flatten(1), bias).permute(0, 3, 1, 2)
