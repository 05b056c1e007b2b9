"""3x3 convolutions by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016): 36 multiplications a tile instead of 144."""

import functools
import itertools
import math

import torch
from torch import Tensor
from torch.nn import functional

from ..graph.ops import Kind, define
from .scratch import Scratch, borrow_scratch

# For the interpolation points 0, 1, -1, 2, -2 and infinity.
_INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_WEIGHT = [
    [1 / 4, 0, 0],
    [-1 / 6, -1 / 6, -1 / 6],
    [-1 / 6, 1 / 6, -1 / 6],
    [1 / 24, 1 / 12, 1 / 6],
    [1 / 24, -1 / 12, 1 / 6],
    [0, 0, 1],
]
_OUTPUT = [
    [1, 1, 1, 1, 1, 0],
    [0, 1, -1, 2, -2, 0],
    [0, 1, 1, 4, 4, 0],
    [0, 1, -1, 8, -8, 1],
]
TILES_PER_BLOCK = 256
WEIGHT_BLOCK = 1280 * 1280  # pairs of channels transformed at once; 225 MiB of scratch


@functools.cache
def _transforms() -> list[Tensor]:
    """Each matrix applied along both axes of a tile at once: input, weight, output."""
    matrices = [torch.tensor(rows, dtype=torch.float64, device="cpu") for rows in (_INPUT, _WEIGHT, _OUTPUT)]
    return [torch.kron(matrix, matrix).float() for matrix in matrices]


def tile_count(batch: int, height: int, width: int) -> int:
    return batch * math.ceil(height / 4) * math.ceil(width / 4)


def _transform_weight(weight: Tensor, out: Tensor) -> Tensor:
    torch.mm(_transforms()[1], weight.reshape(-1, 9).T, out=out.view(36, -1))
    return out


@define(Kind.DERIVED)
def winograd_filters(weight: Tensor) -> Tensor:
    return _transform_weight(weight, weight.new_empty(36, *weight.shape[:2]))


def _for_each_tile(transform: Tensor, tiles: Tensor, out: Tensor) -> Tensor:
    """Many small matmuls, each inside the processor's cache, are quicker than one long thin one."""
    return torch.bmm(transform.expand(len(tiles), -1, -1), tiles, out=out)


def _convolve_tiles(tiles: Tensor, weight: Tensor, kept: Tensor | None, scratch: Scratch) -> Tensor:
    """6x6 tiles of the input become 4x4 tiles of the output."""
    to_points, _, from_points = _transforms()
    count, (outputs, inputs) = math.prod(tiles.shape[:3]), weight.shape[:2]
    gathered = scratch("first", *tiles.shape).copy_(tiles).view(count, 36, inputs)
    points = _for_each_tile(to_points, gathered, scratch("second", count, 36, inputs)).transpose(0, 1)
    mixed = scratch("first", 36, count, outputs)
    step = max(1, WEIGHT_BLOCK // inputs)
    for start in range(0, outputs, step):
        part = slice(start, start + step)
        if kept is None:
            transformed = _transform_weight(weight[part], scratch("weights", 36, len(weight[part]), inputs))
        else:
            transformed = kept[:, part]
        if step >= outputs:
            torch.bmm(points, transformed.mT, out=mixed)
        else:  # torch is slow to write a batched matmul into part of a tensor
            mixed[:, :, part] = torch.bmm(points, transformed.mT)
    return _for_each_tile(from_points, mixed.transpose(0, 1), scratch("second", count, 16, outputs))


@define(Kind.PRODUCT)
def winograd_conv(x: Tensor, weight: Tensor, kept: Tensor | None, bias: Tensor | None, padding: int) -> Tensor:
    """Without `kept`, the weight is transformed on the way, a part at a time."""
    batch, _, height, width = x.shape
    height, width = height + 2 * padding - 2, width + 2 * padding - 2
    down, across = math.ceil(height / 4), math.ceil(width / 4)
    margins = (0, 0, padding, padding + 4 * across - width, padding, padding + 4 * down - height)
    tiles = functional.pad(x.permute(0, 2, 3, 1), margins).unfold(1, 6, 4).unfold(2, 6, 4).permute(0, 1, 2, 4, 5, 3)
    result = x.new_empty(batch, down, 4, across, 4, len(weight))
    rows = max(1, TILES_PER_BLOCK // across)
    images = max(1, rows // down)
    with borrow_scratch() as scratch:
        for image, row in itertools.product(range(0, batch, images), range(0, down, rows)):
            block = (slice(image, image + images), slice(row, row + rows))
            out = result[block].transpose(2, 3)
            pixels = _convolve_tiles(tiles[block], weight, kept, scratch).view(out.shape)
            if bias is None:
                out.copy_(pixels)
            else:
                torch.add(pixels, bias, out=out)
    return result.view(batch, 4 * down, 4 * across, -1)[:, :height, :width].contiguous().permute(0, 3, 1, 2)
