"""GroupNorm on a CPU, in two steps, so that a convolution can take the second in."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..cpp.launches import FP32, Cpp, CppLaunches
from ..registry import kernel, require
from ..samples import Sampler

_PIXELS_PER_SLICE = 256
_MOST_SLICES = 64


def _table_in_cpp(
    launch: CppLaunches, x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    batch, channels, height, width = x.shape
    require(groups > 0 and channels % groups == 0)
    slices = min(_MOST_SLICES, math.ceil(height * width / _PIXELS_PER_SLICE))
    sums = torch.empty(batch, slices, 2, channels, dtype=torch.float64, device="cpu")
    sizes = dict(batch=batch, pixels=height * width, channels=channels, slices=slices)
    launch("moments", out=sums, x=launch.pixels(x, *x.shape), **sizes)
    table = launch.result(batch, 3, channels)
    affine = dict(weight=launch.dense(weight, channels), bias=launch.dense(bias, channels))
    launch("norm_table", out=table, sums=sums, **affine, **sizes, groups=groups, eps=float(eps))
    return table


@kernel(lambda make: [(make.image(), 32, make.vector(), make.vector(), 1e-5)], Cpp("norms.h", _table_in_cpp, FP32))
def native_norm_table(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """A GroupNorm's mean, scale and bias, for each image and channel."""
    moments = torch.var_mean(x.unflatten(1, (groups, -1)), (2, 3, 4), correction=0)
    variance, mean = (each.repeat_interleave(x.shape[1] // groups, 1) for each in moments)
    scale = torch.rsqrt(variance + eps) * (1 if weight is None else weight)
    return torch.stack([mean, scale, torch.zeros_like(mean) + (0 if bias is None else bias)], 1)


def _normalise_in_cpp(launch: CppLaunches, x: Tensor, table: Tensor, then_silu: bool) -> Tensor:
    batch, channels, height, width = x.shape
    out = launch.result(batch, height, width, channels)
    given = dict(x=launch.pixels(x, *x.shape), table=launch.dense(table, batch, 3, channels))
    launch("normalise", out=out, **given, batch=batch, pixels=height * width, channels=channels, then_silu=then_silu)
    return out.permute(0, 3, 1, 2)


def _samples(make: Sampler) -> list[tuple[Any, ...]]:
    return [(make.image(), make(make.batch, 3, make.channels), then_silu) for then_silu in (True, False)]


@kernel(_samples, Cpp("norms.h", _normalise_in_cpp, FP32))
def native_normalise(x: Tensor, table: Tensor, then_silu: bool) -> Tensor:
    mean, scale, bias = table[..., None, None].unbind(1)
    normal = torch.addcmul(bias, x - mean, scale)
    return functional.silu(normal) if then_silu else normal
