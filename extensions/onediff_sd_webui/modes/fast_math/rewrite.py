"""Puts the fast kernels in the place of the matmuls that the other passes have left."""

from collections.abc import Collection
from typing import Any

from torch import fx

from ...graph.nodes import calls, is_call, is_weight, placeholders, replace, spec
from ...passes.host_calls import fetch_behind, host_calls_in
from ...passes.patterns import shared_by_halves
from . import kernels

_REPLACEMENTS = {
    "linear": kernels.fast_linear,
    "merged_linear": kernels.fast_merged_linear,
    "native_linear": kernels.fast_native_linear,
    "conv2d": kernels.fast_conv2d,
    "upsampled_conv": kernels.fast_upsampled_conv,
}
OPS = tuple(each.name for each in _REPLACEMENTS.values())


def use_fast_math(graph: fx.Graph, weights: Collection[int], kinds: Collection[str]) -> None:
    """`weights` are positions among the graph's sources."""
    chosen = {node for position, node in enumerate(sources_of(graph)) if position in weights}
    # On a CPU the two ways of cond and uncond must agree more closely than bf16 allows.
    exact = {node for node in shared_by_halves(graph) if node.meta["spec"] and spec(node).device.type == "cpu"}
    for node in calls(graph, *_REPLACEMENTS):
        if node in exact or (is_call(node, "conv2d") and kernels.CONVOLUTIONS not in kinds):
            continue
        read = node.args[2] if is_call(node, "merged_linear") else [weight_behind(node.args[1])]
        if chosen.issuperset(read):
            replace(node, _REPLACEMENTS[node.target.name], *node.args)


def sources_of(graph: fx.Graph) -> list[fx.Node]:
    """The nodes that a weight can come from. No pass changes their order."""
    return [*placeholders(graph), *host_calls_in(graph)]


def weight_behind(node: Any) -> Any:
    """Its placeholder, or the call that fetched it."""
    while is_call(node, "cast", "reshape", "to_channels_last"):
        node = node.args[0]
    return node if is_weight(node) else fetch_behind(node)
