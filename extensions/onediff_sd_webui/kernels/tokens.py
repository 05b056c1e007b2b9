"""The work between a transformer's matmuls, as two ops. Each joins its parts, so that no `cat` copies them again.

These are the references on torch. An engine puts its own kernels in their place.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..graph.ops import Kind, define

NO_ACTIVATION, SILU, TANH_GELU = range(3)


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
    """`activation(x) * factor + addend`: a GELU, a SwiGLU, or a gate with its residual."""

    x: Any
    activation: int = NO_ACTIVATION
    factor: Any = None
    addend: Any = None


@define(Kind.COMPUTE, allocates=True)
def joined_norms(parts: Sequence[Any], axis: int) -> Tensor:
    return _joined([_norm(Norm(*part)) for part in parts], axis)


@define(Kind.COMPUTE, allocates=True)
def joined_terms(parts: Sequence[Any], axis: int) -> Tensor:
    return _joined([_term(Term(*part)) for part in parts], axis)


def shape_of_join(parts: Sequence[Any], axis: int) -> list[int]:
    shape = list(parts[0][0].shape)
    shape[axis] = sum(part[0].shape[axis] for part in parts)
    return shape


def slices_of(out: Tensor, parts: Sequence[Any], axis: int) -> Iterator[tuple[Tensor, Any]]:
    """Each part with its slice of the result."""
    return zip(out.split([part[0].shape[axis] for part in parts], axis), parts, strict=True)


def as_rows(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Broadcast to a shape of at most four axes, and then given four."""
    return x.expand(*[1] * (4 - len(shape)), *shape)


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
    if part.activation != NO_ACTIVATION:
        x = functional.silu(x) if part.activation == SILU else functional.gelu(x, approximate="tanh")
    return _affine(x, part.factor, part.addend).to(part.x.dtype)


def _affine(x: Tensor, factor: Tensor | None, addend: Tensor | None) -> Tensor:
    if factor is None:
        return x if addend is None else x + addend
    return x * factor if addend is None else torch.addcmul(addend, x, factor)
