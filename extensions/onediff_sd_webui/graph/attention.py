"""Replaces a host's own attention function with one attention node.

Hosts chunk attention by the memory that is free at that moment, so a literal recording would be slow and its hash
would change from run to run. The function runs untouched; only what lies between its projections goes unrecorded.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from .canonical import Call
from .nodes import Spec, add_call, spec


@dataclass
class AttentionSpan:
    projections: tuple[Tensor, Tensor, Tensor]  # the weights of to_q, to_k and to_v
    output_projection: Tensor
    heads: int
    upcast: bool
    _projected: dict[int, fx.Node] = field(default_factory=dict)

    @property
    def is_open(self) -> bool:
        return len(self._projected) == 3

    def notice(self, call: Call, node: fx.Node) -> None:
        if call.op.name == "linear":
            for position, weight in enumerate(self.projections):
                if call.args[1] is weight and position not in self._projected:
                    self._projected[position] = node
                    return

    def is_closed_by(self, function: Any, args: tuple[Any, ...]) -> bool:
        return function is functional.linear and args[1] is self.output_projection

    def close(self, graph: fx.Graph, result: Spec) -> fx.Node:
        """The node for the output projection's input."""
        q, k, v = (self._split_heads(graph, self._projected.pop(position)) for position in range(3))
        heads_first = spec(q)._replace(shape=(*spec(q).shape[:3], spec(v).shape[3]))
        mixed = _swap_heads_and_tokens(graph, add_call(graph, "attention", heads_first, q, k, v, None, False, None))
        merged = add_call(graph, "reshape", spec(mixed)._replace(shape=result.shape), mixed, result.shape)
        return add_call(graph, "cast", result, merged, result.dtype, result.device)

    def _split_heads(self, graph: fx.Graph, node: fx.Node) -> fx.Node:
        if self.upcast:
            node = add_call(
                graph, "cast", spec(node)._replace(dtype=torch.float32), node, torch.float32, spec(node).device
            )
        batch, tokens, width = spec(node).shape
        shape = (batch, tokens, self.heads, width // self.heads)
        return _swap_heads_and_tokens(graph, add_call(graph, "reshape", spec(node)._replace(shape=shape), node, shape))


def _swap_heads_and_tokens(graph: fx.Graph, node: fx.Node) -> fx.Node:
    order = (0, 2, 1, 3)
    shape = tuple(spec(node).shape[axis] for axis in order)
    return add_call(graph, "permute", spec(node)._replace(shape=shape), node, order)
