"""The kernels of the `native` engine. Importing this declares them all."""

from . import attention, convolution, digest, group_norm, int8, linear, norm_table, rows, tokens

__all__ = ["attention", "convolution", "digest", "group_norm", "int8", "linear", "norm_table", "rows", "tokens"]
