"""Calls a host's attention functions as a graph needs them: on Q, K and V with their heads first."""

from collections.abc import Callable
from types import SimpleNamespace

from torch import Tensor, nn

from ..capture.attention import HostAttention, Method

ATTENTION_HELPERS = frozenset({"flash_attn", "psutil", "sageattention", "sageattn3", "triton", "xformers"})
OnTokens = Callable[[Tensor, Tensor, Tensor, int], Tensor]  # the last is the number of heads
OnImages = Callable[[Tensor, Tensor, Tensor], Tensor]
_NO_PROJECTION = nn.Sequential(nn.Identity(), nn.Identity())


def on_tokens(name: str, method: Method, function: OnTokens) -> HostAttention:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        heads = q.shape[1]
        q, k, v = (each.transpose(1, 2).flatten(2) for each in (q, k, v))
        return function(q, k, v, heads).unflatten(2, (heads, -1)).transpose(1, 2)  # type: ignore[no-any-return]

    return HostAttention(name, method, attend)


def on_images(name: str, method: Method, function: OnImages) -> HostAttention:
    """A VAE's has one head. It is given an image that is one pixel wide."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return function(*(each.permute(0, 3, 2, 1).contiguous() for each in (q, k, v))).permute(0, 3, 2, 1)

    return HostAttention(name, method, attend)


def without_projections(forward: Callable[..., Tensor]) -> OnTokens:
    """A1111's functions are a layer's whole `forward`, so they get a layer whose projections are done."""

    def attend(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
        projections = {"to_q": lambda _: q, "to_k": lambda _: k, "to_v": lambda _: v, "to_out": _NO_PROJECTION}
        layer = SimpleNamespace(**projections, heads=heads, scale=(q.shape[2] // heads) ** -0.5, training=False)
        return forward(layer, q, k, None)

    return attend


def without_convolutions(forward: Callable[..., Tensor]) -> OnImages:
    """Likewise in a VAE, where the layer also has a norm and adds its input, which is zero here."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        projections = {"q": lambda _: q, "k": lambda _: k, "v": lambda _: v, "proj_out": _NO_PROJECTION}
        return forward(SimpleNamespace(**projections, norm=_NO_PROJECTION, training=False), q.new_zeros(()))

    return attend
