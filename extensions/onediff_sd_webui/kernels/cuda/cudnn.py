"""A convolution that sums in fp16, on the cuDNN that torch ships. torch itself always asks for fp32 sums."""

import contextlib
import ctypes
import functools
import struct
import threading
from typing import Any

import torch
from torch import Tensor

from ..registry import require
from .launches import require_tensor_core_operands
from .libraries import Library, current_stream, file_of

PROTOTYPES = {
    "cudnnCreate": "p",
    "cudnnSetStream": "pp",
    **{
        f"cudnn{verb}{what}Descriptor": "p"
        for verb in ("Create", "Destroy")
        for what in ("Tensor", "Filter", "Convolution")
    },
    "cudnnSetTensor4dDescriptor": "piiiiii",
    "cudnnSetFilter4dDescriptor": "piiiiii",
    "cudnnSetConvolution2dDescriptor": "piiiiiiii",
    "cudnnSetConvolutionMathType": "pi",
    "cudnnGetConvolutionForwardWorkspaceSize": "pppppip",
    "cudnnConvolutionForward": "pppppppipqppp",
}
CUDNN_DATA_HALF, CUDNN_TENSOR_NHWC, CUDNN_CROSS_CORRELATION, CUDNN_TENSOR_OP_MATH = 2, 1, 1, 1
CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM = 1  # the one for tensor cores; it is deterministic
_ONE, _ZERO = struct.pack("f", 1), struct.pack("f", 0)  # fp32, whatever the data


@functools.cache
def library() -> Library:
    version = torch.backends.cudnn.version() or 0
    return Library(file_of("cudnn", str(version // (10000 if version >= 90000 else 1000))), PROTOTYPES)


@functools.cache
def _handle(_device: torch.device) -> tuple[ctypes.c_void_p, threading.Lock]:
    return library().create("cudnnCreate"), threading.Lock()


def conv_in_fp16(x: Tensor, weight: Tensor, stride: tuple[int, int], padding: tuple[int, int]) -> Tensor:
    """Channels-last. Raises Unsuited or NvidiaError."""
    require(x.dim() == weight.dim() == 4)
    dnn, algorithm = library(), CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM
    pixels, dense_weight = (each.permute(0, 2, 3, 1).contiguous() for each in (x, weight))
    sides = [(x.shape[2 + i] + 2 * padding[i] - weight.shape[2 + i]) // stride[i] + 1 for i in range(2)]
    out = x.new_empty(len(x), *sides, len(weight))
    require_tensor_core_operands(x.shape[1] == weight.shape[1], pixels, dense_weight, out)
    out = out.permute(0, 3, 1, 2)
    with current_stream(x.device) as stream, contextlib.ExitStack() as cleanup:

        def described(what: str, rank: str, *settings: Any) -> ctypes.c_void_p:
            descriptor = dnn.create(f"cudnnCreate{what}Descriptor")
            cleanup.callback(dnn.call, f"cudnnDestroy{what}Descriptor", descriptor)
            dnn.call(f"cudnnSet{what}{rank}Descriptor", descriptor, *settings)
            return descriptor

        of_x, of_out = (described("Tensor", "4d", CUDNN_TENSOR_NHWC, CUDNN_DATA_HALF, *each.shape) for each in (x, out))
        of_weight = described("Filter", "4d", CUDNN_DATA_HALF, CUDNN_TENSOR_NHWC, *weight.shape)
        conv = described("Convolution", "2d", *padding, *stride, 1, 1, CUDNN_CROSS_CORRELATION, CUDNN_DATA_HALF)
        dnn.call("cudnnSetConvolutionMathType", conv, CUDNN_TENSOR_OP_MATH)
        (handle, lock), size = _handle(x.device), ctypes.c_size_t()
        with lock:
            dnn.call("cudnnSetStream", handle, stream)
            problem = of_x, of_weight, conv, of_out, algorithm
            dnn.call("cudnnGetConvolutionForwardWorkspaceSize", handle, *problem, ctypes.byref(size))
            workspace = x.new_empty(size.value, dtype=torch.uint8)
            given = of_x, pixels.data_ptr(), of_weight, dense_weight.data_ptr(), conv, algorithm, workspace.data_ptr()
            dnn.call("cudnnConvolutionForward", handle, _ONE, *given, size.value, _ZERO, of_out, out.data_ptr())
    return out
