"""3x3 convolutions by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016): 36 multiplications a tile instead of 144."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor
from torch.nn import functional

from ...graph.ops import Kind, define

# For the interpolation points 0, 1, -1, 2, -2 and infinity.
_INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_FILTER = [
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
FILTER_BLOCK = 1 << 16  # pairs of channels transformed at once


@functools.cache
def _transforms() -> list[Tensor]:
    """Each matrix applied along both axes of a tile at once: input, filter, output."""
    matrices = [torch.tensor(rows, dtype=torch.float64, device="cpu") for rows in (_INPUT, _FILTER, _OUTPUT)]
    return [torch.kron(matrix, matrix).float() for matrix in matrices]


def tile_count(batch: int, height: int, width: int) -> int:
    return batch * math.ceil(height / 4) * math.ceil(width / 4)


def _transform_filters(weight: Tensor) -> Tensor:
    return (_transforms()[1] @ weight.reshape(-1, 9).T).view(36, *weight.shape[:2])


@define(Kind.DERIVED)
def winograd_filters(weight: Tensor) -> Tensor:
    return _transform_filters(weight)


@define(Kind.PRODUCT)
def winograd_conv(x: Tensor, weight: Tensor, filters: Tensor | None, bias: Tensor | None, padding: int) -> Tensor:
    batch, channels, height, width = x.shape
    height, width = height + 2 * padding - 2, width + 2 * padding - 2
    down, across = math.ceil(height / 4), math.ceil(width / 4)
    margins = (0, 0, padding, padding + 4 * across - width, padding, padding + 4 * down - height)
    tiles = functional.pad(x.permute(0, 2, 3, 1), margins).unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3)
    result = x.new_empty(batch, down, 4, across, 4, len(weight))
    result_tiles = result.permute(2, 4, 0, 1, 3, 5)
    to_tile_space, _, from_tile_space = _transforms()
    rows = max(1, TILES_PER_BLOCK // across)
    images = max(1, rows // down)
    for image in range(0, batch, images):
        for row in range(0, down, rows):
            block = (slice(None), slice(None), slice(image, image + images), slice(row, row + rows))
            transformed = (to_tile_space @ tiles[block].reshape(36, -1)).view(36, -1, channels)
            if filters is None:
                parts = weight.split(max(16, FILTER_BLOCK // channels // 16 * 16))
                mixed = torch.cat([torch.bmm(transformed, _transform_filters(part).mT) for part in parts], 2)
            else:
                mixed = torch.bmm(transformed, filters.mT)
            out = result_tiles[block]
            pixels = (from_tile_space @ mixed.view(36, -1)).view(out.shape)
            if bias is None:
                out.copy_(pixels)
            else:
                torch.add(pixels, bias, out=out)
    return result.view(batch, 4 * down, 4 * across, -1)[:, :height, :width].contiguous().permute(0, 3, 1, 2)
