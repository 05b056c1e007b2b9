"""GroupNorm of a channels-last image on a GPU, with the sums or the join before it and the SiLU after."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..cuda.driver import Sides
from ..cuda.launches import PACK, Cuda, CudaLaunches, parts_of
from ..gpu import wide_group_norm
from ..registry import kernel, require
from ..samples import Sampler

_NORM_THREADS, _MOST_GROUPS = 512, 256  # as in the source
_NORM_BLOCKS = 256  # enough to fill a large card
_MOMENTS_BYTES = 12  # of one group in one slice
_MOMENTS_SHARE = 1 / 4  # of the bytes of a block's values
_SECTOR_BYTES, _LINE_BYTES = 32, 128  # as a card's caches fetch memory
_LONGEST_SLICE = 1 << 30


def _norm_shape(batch: int, pixels: int, channels: int, groups: int, element_size: int) -> tuple[Sides, int, int]:
    """The block, the number of bands, and the length of a slice.

    Each block reads its groups' moments from every slice. Bands of groups leave it fewer groups and fewer slices.
    """
    for bands in (1, 2, 4, 8):
        width = channels // bands
        band_bytes = width * element_size
        if bands > 1 and (groups % bands or band_bytes % _SECTOR_BYTES or band_bytes < _LINE_BYTES):
            break
        block = width // PACK, _NORM_THREADS // (width // PACK)
        slice_length = max(2 * block[1], parts_of(pixels, parts_of(_NORM_BLOCKS, batch * bands)))
        shape = block, bands, slice_length
        moments_bytes = parts_of(pixels, slice_length) * groups // bands * _MOMENTS_BYTES
        if moments_bytes <= _MOMENTS_SHARE * slice_length * band_bytes:
            break
    return shape


def _on_cuda(
    launch: CudaLaunches,
    x: Tensor,
    skip: Tensor | None,
    bias: Tensor | None,
    shift: Tensor | None,
    groups: int,
    weight: Tensor,
    offset: Tensor,
    eps: float,
    then_silu: bool,
) -> list[Tensor]:
    (batch, x_channels, *sides), channels = x.shape, len(weight)
    require(channels <= _NORM_THREADS * PACK and 0 < groups <= _MOST_GROUPS and channels % groups == 0)
    require((skip is None) == (channels == x_channels))
    job: dict[str, Any] = dict(
        x=launch.pixels(x, *x.shape), skip=launch.pixels(skip, batch, channels - x_channels, *sides)
    )
    if shift is not None:  # a slice of the one matmul for all ResBlocks
        shift = launch.strided_operand(shift, batch, channels, 1, 1)
        if shift.stride()[1] != 1 or shift.stride()[0] % PACK:
            shift = shift.clone(memory_format=torch.contiguous_format)
    job.update(bias=launch.operand(bias, channels), shift=shift, shift_stride=0 if shift is None else shift.stride()[0])
    job.update(weight=launch.operand(weight, channels), offset=launch.operand(offset, channels), eps=float(eps))

    pixels = math.prod(sides)
    block, bands, slice_length = _norm_shape(batch, pixels, channels, groups, x.element_size())
    require(slice_length <= _LONGEST_SLICE)
    slices = parts_of(pixels, slice_length)
    grid = slices * bands, batch
    out = x.new_empty(batch, *sides, channels)
    joined = None if skip is None else torch.empty_like(out)
    job.update(of_slices=x.new_empty(batch, slices, groups, 3, dtype=torch.float32), then_silu=then_silu, groups=groups)
    job.update(pixels=pixels, channels=channels, x_channels=x_channels, bands=bands, slice_length=slice_length)
    launch("group_moments", grid, block, out=None, joined=joined, **job)
    launch("group_normalise", grid, block, out=out, joined=None, **job)
    return [each.permute(0, 3, 1, 2) for each in (out, joined) if each is not None]


def _biased_samples(make: Sampler) -> list[tuple[Any, ...]]:
    added = make.vector(), make(make.batch, make.channels, 1, 1)
    return [(make.image(), *added, 32, make.vector(), make.vector(), 1e-5, True)]


@kernel(_biased_samples, Cuda("group_norm.cu", lambda launch, x, *others: _on_cuda(launch, x, None, *others)[0]))
def biased_group_norm(
    x: Tensor,
    bias: Tensor | None,
    shift: Tensor | None,
    groups: int,
    weight: Tensor,
    offset: Tensor,
    eps: float,
    then_silu: bool,
) -> Tensor:
    """Of `x` plus a convolution's bias, and plus a `shift` for each image and channel: the timestep's."""
    total = x if bias is None else x + bias.view(-1, 1, 1)
    normal: Tensor = wide_group_norm(total if shift is None else total + shift, groups, weight, offset, eps)
    return functional.silu(normal) if then_silu else normal


def _joined_samples(make: Sampler) -> list[tuple[Any, ...]]:
    return [(make.image(), make.image(), 32, make(2 * make.channels), make(2 * make.channels), 1e-6, False)]


@kernel(
    _joined_samples, Cuda("group_norm.cu", lambda launch, x, skip, *norm: _on_cuda(launch, x, skip, None, None, *norm))
)
def joined_group_norm(x: Tensor, skip: Tensor, *norm: object) -> tuple[Tensor, Tensor]:
    """The norm of both side by side, and those two joined."""
    joined = torch.cat([x, skip], 1)
    return biased_group_norm.reference(joined, None, None, *norm), joined
