"""A linear layer on a CPU, with its GEGLU or its residual."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...graph.ops import Kind
from ..cpp.launches import FP32, WEIGHT_FORMATS, Cpp, CppLaunches
from ..registry import LOADED, kernel
from ..samples import Sampler


def linear_fields(
    launch: CppLaunches,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gated: bool,
    addend: Tensor | None,
    in_bf16: bool = False,
) -> dict[str, Any]:
    """Those of the struct in `linear.h`."""
    *rows, depth = x.shape
    width = len(weight) // (1 + gated)
    out = launch.result(*rows, width)
    given = dict(x=launch.dense(x, *x.shape), weight=launch.weight(weight, len(weight), depth))
    given.update(bias=launch.dense(bias, len(weight)), addend=launch.dense(addend, *out.shape))
    return dict(given, out=out, rows=math.prod(rows), width=width, depth=depth, gated=gated, in_bf16=in_bf16)


def _in_cpp(launch: CppLaunches, *arguments: Any) -> Any:
    launch("linear", **(fields := linear_fields(launch, *arguments)))
    return fields["out"]


def _samples(make: Sampler) -> list[tuple[Any, ...]]:
    weight, bias = make(2 * make.channels, make.channels) * make.channels**-0.5, make(2 * make.channels)
    plain = [(make.tokens(), weight.to(dtype), None, False, None) for dtype in WEIGHT_FORMATS]
    return [(make.tokens(), weight, bias, True, make.tokens()), *plain]


@kernel(_samples, Cpp("linear.h", _in_cpp, FP32), kind=Kind.PRODUCT)
def native_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool, addend: Tensor | None, _in_bf16: bool = False
) -> Tensor:
    """If `gated`, the first half of the result times the GELU of the second."""
    result = functional.linear(x, weight.to(x.dtype), bias)
    if gated:
        value, gate = result.chunk(2, -1)
        result = value * functional.gelu(gate)
    return result if addend is None else result + addend


def has_bf16() -> bool:
    """Whether `native_linear` was compiled with it."""
    key = torch.device("cpu"), torch.float32
    return native_linear.is_loaded(*key) and bool(LOADED[key].module.has_bf16())
