"""Kernels in CUDA, and the checks before each launch. One bad address would end the host's CUDA context."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from ..fields import Field, Fields
from ..registry import Code, require
from ..tracing import Launch, current_trace
from .driver import Sides

ALIGNMENT = 16  # bytes
PACK, WARP, ROW_THREADS = 8, 32, 128  # as in `values.cu`
WARPS = (WARP, ROW_THREADS // WARP)
_LARGEST_GRID = (2**31 - 1, 65535)


class Launcher(Protocol):
    def launch(self, name: str, grid: Sides, block: Sides, fields: Sequence[Field]) -> None: ...

    def bind(self, name: str, grid: Sides, block: Sides) -> Launch: ...


def parts_of(whole: int, part: int) -> int:
    return -(-whole // part)


def require_tensor_core_operands(fit_together: bool, first: Tensor, *others: Tensor | None) -> None:
    """Dense fp16 tensors on one card, with aligned rows, and small enough for NVIDIA's 32-bit sizes."""
    require(fit_together)
    for each in (first, *(each for each in others if each is not None)):
        require((each.dtype, each.device) == (torch.float16, first.device) and 0 < each.numel() < 2**31)
        require(each.data_ptr() % ALIGNMENT == 0 and each.shape[-1] * each.element_size() % ALIGNMENT == 0)


class CudaLaunches:
    """Those of one call of an op. All its values have this device and this dtype."""

    def __init__(self, module: Launcher, code: Code, device: torch.device, dtype: torch.dtype) -> None:
        if trace := current_trace():
            trace.alignment = ALIGNMENT
        self._module, self._structs, self.device, self.dtype = module, code.structs, device, dtype

    def operand(self, x: Tensor | None, *shape: int) -> Tensor | None:
        """Dense, and with the shape that the kernel is told."""
        return None if x is None else self.strided_operand(x, *shape).contiguous()

    def strided_operand(self, x: Tensor, *shape: int) -> Tensor:
        require(x.shape == shape and x.numel() and (x.dtype, x.device) == (self.dtype, self.device))
        return x

    def pixels(self, x: Tensor | None, batch: int, channels: int, *sides: int) -> Tensor | None:
        """For an image of this NCHW shape."""
        require(len(sides) == 2 and channels % PACK == 0 and (x is None or x.dim() == 4))
        return None if x is None else self.operand(x.permute(0, 2, 3, 1), batch, *sides, channels)

    def __call__(self, entry: str, grid: Sides, block: Sides, /, **given: Fields) -> None:
        fields = self._structs[entry].in_order(given)
        require(all(0 < side <= most for side, most in zip(grid, _LARGEST_GRID, strict=True)))
        require(all(each.data_ptr() % ALIGNMENT == 0 for each in fields if isinstance(each, Tensor)))
        self._module.launch(entry, grid, block, fields)
        if trace := current_trace():
            trace.note_launch(self._module.bind(entry, grid, block), fields)


class Cuda(Code):
    launches, folder = CudaLaunches, Path(__file__).parent
