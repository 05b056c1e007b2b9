"""Attention on one of torch's fused kernels, in the host's order of them, or by the host's own function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..graph.attention_order import Order, call_under
from ..graph.host_calls import lent
from ..graph.ops import Kind, attention, define, grouped_attention

HOST = "host"
# Called directly, since `sdpa_kernel` chooses by flags that all threads share.
FUSED: dict[str, Callable[..., tuple[Tensor, ...]]] = {
    "flash": lambda *qkv, scale: torch.ops.aten._scaled_dot_product_flash_attention(*qkv, scale=scale),
    "efficient": lambda *qkv, scale: torch.ops.aten._scaled_dot_product_efficient_attention(
        *qkv, None, False, scale=scale
    ),
    "cudnn": lambda *qkv, scale: torch.ops.aten._scaled_dot_product_cudnn_attention(*qkv, None, False, scale=scale),
}
_ALIGNMENT = 8  # elements


def may_try(backend: str, q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Flash and efficient attention raise an error for what they cannot do. cuDNN's has to be asked."""
    if q.shape[-1] % _ALIGNMENT or v.shape[-1] % _ALIGNMENT:
        return False
    cuda = torch.backends.cuda
    return backend != "cudnn" or (
        hasattr(cuda, "can_use_cudnn_attention")
        and cuda.can_use_cudnn_attention(cuda.SDPAParams(q, k, v, None, 0.0, False, False))
    )


@define(Kind.PRODUCT, allocates=True)
def fused_attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None, backend: str) -> Tensor:
    """Scores and softmax are in fp32 whatever the dtype, so upcasting would add nothing."""
    return FUSED[backend](*map(_aligned, (q, k, v)), scale=scale)[0]


def _aligned(x: Tensor) -> Tensor:
    *others, last = x.stride()
    if last == 1 and not any(each % _ALIGNMENT for each in (*others, x.storage_offset())):
        return x
    return x.clone(memory_format=torch.contiguous_format)


@define(Kind.PRODUCT, allocates=True)
def ordered_attention(order: Order, is_grouped: bool, *arguments: Any) -> Tensor:
    """torch chooses the backend, as it did for the host."""
    attended: Tensor = call_under(order, (grouped_attention if is_grouped else attention).function, *arguments)
    return attended


@define(Kind.PRODUCT)
def host_attention(q: Tensor, k: Tensor, v: Tensor, can_be_captured: bool) -> Tensor:
    """The function is no part of the graph, and is lent for each call."""
    function = lent.get().attention
    assert function is not None
    return function(q, k, v)
