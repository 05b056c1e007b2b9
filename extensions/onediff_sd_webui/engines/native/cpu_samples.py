"""Typical layers, each on our kernel and on what that replaces, to be compared."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ...graph.ops import attention
from ...kernels import channels_last, products, winograd
from ...kernels import tokens as token_ops
from ...kernels.accuracy import relative_error
from ...kernels.cpp import ops as cpu_ops
from ...kernels.cpp.library import library
from ...weights.digests import digest_of
from ..libraries import open_library

Pair = tuple[Callable[[], Tensor], Callable[[], Tensor]]  # our kernel, and what it replaces


def _layer_pairs() -> list[Pair]:
    """The layers in the middle of SD1.5."""
    random = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    image, tokens = random(2, 32, 32, 640).permute(0, 3, 1, 2), random(2, 1024, 640)
    filters, weight, bias = random(640, 640, 3, 3), random(2560, 640), random(640)
    kept, heads = winograd.winograd_filters(filters), tokens.view(2, 1024, 8, 80).transpose(1, 2)

    def our_convolution() -> Tensor:
        table = cpu_ops.native_norm_table(image, 32, bias, bias, 1e-5)
        return cpu_ops.native_conv.function(image, filters, bias, 1, table, True, False, image)  # type: ignore[no-any-return]

    def their_convolution() -> Tensor:
        normal = channels_last.channels_last_group_norm(image, 32, bias, bias, 1e-5, True)
        return torch.add(winograd.winograd_conv(normal, filters, kept, bias, 1), image)

    return [
        (our_convolution, their_convolution),
        (
            lambda: cpu_ops.native_linear(
                cpu_ops.native_layer_norm(tokens, bias, bias, 1e-5), weight, None, False, None
            ),
            lambda: products.product(functional.layer_norm(tokens, (640,), bias, bias), weight, None),
        ),
        (
            lambda: cpu_ops.native_attention(heads, heads, heads, 0.02),
            lambda: attention(heads, heads, heads, None, False, 0.02),
        ),
    ]


def _token_pairs() -> list[Pair]:
    x, row = torch.randn(2, 9, 3, 40), torch.randn(40)
    norms = [token_ops.Norm(x, 1e-6, True, row, row, row, 1.0, x, torch.randn(9, 1, 80), -1.0)], 1
    terms = [token_ops.Term(x, activation, row, x) for activation in (token_ops.SILU, token_ops.TANH_GELU)], -1
    return [
        (lambda: cpu_ops.native_joined_norms(*norms), lambda: token_ops.joined_norms(*norms)),
        (lambda: cpu_ops.native_joined_terms(*terms), lambda: token_ops.joined_terms(*terms)),
    ]


@torch.no_grad()
def try_library(content: bytes, threads: int) -> None:
    """Loads it for good, so only a worker may call this."""
    torch.set_num_threads(threads)
    expected = digest_of([weight := torch.randn(300, 1000)])
    library.loaded = open_library(content)
    digests = lambda: digest_of([weight]) - expected, lambda: 0 * expected
    for ours, theirs in [*_layer_pairs(), *_token_pairs(), digests]:
        if relative_error(ours(), theirs()) > 1e-4:
            raise RuntimeError("a native kernel did not give torch's result")
