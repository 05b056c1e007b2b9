"""Linear layers on torch's own cuBLASLt.

torch sums in fp16 only from 2.7 on, by a global flag, and its int8 matmul is missing on Windows in 2.1.
"""

import contextlib
import ctypes
import functools
import struct

import torch
from torch import Tensor

from ..registry import require
from .launches import ALIGNMENT, require_tensor_core_operands
from .libraries import Library, cuda_major, current_stream, file_of

PROTOTYPES = {
    "cublasLtCreate": "p",
    "cublasLtMatmulDescCreate": "pii",
    "cublasLtMatmulDescSetAttribute": "pipq",
    "cublasLtMatmulDescDestroy": "p",
    "cublasLtMatrixLayoutCreate": "piqqq",
    "cublasLtMatrixLayoutDestroy": "p",
    "cublasLtMatmul": "ppppppppppppppqp",
}
CUDA_R_16F, CUBLAS_COMPUTE_16F, CUBLAS_OP_T, CUBLASLT_EPILOGUE_BIAS = 2, 64, 1, 4
CUBLASLT_MATMUL_DESC_TRANSA, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_MATMUL_DESC_BIAS_POINTER = 3, 7, 8
CUDA_R_8I, CUDA_R_32I, CUBLAS_COMPUTE_32I = 3, 10, 72
_ONE, _ZERO = struct.pack("e", 1), struct.pack("e", 0)
_WHOLE_ONE, _WHOLE_ZERO = struct.pack("i", 1), struct.pack("i", 0)


@functools.cache
def library() -> Library:
    return Library(file_of("cublasLt", cuda_major()), PROTOTYPES)


@functools.cache
def _handle(_device: torch.device) -> ctypes.c_void_p:
    return library().create("cublasLtCreate")


def linear_in_fp16(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Raises Unsuited or NvidiaError."""
    (width, depth), lt = weight.shape, library()
    x, weight, bias = x.contiguous(), weight.contiguous(), None if bias is None else bias.contiguous()
    out = x.new_empty(*x.shape[:-1], width)
    require_tensor_core_operands(
        x.shape[-1] == depth and (bias is None or bias.shape == (width,)), x, weight, bias, out
    )
    rows = x.numel() // depth
    attributes = {CUBLASLT_MATMUL_DESC_TRANSA: struct.pack("i", CUBLAS_OP_T)}
    if bias is not None:
        attributes[CUBLASLT_MATMUL_DESC_EPILOGUE] = struct.pack("I", CUBLASLT_EPILOGUE_BIAS)
        attributes[CUBLASLT_MATMUL_DESC_BIAS_POINTER] = struct.pack("P", bias.data_ptr())
    with current_stream(x.device) as stream, contextlib.ExitStack() as cleanup:

        def matrix(values: Tensor, length: int, columns: int) -> tuple[int, ctypes.c_void_p]:
            """cuBLAS reads columns where torch has rows, so it computes the transpose: the weight times x."""
            layout = lt.create("cublasLtMatrixLayoutCreate", CUDA_R_16F, length, columns, length)
            cleanup.callback(lt.call, "cublasLtMatrixLayoutDestroy", layout)
            return values.data_ptr(), layout

        matmul = lt.create("cublasLtMatmulDescCreate", CUBLAS_COMPUTE_16F, CUDA_R_16F)
        cleanup.callback(lt.call, "cublasLtMatmulDescDestroy", matmul)
        for attribute, value in attributes.items():
            lt.call("cublasLtMatmulDescSetAttribute", matmul, attribute, value, len(value))
        factors, result = (*matrix(weight, depth, width), *matrix(x, depth, rows)), matrix(out, width, rows)
        # With no algorithm named, it asks its own heuristic.
        lt.call(
            "cublasLtMatmul", _handle(x.device), matmul, _ONE, *factors, _ZERO, *result, *result, None, None, 0, stream
        )
    return out


def linear_in_int8(x: Tensor, weight: Tensor) -> Tensor:
    """The sums are int32. Raises Unsuited or NvidiaError."""
    (width, depth), device = weight.shape, x.device
    require(x.dtype == weight.dtype == torch.int8 and x.shape[-1] == depth and weight.device == device)
    require(x.is_contiguous() and weight.is_contiguous() and not (x.data_ptr() | weight.data_ptr() | depth) % ALIGNMENT)
    out = x.new_empty(*x.shape[:-1], width, dtype=torch.int32)
    matmul, of_weight, of_x, of_out = _int8_descriptors(x.numel() // depth, depth, width)
    factors, result = (weight.data_ptr(), of_weight, x.data_ptr(), of_x), (out.data_ptr(), of_out)
    with current_stream(device) as stream:
        given = _handle(device), matmul, _WHOLE_ONE, *factors, _WHOLE_ZERO, *result, *result, None, None, 0, stream
        library().call("cublasLtMatmul", *given)
    return out


@functools.cache
def _int8_descriptors(rows: int, depth: int, width: int) -> list[ctypes.c_void_p]:
    """A few hundred bytes for each shape, kept for good since making them takes longer than the launch."""
    lt, transposed = library(), struct.pack("i", CUBLAS_OP_T)
    matmul = lt.create("cublasLtMatmulDescCreate", CUBLAS_COMPUTE_32I, CUDA_R_32I)
    lt.call("cublasLtMatmulDescSetAttribute", matmul, CUBLASLT_MATMUL_DESC_TRANSA, transposed, len(transposed))
    matrices = (CUDA_R_8I, depth, width, depth), (CUDA_R_8I, depth, rows, depth), (CUDA_R_32I, width, rows, width)
    return [matmul, *(lt.create("cublasLtMatrixLayoutCreate", *each) for each in matrices)]
