"""The C++ kernels as ops. Every size that they are told is that of the memory that they are given."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...graph.ops import Kind, define
from ..fields import Field
from ..plans import planned
from ..tokens import Norm, Term, as_rows, shape_of_join, slices_of
from .library import library, new_result

_PIXELS_PER_SLICE = 256
_MOST_SLICES = 64


def _checked(x: Tensor, *shape: int) -> Tensor:
    if x.dtype != torch.float32 or not x.is_cpu or not x.numel():
        raise TypeError(f"a native kernel takes fp32 on the CPU, not {x.numel()} of {x.dtype} on {x.device}")
    return x.expand(shape)


def _dense(x: Tensor | None, *shape: int) -> Tensor | None:
    return None if x is None else _checked(x, *shape).contiguous()


def _pixels(x: Tensor | None, *shape: int) -> Tensor | None:
    """For an image of this NCHW shape."""
    return None if x is None else _checked(x, *shape).permute(0, 2, 3, 1).contiguous()


@planned
@define(Kind.PRODUCT, allocates=True)
def native_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool, addend: Tensor | None, in_bf16: bool = False
) -> Tensor:
    """If `gated`, the first half of the result times the GELU of the second."""
    *rows, depth = x.shape
    width = len(weight) // (1 + gated)
    out = new_result(*rows, width)
    given = _dense(x, *x.shape), _dense(weight, len(weight), depth), _dense(bias, len(weight))
    library.run("linear", out, *given, _dense(addend, *out.shape), math.prod(rows), width, depth, gated, in_bf16)
    return out


def has_bf16() -> bool:
    """Whether `native_linear` was compiled with it."""
    return library.loaded is not None and bool(library.loaded.has_bf16())


@planned
@define(Kind.PRODUCT, allocates=True)
def native_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: int,
    table: Tensor | None,
    then_silu: bool,
    doubles: bool,
    addend: Tensor | None,
) -> Tensor:
    """A 3x3 convolution of `x`, after the norm in `table` and a doubling of its size, plus `addend`."""
    (batch, inputs, height, width), outputs = x.shape, len(weight)
    if padding < 0 or (doubles and padding != 1):
        raise ValueError(f"a padding of {padding} is not supported here")
    shape = (batch, outputs, *((side << doubles) + 2 * padding - 2 for side in (height, width)))
    if addend is not None and addend.dim() == 4 and addend.shape[2:] == (1, 1):  # the timestep's
        bias, addend = addend[:, :, 0, 0] if bias is None else addend[:, :, 0, 0] + bias, None
    out = new_result(batch, *shape[2:], outputs)
    given = _pixels(x, *x.shape), _dense(weight, outputs, inputs, 3, 3), _dense(bias, batch, outputs)
    fused = _dense(table, batch, 3, inputs), _pixels(addend, *shape)
    library.run("convolution", out, *given, *fused, batch, height, width, inputs, outputs, padding, then_silu, doubles)
    return out.permute(0, 3, 1, 2)


@planned
@define(Kind.COMPUTE)
def native_norm_table(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """A GroupNorm's mean, scale and bias, for each image and channel."""
    batch, channels, height, width = x.shape
    slices = min(_MOST_SLICES, math.ceil(height * width / _PIXELS_PER_SLICE))
    sums = torch.empty(batch, slices, 2, channels, dtype=torch.float64, device="cpu")
    if groups < 1 or channels % groups:
        raise ValueError(f"{channels} channels do not make {groups} groups")
    library.run("moments", sums, _pixels(x, *x.shape), batch, height * width, channels, slices)
    table, affine = new_result(batch, 3, channels), (_dense(weight, channels), _dense(bias, channels))
    library.run("norm_table", table, sums, *affine, batch, height * width, channels, slices, groups, float(eps))
    return table


@planned
@define(Kind.COMPUTE)
def native_normalise(x: Tensor, table: Tensor, then_silu: bool) -> Tensor:
    batch, channels, height, width = x.shape
    out = new_result(batch, height, width, channels)
    given = _pixels(x, *x.shape), _dense(table, batch, 3, channels)
    library.run("normalise", out, *given, batch, height * width, channels, then_silu)
    return out.permute(0, 3, 1, 2)


@planned
@define(Kind.COMPUTE, allocates=True)
def native_layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    *rows, width = x.shape
    out = new_result(*x.shape)
    given = _dense(x, *x.shape), _dense(weight, width), _dense(bias, width)
    library.run("layer_norm", out, *given, math.prod(rows), width, float(eps))
    return out


@planned
@define(Kind.PRODUCT, allocates=True)
def native_attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    (batch, heads, queries, key_size), (keys, value_size) = q.shape, v.shape[2:]
    fields: list[Tensor | int] = []
    for x, sides in ((q, (queries, key_size)), (k, (keys, key_size)), (v, (keys, value_size))):
        x = _checked(x, batch, heads, *sides)
        x = x if x.stride(-1) == 1 else x.contiguous()
        fields += [x, *x.stride()[:3]]
    out = new_result(batch, queries, heads, value_size)
    factor = key_size**-0.5 if scale is None else float(scale)
    library.run("attention", out, *fields, batch, heads, queries, keys, key_size, value_size, factor)
    return out.transpose(1, 2)


def _rows(shape: Sequence[int], *operands: Tensor | None) -> list[Field]:
    fields: list[Field] = []
    for x in operands:
        if x is not None:
            x = as_rows(_checked(x, *shape), shape)
            x = x if x.stride(3) == 1 else x.contiguous()
        fields += [None, 0, 0, 0] if x is None else [x, *x.stride()[:3]]
    return fields


@planned
@define(Kind.COMPUTE, allocates=True)
def native_joined_norms(parts: Sequence[Any], axis: int) -> Tensor:
    out = new_result(*shape_of_join(parts, axis))
    for target, fields in slices_of(out, parts, axis):
        part, shape = Norm(*fields), as_rows(target, target.shape).shape
        if part.matrices is not None and shape[3] % 2:
            raise ValueError(f"{shape[3]} values make no pairs")
        rows = _rows(shape, target, part.x, part.weight, part.bias, part.scale, part.shift)
        rows += _rows((*shape[:3], 2 * shape[3]), part.matrices)
        numbers = map(float, (part.eps or 0, part.one, part.sign))
        library.run("norm_rows", *shape, *rows, part.eps is not None, part.is_centred, *numbers)
    return out


@planned
@define(Kind.COMPUTE, allocates=True)
def native_joined_terms(parts: Sequence[Any], axis: int) -> Tensor:
    out = new_result(*shape_of_join(parts, axis))
    for target, fields in slices_of(out, parts, axis):
        part, shape = Term(*fields), as_rows(target, target.shape).shape
        library.run("term_rows", *shape, *_rows(shape, target, part.x, part.factor, part.addend), part.activation)
    return out
