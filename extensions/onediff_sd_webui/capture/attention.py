"""Replaces a host's own attention function with one attention node.

Hosts chunk attention by the memory that is free at that moment, so a literal recording would be slow and its hash
would change from run to run. The function runs untouched; only what lies between its projections goes unrecorded.
Where it is given Q, K and V, that is all of it.
"""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx

from ..graph.ambient import Ambient, autocast_state
from ..graph.attention_order import NOTED_ORDER, Order
from ..graph.nodes import Spec, add_call, add_permute, spec

_SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)


class Method(enum.Enum):
    FUSED = enum.auto()  # such as xformers: it needs little memory, and a CUDA graph can hold it
    CHUNKED = enum.auto()  # it holds as many scores as fit at that moment
    CHOSEN = enum.auto()  # such as SageAttention: it may be approximate, so no other may stand in for it


@dataclass(frozen=True)
class HostAttention:
    """The host's function, for Q, K and V with their heads first. It runs under the autocast of its recording."""

    name: str
    method: Method
    function: Callable[[Tensor, Tensor, Tensor], Tensor] = field(compare=False)
    autocast: dict[str, torch.dtype] = field(default_factory=autocast_state)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        attended: Tensor = Ambient.now()._replace(autocast=self.autocast).call(self.function, (q, k, v), {})
        return attended.to(q.dtype)


@dataclass
class AttentionSpan:
    """The part of one call of the host's attention function that a single node stands for."""

    projections: tuple[Tensor, ...]  # the weights for Q, K and V: linear layers, or 1x1 convolutions
    output_projection: Tensor | None
    heads: int
    upcast: bool
    own: HostAttention | None = None  # None if it only calls torch's
    given: tuple[Tensor, ...] = ()  # Q, K and V, for a function without projections
    takes_heads_first: bool = False
    gives_heads_first: bool = False
    order: Order = ()  # in force when the function called torch's, if it did
    _projected: dict[int, Tensor] = field(default_factory=dict)
    _operands: list[fx.Node] = field(default_factory=list)

    @property
    def is_open(self) -> bool:
        return bool(self._operands)

    def notice(self, weight: Tensor | None, projected: Tensor) -> list[Tensor]:
        """Returns Q, K and V, once this is the last of them."""
        for position, projection in enumerate(self.projections):
            if weight is projection and position not in self._projected:
                self._projected[position] = projected
                break
        return [self._projected.pop(each) for each in range(3)] if len(self._projected) == 3 else []

    def open(self, operands: list[fx.Node]) -> None:
        self._operands = operands

    def close(self, graph: fx.Graph, result: Spec) -> fx.Node:
        """The node for the output projection's input, or else for the function's result."""
        operands, self._operands = self._operands, []
        if len(spec(operands[0]).shape) == 4 and not self.takes_heads_first:
            operands = [_as_tokens(graph, each) for each in operands]
        q, k, v = operands if self.takes_heads_first else (self._split_heads(graph, each) for each in operands)
        narrow = spec(q).dtype
        if self.upcast:
            q, k, v = (_cast(graph, each, torch.float32) for each in (q, k, v))
        heads_first = spec(q)._replace(shape=(*spec(q).shape[:3], spec(v).shape[3]))
        attended = add_call(graph, "attention", heads_first, q, k, v, None, False, None)
        attended.meta[NOTED_ORDER] = self.order
        merged = _cast(graph, attended, narrow)
        if not self.gives_heads_first:
            merged = add_permute(graph, merged, _SWAP_HEADS_AND_TOKENS)
        if len(result.shape) == 4 and not self.gives_heads_first:
            batch, channels, height, width = result.shape
            merged = add_permute(graph, _reshape(graph, merged, (batch, height, width, channels)), (0, 3, 1, 2))
        return add_call(graph, "cast", result, _reshape(graph, merged, result.shape), result.dtype, result.device)

    def _split_heads(self, graph: fx.Graph, node: fx.Node) -> fx.Node:
        batch, tokens, *width = spec(node).shape  # V may come with its heads split already
        heads_last = _reshape(graph, node, (batch, tokens, self.heads, math.prod(width) // self.heads))
        return add_permute(graph, heads_last, _SWAP_HEADS_AND_TOKENS)


def _as_tokens(graph: fx.Graph, node: fx.Node) -> fx.Node:
    """In a VAE, each pixel is a token."""
    batch, channels, height, width = spec(node).shape
    return _reshape(graph, add_permute(graph, node, (0, 2, 3, 1)), (batch, height * width, channels))


def _cast(graph: fx.Graph, node: fx.Node, dtype: torch.dtype) -> fx.Node:
    return add_call(graph, "cast", spec(node)._replace(dtype=dtype), node, dtype, spec(node).device)


def _reshape(graph: fx.Graph, node: fx.Node, shape: tuple[int, ...]) -> fx.Node:
    return add_call(graph, "reshape", spec(node)._replace(shape=shape), node, shape)
