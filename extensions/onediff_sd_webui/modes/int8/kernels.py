"""Linear layers on torch's int8 kernels, with a scale for each token and for each output, so nothing is calibrated."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...graph.ops import Kind, define

_LARGEST = 127
_MIDDLE = 128  # oneDNN wants its inputs unsigned
_TINY = 1e-30
_WIDE, _BANDS = 2560, 4


class Packed(NamedTuple):
    """A weight in oneDNN's own layout."""

    values: Tensor
    scales: Tensor

    @property
    def nbytes(self) -> int:
        return self.values.numel() + self.scales.nbytes


class Banded(tuple[Packed, ...]):
    """A wide weight, split by its outputs: without VNNI, narrower matmuls and temporaries save a fifth of the time."""

    @property
    def nbytes(self) -> int:
        return sum(band.nbytes for band in self)


def _scales(rows: Tensor, largest: int) -> Tensor:
    reach = torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True))
    return reach.float().div_(largest).clamp_min_(_TINY)


def quantise_weight(weight: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    scales = _scales(weight, largest)
    return (weight / scales).round_().to(torch.int8).contiguous(), scales.flatten()


def _onednn_matmul(rows: Tensor, weight: Packed) -> Tensor:
    qlinear = torch.ops.onednn.qlinear_pointwise.default
    takes_a_flag = any(each.name == "fp32_output" for each in qlinear._schema.arguments)  # before torch 2.2
    operands = rows, 1.0, _MIDDLE, weight.values, weight.scales, torch.zeros(len(weight.scales), dtype=torch.long)
    result: Tensor = qlinear(*operands, None, 1.0, 0, takes_a_flag or torch.float32, "none", [], "")
    return result


def _pack(values: Tensor, scales: Tensor) -> Packed:
    return Packed(torch.ops.onednn.qlinear_prepack(values, [512, values.shape[1]]), scales)


@functools.cache
def largest_cpu_weight() -> int:
    """Without VNNI, a processor adds pairs of products in 16 bits, which only 7-bit weights never overflow."""
    weight = _pack(torch.full((256, 256), _LARGEST, dtype=torch.int8), torch.ones(256, dtype=torch.float32))
    sums = _onednn_matmul(torch.full((256, 256), _MIDDLE + _LARGEST, dtype=torch.uint8), weight)
    return _LARGEST if bool((sums == 256 * _LARGEST**2).all()) else _LARGEST // 2


def _linear(rows: tuple[Tensor, Tensor], weight: Packed, bias: Tensor | None) -> Tensor:
    values, scales = rows
    out = _onednn_matmul(values, weight)
    return out.mul_(scales) if bias is None else torch.addcmul(bias, out, scales, out=out)


def _banded_linear(rows: tuple[Tensor, Tensor], weight: Banded, bias: Tensor | None, gated: bool) -> Tensor:
    def band(index: int) -> Tensor:
        return _linear(rows, weight[index], None if bias is None else bias.chunk(_BANDS)[index])

    if not gated:
        return torch.cat([band(index) for index in range(_BANDS)], -1)
    half = _BANDS // 2
    out = rows[1].new_empty(len(rows[1]), half * len(weight[0].scales))
    for index, columns in enumerate(out.chunk(half, -1)):
        torch.mul(band(index), functional.gelu(band(half + index)), out=columns)
    return out


@define(Kind.DERIVED, mode="int8")
def int8_weight(weight: Tensor) -> Any:
    largest = largest_cpu_weight()
    if largest == _LARGEST or len(weight) < _WIDE or len(weight) % _BANDS:
        return _pack(*quantise_weight(weight, largest))
    return Banded(_pack(*quantise_weight(band, largest)) for band in weight.chunk(_BANDS))


@define(Kind.COMPUTE)
def int8_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """A NaN or an infinity survives in its row's scale."""
    rows = x.flatten(0, -2)
    scales = _scales(rows, _LARGEST)
    shifted = torch.addcdiv(scales.new_full((), _MIDDLE + 0.5), rows, scales)  # the conversion then rounds down
    return shifted.to(torch.uint8).contiguous(), scales


@define(Kind.PRODUCT)
def int8_linear(
    rows: tuple[Tensor, Tensor], weight: Any, bias: Tensor | None, gated: bool, shape: Any, dtype: torch.dtype
) -> Tensor:
    """If `gated`, the first half of the result times the GELU of the second."""
    if isinstance(weight, Banded):
        return _banded_linear(rows, weight, bias, gated).to(dtype).view(shape)
    out = _linear(rows, weight, bias)
    if gated:
        value, gate = out.chunk(2, -1)
        out = functional.gelu(gate.contiguous()).mul_(value)
    return out.to(dtype).view(shape)
