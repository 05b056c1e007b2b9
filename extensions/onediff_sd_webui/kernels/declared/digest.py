"""Sums each 4 kB of some weights as integers, with a factor for each position. `weights/digests.py` says why."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..cpp.launches import Cpp, CppLaunches
from ..cuda.launches import WARPS, Cuda, CudaLaunches, parts_of
from ..fields import Field
from ..registry import kernel, require
from ..samples import Sampler

ROW = 1024
_MOST_WEIGHTS = 64  # as in `digest.cu`
# A CPU's temporaries should stay in its cache, and a GPU should launch few kernels.
_ROWS_AT_ONCE_ON_A_CPU, _ROWS_AT_ONCE_ON_A_GPU = 256, 4096


def _rows_of(weight: Tensor) -> list[Tensor]:
    """The whole rows, and the rest."""
    lying = weight.detach().permute(sorted(range(weight.dim()), key=weight.stride, reverse=True)).contiguous()
    words = lying.as_strided([lying.numel()], [1]).view(torch.uint8)
    if len(words) % 4 == 0 and words.storage_offset() % 4 == 0:
        words = words.view(torch.int32)
    whole, rest = words.tensor_split([len(words) // ROW * ROW])
    return [each for each in (whole.view(-1, ROW), rest[None]) if each.numel()] or [rest[None]]


def _sums_of(rows: Tensor, factors: Tensor) -> list[Tensor]:
    parts = rows.split(_ROWS_AT_ONCE_ON_A_CPU if rows.is_cpu else _ROWS_AT_ONCE_ON_A_GPU)
    return [part.long().mul_(factors[: rows.shape[1]]).sum(1) for part in parts]


def _in_cpp(launch: CppLaunches, weights: Sequence[Tensor], factors: Tensor) -> Tensor:
    sums = []
    for rows in (rows for weight in weights for rows in _rows_of(weight)):
        if rows.is_cpu and rows.dtype == torch.int32:
            sums.append(rows.new_empty(len(rows), dtype=torch.int64))
            launch("digest", out=sums[-1], words=rows, factors=factors, rows=len(rows), width=rows.shape[1])
        else:
            sums += _sums_of(rows, factors)
    return torch.cat(sums)


def _in_cuda(launch: CudaLaunches, weights: Sequence[Tensor], factors: Tensor) -> Tensor:
    for weight in weights:
        is_dense = weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last)
        require(is_dense and weight.device == factors.device and weight.numel() and weight.nbytes % 16 == 0)
    rows = [parts_of(weight.nbytes, factors.nbytes) for weight in weights]
    sums, done = torch.empty(sum(rows), dtype=torch.int64, device=factors.device), 0
    for start in range(0, len(weights), _MOST_WEIGHTS):
        these, fields = slice(start, start + _MOST_WEIGHTS), list[Field]()
        for weight, count in zip(weights[these], rows[these], strict=True):
            fields += [done, weight, weight.nbytes // factors.element_size()]
            done += count
        grid, unused = (parts_of(max(rows[these]), WARPS[1]), len(rows[these])), _MOST_WEIGHTS - len(rows[these])
        launch("digest", grid, WARPS, sums=sums, factors=factors, weights=[*fields, *[0, None, 0] * unused])
    return sums


def _samples(make: Sampler) -> list[tuple[Any, ...]]:
    factors = torch.randint(2**31 - 1, (ROW,), dtype=torch.int32, device=make.device)
    return [([make.image(), make.tokens(), make.vector()], factors)]


@kernel(_samples, Cpp("digest.h", _in_cpp), Cuda("digest.cu", _in_cuda), is_exact=True)
def digest(weights: Sequence[Tensor], factors: Tensor) -> Tensor:
    return torch.cat([sums for weight in weights for rows in _rows_of(weight) for sums in _sums_of(rows, factors)])
