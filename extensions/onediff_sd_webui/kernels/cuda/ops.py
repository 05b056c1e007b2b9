"""The CUDA kernels as ops. Images keep their NCHW shape, and lie in memory with the channels last."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..fields import Field
from . import on_torch
from .driver import Sides
from .launches import Launches, cuda_op, require

# As in the kernels' source.
_PACK, _WARP, _NORM_THREADS, _ROW_THREADS = 8, 32, 512, 128
_MOST_GROUPS, _MOST_PACKS_PER_LANE, _MOST_WEIGHTS = 256, 8, 64
_WARPS = (_WARP, _ROW_THREADS // _WARP)
_NORM_BLOCKS = 256  # enough to fill a large card
_MOMENTS_BYTES = 12  # of one group in one slice
_MOMENTS_SHARE = 1 / 4  # of the bytes of a block's values
_SECTOR_BYTES, _LINE_BYTES = 32, 128  # as a card's caches fetch memory
_LONGEST_SLICE = 1 << 30


def _parts(whole: int, part: int) -> int:
    return -(-whole // part)


def _pixels(launch: Launches, x: Tensor | None, batch: int, channels: int, *sides: int) -> Tensor | None:
    require(len(sides) == 2 and channels % _PACK == 0 and (x is None or x.dim() == 4))
    return None if x is None else launch.operand(x.permute(0, 2, 3, 1), batch, *sides, channels)


def _norm_shape(batch: int, pixels: int, channels: int, groups: int, element_size: int) -> tuple[Sides, int, int]:
    """The block, the number of bands, and the length of a slice.

    Each block reads its groups' moments from every slice. Bands of groups leave it fewer groups and fewer slices.
    """
    for bands in (1, 2, 4, 8):
        width = channels // bands
        band_bytes = width * element_size
        if bands > 1 and (groups % bands or band_bytes % _SECTOR_BYTES or band_bytes < _LINE_BYTES):
            break
        block = width // _PACK, _NORM_THREADS // (width // _PACK)
        slice_length = max(2 * block[1], _parts(pixels, _parts(_NORM_BLOCKS, batch * bands)))
        shape = block, bands, slice_length
        moments_bytes = _parts(pixels, slice_length) * groups // bands * _MOMENTS_BYTES
        if moments_bytes <= _MOMENTS_SHARE * slice_length * band_bytes:
            break
    return shape


def _group_norm(
    launch: Launches,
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
    require(channels <= _NORM_THREADS * _PACK and 0 < groups <= _MOST_GROUPS and channels % groups == 0)
    require((skip is None) == (channels == x_channels))
    sources = _pixels(launch, x, *x.shape), _pixels(launch, skip, batch, channels - x_channels, *sides)
    if shift is not None:  # a slice of the one matmul for all ResBlocks
        shift = launch.strided_operand(shift, batch, channels, 1, 1)
        if shift.stride()[1] != 1 or shift.stride()[0] % _PACK:
            shift = shift.clone(memory_format=torch.contiguous_format)
    vectors = launch.operand(bias, channels), shift, launch.operand(weight, channels), launch.operand(offset, channels)

    pixels = math.prod(sides)
    block, bands, slice_length = _norm_shape(batch, pixels, channels, groups, x.element_size())
    require(slice_length <= _LONGEST_SLICE)
    slices = _parts(pixels, slice_length)
    grid = slices * bands, batch
    out = x.new_empty(batch, *sides, channels)
    joined = None if skip is None else torch.empty_like(out)
    moments = x.new_empty(batch, slices, groups, 3, dtype=torch.float32)
    sizes = pixels, channels, x_channels, 0 if shift is None else shift.stride()[0], groups, bands, slice_length
    for kernel in ("group_moments", "group_normalise"):
        launch(kernel, grid, block, out, joined, moments, *sources, *vectors, *sizes, then_silu, float(eps))
    return [each.permute(0, 3, 1, 2) for each in (out, joined) if each is not None]


@cuda_op(on_torch.group_norm)
def cuda_group_norm(launch: Launches, x: Tensor, *others: object) -> Tensor:
    return _group_norm(launch, x, None, *others)[0]  # type: ignore[arg-type]


@cuda_op(on_torch.joined_group_norm)
def cuda_joined_group_norm(launch: Launches, x: Tensor, skip: Tensor, *norm: object) -> list[Tensor]:
    return _group_norm(launch, x, skip, None, None, *norm)  # type: ignore[arg-type]


@cuda_op(on_torch.layer_norm)
def cuda_layer_norm(
    launch: Launches, x: Tensor, addend: Tensor | None, weight: Tensor, offset: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    rows, width = math.prod(x.shape[:-1]), x.shape[-1]
    require(width % _PACK == 0 and width <= _WARP * _PACK * _MOST_PACKS_PER_LANE)
    terms = [launch.operand(each, *x.shape) for each in (x, addend)]
    vectors = [launch.operand(each, width) for each in (weight, offset)]
    out, total = x.new_empty(x.shape), None if addend is None else x.new_empty(x.shape)
    launch("layer_norm", (_parts(rows, _WARPS[1]), 1), _WARPS, out, total, *terms, *vectors, rows, width, float(eps))
    return out, x if total is None else total


def _for_each_pack(launch: Launches, kernel: str, out: Tensor, *operands: Tensor | None) -> Tensor:
    grid = _parts(out.numel(), _ROW_THREADS * _PACK), 1
    launch(kernel, grid, (_ROW_THREADS, 1), out, *operands, out.numel(), out.shape[-1])
    return out


@cuda_op(on_torch.geglu)
def cuda_geglu(launch: Launches, x: Tensor) -> Tensor:
    require(x.shape[-1] % (2 * _PACK) == 0)
    return _for_each_pack(launch, "geglu", x.new_empty(*x.shape[:-1], x.shape[-1] // 2), launch.operand(x, *x.shape))


@cuda_op(on_torch.add_biased)
def cuda_add_biased(launch: Launches, x: Tensor, bias: Tensor, addend: Tensor | None) -> Tensor:
    pixels, added = (_pixels(launch, each, *x.shape) for each in (x, addend))
    assert pixels is not None
    out = _for_each_pack(
        launch, "add_biased", x.new_empty(pixels.shape), pixels, launch.operand(bias, x.shape[1]), added
    )
    return out.permute(0, 3, 1, 2)


def digest(weights: Sequence[Tensor], factors: Tensor) -> Tensor:
    """The sums that `weights/digests.py` defines. Raises Unsuited."""
    launch, device = Launches("digest", weights[0]), weights[0].device
    for weight in weights:
        is_dense = weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last)
        require(is_dense and weight.device == device and weight.numel() and weight.nbytes % 16 == 0)
    rows = [_parts(weight.nbytes, factors.nbytes) for weight in weights]
    sums, done = torch.empty(sum(rows), dtype=torch.int64, device=device), 0
    for start in range(0, len(weights), _MOST_WEIGHTS):
        these, fields = slice(start, start + _MOST_WEIGHTS), list[Field]()
        for weight, count in zip(weights[these], rows[these], strict=True):
            fields += [done, weight, weight.nbytes // factors.element_size()]
            done += count
        grid = _parts(max(rows[these]), _WARPS[1]), len(rows[these])
        launch("digest", grid, _WARPS, sums, factors, *fields, *[None] * (3 * _MOST_WEIGHTS - len(fields)))
    return sums
