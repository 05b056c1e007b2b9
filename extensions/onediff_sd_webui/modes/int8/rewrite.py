"""Puts the chosen layers on 8-bit integers, as the engine's own passes have left them."""

from typing import Any

import torch
from torch import fx

from ...graph.nodes import Spec, add_call, calls, drop_unused, main_device, replace, spec
from ...kernels.declared.int8 import LARGEST_BYTE, ScaledTerm, int8_finish, int8_rows, native_int8_linear
from . import layers
from .fusions import fuse_around_matmuls
from .matmul import int8_matmul, largest_weight, sums_dtype

OPS = (native_int8_linear.name, int8_matmul.name)


def use_int8(graph: fx.Graph) -> None:
    for layer in layers.layers_for_int8(graph, "native_linear", layers.IN_CPP):
        replace(layer, native_int8_linear, *layer.args)
    on_a_cpu = main_device(graph).type == "cpu"
    limits, rounded = layers.ON_ONEDNN if on_a_cpu else layers.ON_A_GPU, dict[fx.Node, Any]()
    _unmerge(graph, limits)
    for layer in layers.layers_for_int8(graph, "linear", limits):
        (x, weight, bias), (shape, dtype, device) = layer.args, spec(layer)
        with graph.inserting_before(layer):
            tokens, token_scales = rounded[x] = rounded.get(x) or _rounded(x, dtype, LARGEST_BYTE)
            values, output_scales = _rounded(layers.as_handed_over(weight, layer), dtype, largest_weight(device))
            sums = add_call(graph, int8_matmul, Spec(shape, sums_dtype(device), device), tokens, values)
        term = ScaledTerm(sums, token_scales=token_scales, output_scales=output_scales, bias=bias)
        replace(layer, int8_finish, dtype, tuple(term))
    if not on_a_cpu:
        drop_unused(graph)
        fuse_around_matmuls(graph)


def _rounded(x: fx.Node, dtype: torch.dtype, largest: int) -> list[fx.Node]:
    shape, _, device = spec(x)
    both = add_call(x.graph, int8_rows, None, dtype, ((x,),), None, largest)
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
