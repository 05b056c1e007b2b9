"""Kernels for images that keep their NCHW shape but lie in memory with the channels last."""

import torch
from torch import Tensor
from torch.nn import functional

from ..graph.ops import Kind, define

_VALUES_AT_ONCE = 1 << 18


@define(Kind.LAYOUT)
def to_channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


@define(Kind.COMPUTE)
def channels_last_group_norm(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, then_silu: bool
) -> Tensor:
    """torch's kernel for this layout loses digits when the mean is far from 0, and when the image is large."""

    def of_each_group(of_channels: Tensor) -> Tensor:
        return of_channels.view(batch, groups, -1).mean(2).repeat_interleave(channels // groups, 1)[:, None, None]

    pixels = x.permute(0, 2, 3, 1)
    batch, _, width, channels = pixels.shape
    centred = pixels - of_each_group(pixels.mean((1, 2)))
    variance = of_each_group(_squares_of_rows(centred).mean(1)) / width
    normal = centred.mul_(torch.rsqrt(variance + eps) * (1 if weight is None else weight))
    normal = (normal if bias is None else normal.add_(bias)).permute(0, 3, 1, 2)
    return functional.silu(normal, inplace=True) if then_silu else normal


def _squares_of_rows(pixels: Tensor) -> Tensor:
    """A few rows at a time, so that their squares stay in the processor's cache."""
    rows = pixels.split(max(1, _VALUES_AT_ONCE // pixels[:, 0].numel()), 1)
    return torch.cat([each.square().sum(2) for each in rows], 1)
