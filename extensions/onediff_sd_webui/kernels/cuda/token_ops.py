"""The CUDA kernels for the work between a transformer's matmuls, as ops."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..fields import Field
from ..tokens import Norm, Term, as_rows, joined_norms, joined_terms, shape_of_join, slices_of
from .launches import Launches, cuda_op, require

_PACK, _THREADS, _MOST_PACKS_PER_THREAD = 8, 256, 4  # as in the kernels' source


def _rows(like: Tensor, shape: Sequence[int], *operands: Tensor | None, axes: Sequence[int] = (0, 1, 2)) -> list[Field]:
    """`axes` is the order in which the kernel walks the rows, the fastest last."""
    require(shape[3] % _PACK == 0 and 0 < math.prod(shape) < 2**31 * _PACK)
    fields: list[Field] = []
    for x in operands:
        if x is not None:
            require(x.device == like.device and x.dtype in (like.dtype, torch.float32))
            x = as_rows(x, shape)
            x = x if _is_aligned(x) else x.clone(memory_format=torch.contiguous_format)
        fields += (
            [None, 0, 0, 0, 0] if x is None else [x, *(x.stride()[axis] for axis in axes), x.dtype == torch.float32]
        )
    return fields


def _is_aligned(x: Tensor) -> bool:
    steps = (stride for side, stride in zip(x.shape[:3], x.stride(), strict=False) if side > 1)
    return x.stride(3) == 1 and not any(each % _PACK for each in (*steps, x.storage_offset()))


def _result(parts: Sequence[Any], axis: int) -> Tensor:
    """All its slices are aligned."""
    require(all(part[0].dim() <= 4 and part[0].shape[-1] % _PACK == 0 for part in parts))
    out: Tensor = parts[0][0].new_empty(shape_of_join(parts, axis))
    return out


def _heads_last(table: Tensor | None, shape: Sequence[int]) -> list[int]:
    """A row of RoPE's table is four times the size of a row of values, so a block should take rows that share one."""
    is_shared = table is not None and as_rows(table, shape).stride()[1] == 0 and shape[1] > 1
    return [0, 2, 1] if is_shared else [0, 1, 2]


@cuda_op(joined_norms)
def cuda_joined_norms(launch: Launches, parts: Sequence[Any], axis: int) -> Tensor:
    out = _result(parts, axis)
    for target, fields in slices_of(out, parts, axis):
        part, shape = Norm(*fields), as_rows(target, target.shape).shape
        packs = shape[3] // _PACK
        require(0 < packs <= _THREADS * _MOST_PACKS_PER_THREAD)
        table_shape = *shape[:3], 2 * shape[3]
        axes = _heads_last(part.matrices, table_shape)
        rows = _rows(out, shape, target, part.x, part.weight, part.bias, part.scale, part.shift, axes=axes)
        rows += _rows(out, table_shape, part.matrices, axes=axes)
        per_row = min(1 << (packs - 1).bit_length(), _THREADS // 2 if packs <= 2 * _THREADS else _THREADS)
        block, numbers = (per_row, _THREADS // per_row), map(float, (part.eps or 0, part.one, part.sign))
        grid = -(-math.prod(shape[:3]) // block[1]), 1
        extent = *(shape[axis] for axis in axes), shape[3]
        launch("norm_rows", grid, block, *extent, *rows, part.eps is not None, part.is_centred, *numbers)
    return out


@cuda_op(joined_terms)
def cuda_joined_terms(launch: Launches, parts: Sequence[Any], axis: int) -> Tensor:
    out = _result(parts, axis)
    for target, fields in slices_of(out, parts, axis):
        part, shape = Term(*fields), as_rows(target, target.shape).shape
        rows = _rows(out, shape, target, part.x, part.factor, part.addend)
        launch(
            "term_rows", (-(-target.numel() // (_PACK * _THREADS)), 1), (_THREADS, 1), *shape, *rows, part.activation
        )
    return out
