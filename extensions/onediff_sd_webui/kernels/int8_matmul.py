"""The matmul of bytes itself, where our C++ kernel does not run: on NVIDIA's library, or on oneDNN."""

import functools

import torch
from torch import Tensor

from ..graph.ops import Kind, define
from .cuda import cublas
from .declared.int8 import LARGEST_BYTE

_MIDDLE = 128  # oneDNN wants its inputs unsigned
_IN_FP32 = torch.float32 if torch.__version__ >= (2, 2) else True  # type: ignore[operator]


@define(Kind.PRODUCT, allocates=True)
def int8_matmul(tokens: Tensor, weight: Tensor) -> Tensor:
    """As a linear layer. The sums are int32 on a GPU, and fp32 on a CPU."""
    if tokens.is_cuda:
        return cublas.linear_in_int8(tokens, weight)
    rows = tokens.flatten(0, -2)
    sums = _on_onednn(rows, weight) if tokens.is_cpu else torch._int_mm(rows, weight.T)  # which is only counted
    return sums.view(*tokens.shape[:-1], -1)


def sums_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else torch.int32


def _on_onednn(rows: Tensor, weight: Tensor) -> Tensor:
    qlinear, outputs = torch.ops.onednn.qlinear_pointwise.default, len(weight)
    packed = torch.ops.onednn.qlinear_prepack(weight, list(rows.shape))
    scales, zeros = torch.ones(outputs, dtype=torch.float32), torch.zeros(outputs, dtype=torch.long)
    operands = rows.view(torch.uint8) ^ _MIDDLE, 1.0, _MIDDLE, packed, scales, zeros
    result: Tensor = qlinear(*operands, None, 1.0, 0, _IN_FP32, "none", [], "")
    return result


@functools.cache
def largest_weight(device: torch.device) -> int:
    """Without VNNI, oneDNN adds pairs of products in 16 bits, which only 7-bit weights never overflow."""
    if device.type != "cpu":
        return LARGEST_BYTE
    extreme = torch.full((256, 256), LARGEST_BYTE, dtype=torch.int8)
    return LARGEST_BYTE if bool((_on_onednn(extreme, extreme) == 256 * LARGEST_BYTE**2).all()) else LARGEST_BYTE // 2
