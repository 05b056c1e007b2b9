"""Linear layers on 8-bit integers. Both factors are rounded on each call, so no copy of a weight is kept.

Before rounding, each group of a row's values is turned by a Hadamard matrix. That changes no product of two rows, but
it spreads an outlier over its group, which would otherwise leave the other values only a few levels. Some signs are
flipped first, in a pattern that also spreads a value which all of the group share.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...graph.ops import Kind
from ..cpp.launches import FP32, Cpp, CppLaunches
from ..cuda.launches import PACK, WARP, Cuda, CudaLaunches, parts_of
from ..fields import Field
from ..registry import kernel, require
from ..samples import Sampler
from .linear import linear_fields, native_linear
from .tokens import GELU, NO_ACTIVATION, SILU, TANH_GELU, Norm, Term, joined_norms, joined_terms

SMALLEST_GROUP, _LARGEST_GROUP, LARGEST_BYTE = 64, 256, 127
HOSTS_GROUPS = (1, 16, 64, 256)  # of a checkpoint in int8, whose Hadamard matrices are regular; 1 for no rotation
_THREADS, _MOST_PACKS_PER_THREAD = 256, 8  # as in `int8.cu`
WIDEST_ON_A_GPU = _THREADS * _MOST_PACKS_PER_THREAD * PACK
_FORMATS = {torch.float32: 1, torch.int32: 2, torch.float8_e4m3fn: 3, torch.float8_e5m2: 4}  # likewise
_TINY, _VALUES_AT_ONCE = 1e-30, 1 << 17


class ScaledTerm(NamedTuple):
    """A `Term` whose `x` may be a matmul's sums, and is then first scaled and given its bias."""

    x: Any
    activation: int = NO_ACTIVATION
    factor: Any = None
    addend: Any = None
    token_scales: Any = None
    output_scales: Any = None
    bias: Any = None


def group_of(width: int) -> int:
    return min(_LARGEST_GROUP, width & -width)


# On a CPU, one kernel does it all.


def _linear_in_cpp(launch: CppLaunches, x: Tensor, *others: Any) -> Tensor:
    fields, rows, depth = linear_fields(launch, x, *others), math.prod(x.shape[:-1]), x.shape[-1]
    require(group_of(depth) >= SMALLEST_GROUP)
    tokens = launch.result((rows + 5) * depth * 17 // 64)  # whole tiles, with a scale for each 16 words
    launch("int8_tokens", out=tokens, x=fields["x"], rows=rows, depth=depth, room=len(tokens))
    launch("int8_linear", **{**fields, "x": tokens})
    out: Tensor = fields["out"]
    return out


def _width_for(make: Sampler) -> Sampler:
    return make._replace(channels=parts_of(make.channels, SMALLEST_GROUP) * SMALLEST_GROUP)


@kernel(
    lambda make: native_linear.samples(_width_for(make)),
    Cpp("int8.h", _linear_in_cpp, FP32),
    kind=Kind.PRODUCT,
    tolerance=0.04,
)
def native_int8_linear(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool, addend: Tensor | None) -> Any:
    """As `native_linear`, which answers where the kernel cannot."""
    return native_linear(x, weight, bias, gated, addend)


# On a GPU, two kernels stand around NVIDIA's matmul. Each takes the model's dtype, which its tensors may not show.


def _matrix(launch: CudaLaunches, x: Tensor | None, shape: Sequence[int], formats: Any = FP32) -> list[Field]:
    if x is None:
        return [None, 0, 0, 0]
    require(x.device == launch.device and (x.dtype == launch.dtype or x.dtype in formats) and len(shape) <= 3)
    x = x.expand(*[1] * (3 - len(shape)), *shape)
    steps = (stride for side, stride in zip(x.shape[:2], x.stride(), strict=False) if side > 1)
    if x.stride(2) != 1 or any(each % PACK for each in steps) or x.data_ptr() % 16:
        x = x.clone(memory_format=torch.contiguous_format)
    return [x, *x.stride()[:2], 0 if x.dtype == launch.dtype else _FORMATS[x.dtype]]


def _term_fields(launch: CudaLaunches, term: ScaledTerm) -> list[Field]:
    shape, scales = term.x.shape, term.token_scales
    require(len(shape) >= 2 and shape[-1] % PACK == 0 and 0 < term.x.numel() < 2**31 * PACK)
    require(scales is None or (scales.shape, scales.dtype, scales.device) == (shape[:-1], torch.float32, launch.device))
    others = (_matrix(launch, each, shape) for each in (term.factor, term.addend, term.output_scales, term.bias))
    matrices = [field for each in (_matrix(launch, term.x, shape, _FORMATS), *others) for field in each]
    return [*matrices, None if scales is None else scales.contiguous(), term.activation]


def _rows_in_cuda(
    launch: CudaLaunches, _dtype: torch.dtype, parts: Sequence[Any], after: Any, largest: int, hosts_group: int = 0
) -> tuple[Tensor, Tensor]:
    terms, norm = [ScaledTerm(*each) for each in parts], Norm(None, *after or ())
    first, width = terms[0].x, sum(each.x.shape[-1] for each in terms)
    require(len(terms) <= 2 and terms[-1].x.shape[:-1] == first.shape[:-1])
    require(width <= WIDEST_ON_A_GPU and group_of(width) >= max(SMALLEST_GROUP, hosts_group))
    require(norm.matrices is None and (after is None or norm.eps is not None))
    fields, shape = [_term_fields(launch, each) for each in terms], (*first.shape[:-1], width)
    out, scales = first.new_empty(shape, dtype=torch.int8), first.new_empty(shape[:-1], dtype=torch.float32)
    threads = min(_THREADS, max(WARP, 1 << (parts_of(width, 4 * PACK) - 1).bit_length()))
    launch(
        "int8_rows",
        (scales.numel(), 1),
        (threads, 1),
        out=out,
        scales=scales,
        terms=[*fields[0], *(fields[1] if fields[1:] else map(_blank, fields[0]))],
        **{name: _matrix(launch, getattr(norm, name), shape) for name in ("weight", "bias", "scale", "shift")},
        **dict(tokens=shape[-2], width=width, first_width=first.shape[-1], largest=largest),
        **dict(group=hosts_group or group_of(width), is_regular=hosts_group > 1),
        **dict(
            has_norm=norm.eps is not None, is_centred=norm.is_centred, eps=float(norm.eps or 0), one=float(norm.one)
        ),
    )
    return out, scales


def _blank(field: Field) -> Field:
    return None if isinstance(field, Tensor) else field


def _finish_in_cuda(launch: CudaLaunches, dtype: torch.dtype, part: Sequence[Any]) -> Tensor:
    term = ScaledTerm(*part)
    fields, out = _term_fields(launch, term), term.x.new_empty(term.x.shape, dtype=dtype)
    sides = dict(rows=math.prod(out.shape[:-1]), tokens=out.shape[-2], width=out.shape[-1])
    launch("int8_finish", (parts_of(out.numel(), PACK * _THREADS), 1), (_THREADS, 1), out=out, term=fields, **sides)
    return out  # type: ignore[no-any-return]


def _sums(make: Sampler, activation: int, factor: Tensor | None = None, addend: Tensor | None = None) -> list[Any]:
    sums, token_scales = (make.tokens().float() * 1e5).int(), make(*make.tokens().shape[:2]).float().abs() * 1e-3
    return list(ScaledTerm(sums, activation, factor, addend, token_scales, make.vector().float() / 100, make.vector()))


def _row_samples(make: Sampler) -> list[tuple[Any, ...]]:
    make = _width_for(make)
    scale, shift = make(make.batch, 1, 2 * make.channels).chunk(2, -1)
    modulated = Norm(None, 1e-6, True, make.vector(), make.vector(), scale.float(), 1.0, shift)
    timed, make = [[make.tokens()]], make._replace(height=1)
    weights = (make(3, make.channels).to(each) for each in (make.dtype, torch.float8_e4m3fn, torch.float8_e5m2))
    given: list[tuple[Any, Any]] = [
        (timed, list(modulated[1:])),
        ([[make.tokens()], _sums(make, TANH_GELU)], None),
        ([list(Term(make.tokens(), GELU, make.tokens()))], [1e-6]),
        *(([[each]], None) for each in weights),
    ]
    as_a_host_does = [(make.dtype, *given[1], LARGEST_BYTE, group) for group in (1, SMALLEST_GROUP)]
    return [*((make.dtype, *each, LARGEST_BYTE) for each in given), *as_a_host_does]


def _finish_samples(make: Sampler) -> list[tuple[Any, ...]]:
    gated = _sums(make, NO_ACTIVATION, make(make.batch, 1, make.channels), make.tokens())
    return [(make.dtype, gated), (make.dtype, _sums(make, SILU))]


@kernel(_row_samples, Cuda("int8.cu", _rows_in_cuda), tolerance=2e-3)  # a tie may round either way
def int8_rows(
    _dtype: torch.dtype, parts: Sequence[Any], after: Sequence[Any] | None, largest: int, hosts_group: int = 0
) -> tuple[Tensor, Tensor]:
    """The terms side by side, as bytes up to `largest`, and each row's scale. A NaN or an infinity survives in that.

    `after` is a `Norm` without its `x`, which goes between the terms and the rounding. With `hosts_group`, the
    rows are turned as the weights of a checkpoint in int8 were.
    """
    if after is None and len(parts) == 1 and len(parts[0]) == 1:
        x = parts[0][0]
    else:
        x = torch.cat([_value_of(ScaledTerm(*each)) for each in parts], -1)
        x = x if after is None else joined_norms.reference([(x, *after)], -1)
    rows, width = x.flatten(0, -2), x.shape[-1]
    out, scales = rows.new_empty(rows.shape, dtype=torch.int8), rows.new_empty(len(rows), 1, dtype=torch.float32)
    length = parts_of(_VALUES_AT_ONCE, width) if x.is_cpu else len(rows)  # so that they stay in the processor's cache
    for block, values, scale in zip(rows.split(length), out.split(length), scales.split(length), strict=True):
        turned = _rotated_as_a_host_does(block.float(), hosts_group) if hosts_group else _rotated(block.float())
        torch.maximum(turned.amax(-1, keepdim=True), -turned.amin(-1, keepdim=True), out=scale)
        values.copy_(turned.div_(scale.clamp_min_(_TINY).div_(largest)).round_())
    return out.view(x.shape), scales.view(x.shape[:-1]).mul_((hosts_group or group_of(width)) ** -0.5)


@kernel(_finish_samples, Cuda("int8.cu", _finish_in_cuda))
def int8_finish(dtype: torch.dtype, part: Sequence[Any]) -> Tensor:
    result: Tensor = _value_of(ScaledTerm(*part))
    return result.to(dtype)


def _value_of(term: ScaledTerm) -> Any:
    x = term.x.float()
    if term.token_scales is not None:
        x = (x * term.token_scales.unsqueeze(-1)).mul_(term.output_scales)
        x = x if term.bias is None else x.add_(term.bias)
    return joined_terms.reference([(x, term.activation, term.factor, term.addend)], -1)


def _rotated(rows: Tensor) -> Tensor:
    """Both the matrix and its signs are a product of two small ones, which take an eighth of the arithmetic."""
    outer, inner = _hadamard(group_of(rows.shape[-1]) // 16, rows.device), _hadamard(16, rows.device)
    turned = (rows.reshape(-1, 16) @ inner).view(-1, len(outer), 16)
    return torch.bmm(outer.T.expand(len(turned), -1, -1), turned).view(rows.shape)


def _rotated_as_a_host_does(rows: Tensor, group: int) -> Tensor:
    return (rows.reshape(-1, group) @ _regular_hadamard(group, rows.device)).view(rows.shape)


@functools.cache
def _regular_hadamard(size: int, device: torch.device) -> Tensor:
    smallest = 1 - 2 * torch.eye(4, dtype=torch.float32, device=device).flip(0)
    return functools.reduce(torch.kron, [smallest] * (size.bit_length() // 2), smallest.new_ones(1, 1))


@functools.cache
def _hadamard(size: int, device: torch.device) -> Tensor:
    flips = [[(i & j).bit_count() + (i & i >> 1 & 0x55).bit_count() for j in range(size)] for i in range(size)]
    return (1 - torch.tensor(flips, device=device) % 2 * 2).float()
