"""A UNet's sums on a GPU: a residual with the LayerNorm after it, and a convolution's bias with its residual."""

import math
from typing import Any

from torch import Tensor
from torch.nn import functional

from ..cuda.launches import PACK, ROW_THREADS, WARP, WARPS, Cuda, CudaLaunches, parts_of
from ..registry import kernel, require
from ..samples import Sampler

_MOST_PACKS_PER_LANE = 8  # as in the source


def _layer_norm_in_cuda(
    launch: CudaLaunches, x: Tensor, addend: Tensor | None, weight: Tensor, offset: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    rows, width = math.prod(x.shape[:-1]), x.shape[-1]
    require(width % PACK == 0 and width <= WARP * PACK * _MOST_PACKS_PER_LANE)
    given = dict(x=launch.operand(x, *x.shape), addend=launch.operand(addend, *x.shape))
    given.update(weight=launch.operand(weight, width), offset=launch.operand(offset, width))
    out, total = x.new_empty(x.shape), None if addend is None else x.new_empty(x.shape)
    grid = parts_of(rows, WARPS[1]), 1
    launch("layer_norm", grid, WARPS, out=out, total=total, **given, rows=rows, width=width, eps=float(eps))
    return out, x if total is None else total


def _layer_norm_samples(make: Sampler) -> list[tuple[Any, ...]]:
    return [(make.tokens(), make.tokens(), make.vector(), make.vector(), 1e-5)]


@kernel(_layer_norm_samples, Cuda("rows.cu", _layer_norm_in_cuda))
def summed_layer_norm(
    x: Tensor, addend: Tensor | None, weight: Tensor, offset: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """The norm of the sum, and the sum."""
    total = x if addend is None else x + addend
    return functional.layer_norm(total, weight.shape, weight, offset, eps), total


def _sum_in_cuda(launch: CudaLaunches, x: Tensor, bias: Tensor, addend: Tensor | None) -> Tensor:
    pixels, width = launch.pixels(x, *x.shape), x.shape[1]
    assert pixels is not None
    given = dict(x=pixels, addend=launch.pixels(addend, *x.shape), bias=launch.operand(bias, width))
    out, grid = x.new_empty(pixels.shape), (parts_of(x.numel(), ROW_THREADS * PACK), 1)
    launch("add_biased", grid, (ROW_THREADS, 1), out=out, **given, elements=x.numel(), width=width)
    return out.permute(0, 3, 1, 2)


@kernel(lambda make: [(make.image(), make.vector(), make.image())], Cuda("rows.cu", _sum_in_cuda))
def biased_sum(x: Tensor, bias: Tensor, addend: Tensor | None) -> Tensor:
    biased = x + bias.view(-1, 1, 1)
    return biased if addend is None else biased + addend
