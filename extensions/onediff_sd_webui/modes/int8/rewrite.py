"""Puts the chosen layers on 8-bit integers, as the engine's own passes have left them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from ...capture.vouched import Int8Layer
from ...graph.nodes import Spec, add_call, calls, drop_unused, replace, spec
from ...kernels.declared.int8 import LARGEST_BYTE, ScaledTerm, int8_finish, int8_rows, native_int8_linear
from ...kernels.declared.tokens import NO_ACTIVATION
from ...kernels.int8_matmul import int8_matmul, largest_weight, sums_dtype
from . import layers
from .fusions import fuse_around_matmuls

OPS = (native_int8_linear.name, int8_rows.name)


def use_int8(graph: fx.Graph, stored: Mapping[int, tuple[Int8Layer, int]] = {}) -> None:
    """`stored` has the host's own int8 layers by the position of their callee, each with that of its `multiply`."""
    for layer in layers.layers_for_int8(graph, "native_linear", layers.IN_CPP):
        replace(layer, native_int8_linear, *layer.args)
    on_a_card = layers.is_on_a_card(graph)
    limits, rounded = layers.ON_A_GPU if on_a_card else layers.ON_ONEDNN, dict[Any, Any]()
    _unmerge(graph, limits)
    for layer in layers.layers_for_int8(graph, "linear", limits):
        (x, weight, bias), (shape, dtype, device) = layer.args, spec(layer)
        with graph.inserting_before(layer):
            tokens, token_scales = rounded[x] = rounded.get(x) or _rounded(x, dtype, LARGEST_BYTE)
            values, output_scales = _rounded(layers.as_handed_over(weight, layer), dtype, largest_weight(device))
            sums = add_call(graph, int8_matmul, Spec(shape, sums_dtype(device), device), tokens, values)
        term = ScaledTerm(sums, token_scales=token_scales, output_scales=output_scales, bias=bias)
        replace(layer, int8_finish, dtype, tuple(term))
    for layer in calls(graph, "host_call"):
        if layer.args[0] in stored:
            _on_the_hosts_weight(layer, *stored[layer.args[0]], rounded)
    if on_a_card:
        drop_unused(graph)
        fuse_around_matmuls(graph)


def _on_the_hosts_weight(layer: Any, int8: Int8Layer, multiply: int, rounded: dict[Any, Any]) -> None:
    graph, x, (shape, dtype, device) = layer.graph, layer.args[1], spec(layer)
    width = shape[-1:]
    results = Spec(shape, sums_dtype(device), device), Spec(width, torch.float32, device), Spec(width, dtype, device)
    with graph.inserting_before(layer):
        rounded[x, int8.group] = rounded.get((x, int8.group)) or _rounded(x, dtype, LARGEST_BYTE, int8.group)
        tokens, token_scales = rounded[x, int8.group]
        call = add_call(graph, "host_call", None, multiply, tokens)
        sums, *others = (add_call(graph, "item", results[at], call, at) for at in range(2 + int8.has_bias))
        term = ScaledTerm(sums, NO_ACTIVATION, None, None, token_scales, *others)
        layer.replace_all_uses_with(add_call(graph, int8_finish, spec(layer), dtype, tuple(term)))
    graph.erase_node(layer)


def _rounded(x: fx.Node, dtype: torch.dtype, largest: int, hosts_group: int = 0) -> list[fx.Node]:
    shape, _, device = spec(x)
    both = add_call(x.graph, int8_rows, None, dtype, ((x,),), None, largest, hosts_group)
    results = Spec(shape, torch.int8, device), Spec(shape[:-1], torch.float32, device)
    return [add_call(x.graph, "item", result, both, at) for at, result in enumerate(results)]


def _unmerge(graph: fx.Graph, limits: layers.Limits) -> None:
    """Q, K and V then share their rounded input, and need no stacked copy of their weights."""
    for merged in calls(graph, "merged_linear"):
        x, _, weights, biases = merged.args
        if all(layers.is_large(x, each, limits) for each in weights):
            for item in list(merged.users):
                at: Any = item.args[1]
                replace(item, "linear", x, weights[at], biases[at] if biases else None)
