"""Counts the kernels that a GPU would launch for work on meta tensors, and the bytes that they would move."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ...capture.canonical import name_of, tensors_in
from ...kernels.attention import fused_attention
from ...kernels.cuda.launches import Cuda
from ...kernels.fields import Field
from ...kernels.registry import DTYPES, LOADED, Loaded
from ...kernels.tracing import Launch

META = torch.device("meta")
_MATMULS = ("mm", "_int_mm", "addmm", "bmm", "_scaled_dot_product_efficient_attention")
_WITHOUT_A_KERNEL = ("empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh")


class Counter(TorchDispatchMode):
    """A kernel reads its operands and writes its results once. Matmuls and attention count as launches only."""

    def __init__(self) -> None:
        super().__init__()
        self.launches = self.bytes = 0

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        keys = [(META, dtype) for dtype in DTYPES.values()]
        LOADED.update(dict.fromkeys(keys, Loaded(Cuda, self)))
        try:
            with torch.no_grad(), _FusedKernels(), self:
                yield
        finally:
            for key in keys:
                del LOADED[key]

    def launch(self, name: str, grid: object, block: object, fields: Sequence[Field]) -> None:
        self._add(fields)

    def bind(self, name: str, grid: object, block: object) -> Launch:
        raise NotImplementedError("no launch is planned while a counter is active")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = name_of(func), func(*args, **kwargs or {})
        if name == "convolution":
            return self._convolution(result, *args[:3])
        if name in _MATMULS:
            self._add()
        elif name == "native_group_norm":  # the moments, the scales, and the result
            self._add(args[0]), self._add(), self._add(args[:3], result)  # type: ignore[func-returns-value]
        elif name in ("div", "mul") and not isinstance(args[1], Tensor) and args[1] == 1:
            pass  # diffusers has these, and the WebUI's UNet does not
        elif not func.is_view and name not in _WITHOUT_A_KERNEL and list(tensors_in((args, result))):
            self._add(args[name == "copy_" :], result)
        return result

    def _convolution(self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """As torch prepares it for cuDNN. What cuDNN itself reorders for channels-first images is not counted."""
        is_last = any(not each.is_contiguous() and each.stride(1) == 1 for each in (x, weight))
        layout = torch.channels_last if is_last else torch.contiguous_format
        for operand in (x, weight):
            if not operand.is_contiguous(memory_format=layout):
                self._add(operand, operand)
        self._add()
        if bias is not None:
            self._add(out, bias, out)
        return out.contiguous(memory_format=layout)

    def _add(self, *moved: Any) -> None:
        self.launches += 1
        for tensor in tensors_in(moved):
            sides = (side for side, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
            self.bytes += math.prod(sides) * tensor.element_size()


class _FusedKernels(TorchFunctionMode):
    """On meta tensors torch would take attention and RMSNorm apart."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.scaled_dot_product_attention:
            given = [*args, *(kwargs[name] for name in ("query", "key", "value") if name in (kwargs or ()))]
            return fused_attention(*given[:3], None, "efficient")
        if name_of(func) == "rms_norm":
            return functional.layer_norm(*args[:2])
        return func(*args, **kwargs or {})
