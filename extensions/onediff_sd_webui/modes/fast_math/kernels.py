"""The fast matmuls. Where NVIDIA's library declines one, torch computes it exactly. None sets a global flag."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...cache import machine
from ...graph.ops import Kind, define
from ...kernels.cuda import cublas, cudnn
from ...kernels.cuda.libraries import NvidiaError
from ...kernels.declared.linear import has_bf16, native_linear
from ...kernels.projections import merged_linear
from ...kernels.registry import Unsuited
from ...kernels.upsampling import upsampled_conv

MATMULS, CONVOLUTIONS = "products", "convolutions"  # as cache entries spell them


@define(Kind.PRODUCT)
def fast_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.dtype == torch.float32:
        out = functional.linear(x.bfloat16(), weight.bfloat16())
        return out.float() if bias is None else out + bias
    with contextlib.suppress(Unsuited, NvidiaError):
        return cublas.linear_in_fp16(x, weight, bias)
    return functional.linear(x, weight, bias)


@define(Kind.PRODUCT)
def fast_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, *others: Any) -> Tensor:
    if others in ((), ((1, 1), 1)) and not isinstance(padding, str):  # no dilation, and no groups
        with contextlib.suppress(Unsuited, NvidiaError):
            out = cudnn.conv_in_fp16(x, weight, stride, padding)
            return out if bias is None else out.add_(bias.view(-1, 1, 1))
    return torch.conv2d(x, weight, bias, stride, padding, *others)


@define(Kind.PRODUCT)
def fast_merged_linear(*arguments: Any) -> Any:
    return merged_linear(*arguments, fast_linear)


@define(Kind.PRODUCT)
def fast_upsampled_conv(*arguments: Any) -> Any:
    return upsampled_conv(*arguments, fast_conv2d)


@define(Kind.PRODUCT)
def fast_native_linear(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool, addend: Tensor | None) -> Any:
    if has_bf16() and "amx_bf16" not in machine.cpu_features():  # whose matrix units only torch uses
        return native_linear(x, weight, bias, gated, addend, True)
    out = fast_linear(x, weight, bias)
    if gated:
        value, gate = out.chunk(2, -1)
        out = value * functional.gelu(gate)
    return out if addend is None else out + addend


@define(Kind.COMPUTE)
def largest_sum(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """By Cauchy and Schwarz, no partial sum of this layer's products exceeds it, in any order of summation."""
    rows = torch.linalg.vector_norm(x, dim=-3 if weight.dim() == 4 else -1, dtype=torch.float32).amax()
    weights = torch.linalg.vector_norm(weight.flatten(1), dim=1, dtype=torch.float32).amax()
    bound: Tensor = rows * weights * math.sqrt(math.prod(weight.shape[2:]))
    return bound if bias is None else bound + bias.abs().amax()
