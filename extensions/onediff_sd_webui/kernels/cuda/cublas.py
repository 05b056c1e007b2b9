"""A linear layer that sums in fp16, on torch's own cuBLASLt. torch offers that only from 2.7, by a global flag."""

import contextlib
import ctypes
import functools
import struct

import torch
from torch import Tensor

from .launches import require_tensor_core_operands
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
_ONE, _ZERO = struct.pack("e", 1), struct.pack("e", 0)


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
