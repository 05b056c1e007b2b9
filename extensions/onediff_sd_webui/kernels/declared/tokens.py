"""The work between a transformer's matmuls, as two ops. Each joins its parts, so that no `cat` copies them again."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..cpp.launches import FP32, Cpp, CppLaunches
from ..cuda.launches import PACK, Cuda, CudaLaunches, parts_of
from ..fields import Field
from ..registry import kernel, require
from ..samples import Sampler

NO_ACTIVATION, SILU, TANH_GELU, GELU = range(4)
_THREADS, _MOST_PACKS_PER_THREAD = 256, 4  # as in `tokens.cu`
_NORM_OPERANDS, _TERM_OPERANDS = ("x", "weight", "bias", "scale", "shift"), ("x", "factor", "addend")


class Norm(NamedTuple):
    """`(norm(x) * weight + bias) * (one + scale) + shift`, and then each pair of neighbours times a 2x2 matrix.

    All but `x` may be None, and are broadcast.
    """

    x: Any
    eps: float | None = None  # None: there is no norm
    is_centred: bool = False  # a LayerNorm, and not an RMSNorm
    weight: Any = None
    bias: Any = None
    scale: Any = None
    one: float = 0.0
    shift: Any = None
    matrices: Any = None  # fp32, with each one's four entries along the last axis, row by row
    sign: float = 1.0  # of each matrix's second entry


class Term(NamedTuple):
    """`activation(x) * factor + addend`: a GELU, a GEGLU, a SwiGLU, or a gate with its residual."""

    x: Any
    activation: int = NO_ACTIVATION
    factor: Any = None
    addend: Any = None


def _shape_of_join(parts: Sequence[Any], axis: int) -> list[int]:
    require(all(part[0].dim() <= 4 for part in parts))
    shape = list(parts[0][0].shape)
    shape[axis] = sum(part[0].shape[axis] for part in parts)
    return shape


def _slices_of(out: Tensor, parts: Sequence[Any], axis: int) -> Iterator[tuple[Tensor, torch.Size, Any]]:
    """Each part's slice of the result, the four sides of that, and the part."""
    for target, part in zip(out.split([part[0].shape[axis] for part in parts], axis), parts, strict=True):
        yield target, _as_rows(target, target.shape).shape, part


def _as_rows(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Broadcast to a shape of at most four axes, and then given four."""
    return x.expand(*[1] * (4 - len(shape)), *shape)


def _numbers_of(part: Norm) -> dict[str, Field]:
    flags = dict(has_norm=part.eps is not None, is_centred=part.is_centred)
    return dict(flags, eps=float(part.eps or 0), one=float(part.one), sign=float(part.sign))


def _cpp_rows(launch: CppLaunches, shape: Sequence[int], x: Tensor | None) -> list[Field]:
    if x is None:
        return [None, 0, 0, 0]
    x = launch.strided(x, *shape)
    x = x if x.stride(3) == 1 else x.contiguous()
    return [x, *x.stride()[:3]]


def _norms_in_cpp(launch: CppLaunches, parts: Sequence[Any], axis: int) -> Tensor:
    out = launch.result(*_shape_of_join(parts, axis))
    for target, shape, fields in _slices_of(out, parts, axis):
        part = Norm(*fields)
        require(part.matrices is None or shape[3] % 2 == 0)
        rows = {name: _cpp_rows(launch, shape, getattr(part, name)) for name in _NORM_OPERANDS}
        rows["matrices"] = _cpp_rows(launch, (*shape[:3], 2 * shape[3]), part.matrices)
        launch("norm_rows", extent=shape, out=_cpp_rows(launch, shape, target), **rows, **_numbers_of(part))
    return out


def _terms_in_cpp(launch: CppLaunches, parts: Sequence[Any], axis: int) -> Tensor:
    out = launch.result(*_shape_of_join(parts, axis))
    for target, shape, fields in _slices_of(out, parts, axis):
        part = Term(*fields)
        rows = {name: _cpp_rows(launch, shape, getattr(part, name)) for name in _TERM_OPERANDS}
        launch("term_rows", extent=shape, out=_cpp_rows(launch, shape, target), **rows, activation=part.activation)
    return out


def _cuda_rows(like: Tensor, shape: Sequence[int], x: Tensor | None, axes: Sequence[int] = (0, 1, 2)) -> list[Field]:
    """`axes` is the order in which the kernel walks the rows, the fastest last."""
    require(shape[3] % PACK == 0 and 0 < math.prod(shape) < 2**31 * PACK)
    if x is None:
        return [None, 0, 0, 0, 0]
    require(x.device == like.device and x.dtype in (like.dtype, torch.float32))
    x = _as_rows(x, shape)
    x = x if _is_aligned(x) else x.clone(memory_format=torch.contiguous_format)
    return [x, *(x.stride()[axis] for axis in axes), x.dtype == torch.float32]


def _is_aligned(x: Tensor) -> bool:
    steps = (stride for side, stride in zip(x.shape[:3], x.stride(), strict=False) if side > 1)
    return x.stride(3) == 1 and not any(each % PACK for each in (*steps, x.storage_offset()))


def _cuda_result(parts: Sequence[Any], axis: int) -> Tensor:
    """All its slices are aligned."""
    require(all(part[0].shape[-1] % PACK == 0 for part in parts))
    out: Tensor = parts[0][0].new_empty(_shape_of_join(parts, axis))
    return out


def _heads_last(table: Tensor | None, shape: Sequence[int]) -> list[int]:
    """A row of RoPE's table is four times the size of a row of values, so a block should take rows that share one."""
    is_shared = table is not None and _as_rows(table, shape).stride()[1] == 0 and shape[1] > 1
    return [0, 2, 1] if is_shared else [0, 1, 2]


def _norms_in_cuda(launch: CudaLaunches, parts: Sequence[Any], axis: int) -> Tensor:
    out = _cuda_result(parts, axis)
    for target, shape, fields in _slices_of(out, parts, axis):
        part, packs, table_shape = Norm(*fields), shape[3] // PACK, (*shape[:3], 2 * shape[3])
        require(0 < packs <= _THREADS * _MOST_PACKS_PER_THREAD)
        axes = _heads_last(part.matrices, table_shape)
        rows = {name: _cuda_rows(out, shape, getattr(part, name), axes) for name in _NORM_OPERANDS}
        rows.update(
            out=_cuda_rows(out, shape, target, axes), matrices=_cuda_rows(out, table_shape, part.matrices, axes)
        )
        per_row = min(1 << (packs - 1).bit_length(), _THREADS // 2 if packs <= 2 * _THREADS else _THREADS)
        block = per_row, _THREADS // per_row
        grid, extent = (parts_of(math.prod(shape[:3]), block[1]), 1), [*(shape[axis] for axis in axes), shape[3]]
        launch("norm_rows", grid, block, extent=extent, **rows, **_numbers_of(part))
    return out


def _terms_in_cuda(launch: CudaLaunches, parts: Sequence[Any], axis: int) -> Tensor:
    out = _cuda_result(parts, axis)
    for target, shape, fields in _slices_of(out, parts, axis):
        part, grid = Term(*fields), (parts_of(target.numel(), PACK * _THREADS), 1)
        rows = {name: _cuda_rows(out, shape, getattr(part, name)) for name in _TERM_OPERANDS}
        rows["out"] = _cuda_rows(out, shape, target)
        launch("term_rows", grid, (_THREADS, 1), extent=shape, **rows, activation=part.activation)
    return out


def _norm_samples(make: Sampler) -> list[tuple[Any, ...]]:
    scale, shift = make(make.batch, 1, 2 * make.channels).chunk(2, -1)
    modulated = Norm(make.tokens(), 1e-6, True, scale=scale.float(), one=1.0, shift=shift)
    matrices = make(make.height * make.width, 2 * make.channels).float()
    rotated = Norm(make.tokens(), 1e-6, weight=make.vector(), matrices=matrices, sign=-1.0)
    plain = Norm(make.tokens(), 1e-5, True, make.vector(), make.vector())
    return [([list(modulated), list(rotated)], 1), ([list(plain)], -1)]


def _term_samples(make: Sampler) -> list[tuple[Any, ...]]:
    gated = Term(make.tokens(), factor=make(make.batch, 1, make.channels), addend=make.tokens())
    activated = Term(make.tokens(), TANH_GELU), Term(make.tokens(), SILU, make.tokens())
    value, gate = make(make.batch, make.height * make.width, 2 * make.channels).chunk(2, -1)
    return [([list(each) for each in (gated, *activated)], -1), ([list(Term(gate, GELU, value))], -1)]


@kernel(_norm_samples, Cpp("tokens.h", _norms_in_cpp, FP32), Cuda("tokens.cu", _norms_in_cuda))
def joined_norms(parts: Sequence[Any], axis: int) -> Tensor:
    return _joined([_norm(Norm(*part)) for part in parts], axis)


@kernel(_term_samples, Cpp("tokens.h", _terms_in_cpp, FP32), Cuda("tokens.cu", _terms_in_cuda))
def joined_terms(parts: Sequence[Any], axis: int) -> Tensor:
    return _joined([_term(Term(*part)) for part in parts], axis)


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return torch.cat(parts, axis) if len(parts) > 1 else parts[0]


def _norm(part: Norm) -> Tensor:
    x = part.x
    if part.eps is not None and part.is_centred:
        x = functional.layer_norm(x, x.shape[-1:], eps=part.eps)
    elif part.eps is not None:
        wide = torch.promote_types(x.dtype, torch.float32)
        squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=wide).square()
        x = x * torch.rsqrt(squares / x.shape[-1] + part.eps)
    x = _affine(_affine(x, part.weight, part.bias), None if part.scale is None else part.scale + part.one, part.shift)
    if part.matrices is not None:
        entries, even, odd = part.matrices.unflatten(-1, (-1, 4)).unbind(-1), x[..., 0::2], x[..., 1::2]
        rows = torch.addcmul(even * entries[0], odd, entries[1], value=part.sign), even * entries[2] + odd * entries[3]
        x = torch.stack(rows, -1).flatten(-2)
    return x.to(part.x.dtype)


def _term(part: Term) -> Tensor:
    x = part.x
    if part.activation == SILU:
        x = functional.silu(x)
    elif part.activation != NO_ACTIVATION:
        x = functional.gelu(x, approximate="tanh" if part.activation == TANH_GELU else "none")
    return _affine(x, part.factor, part.addend).to(part.x.dtype)


def _affine(x: Tensor, factor: Tensor | None, addend: Tensor | None) -> Tensor:
    if factor is None:
        return x if addend is None else x + addend
    return x * factor if addend is None else torch.addcmul(addend, x, factor)
