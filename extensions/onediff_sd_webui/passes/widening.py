"""Computes a half-precision model in fp32, on a CPU that has no instructions for its dtype.

Only layers are widened, and the arithmetic that follows from them. What the model rounds before, such as its
timestep, stays rounded, since that can change the picture.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from ..graph.nodes import add_call, calls, drop_unused, is_call, spec
from ..kernels.cpp.launches import WEIGHT_FORMATS
from .host_calls import can_read_at
from .patterns import widens

_LAYERS = ("linear", "conv2d", "attention", "group_norm", "layer_norm")
_BETWEEN_LAYERS = ("add", "mul", "silu", "gelu", "cat", "reshape", "permute", "interpolate", "chunk")


def widen_layers(graph: fx.Graph, dtypes: Collection[torch.dtype]) -> None:
    wide_behind: dict[fx.Node, fx.Node] = {}  # for each cast back that is added here

    def is_narrow(value: Any) -> bool:
        return bool(value.meta["spec"]) and spec(value).dtype in dtypes and spec(value).device.type == "cpu"

    def widened(value: fx.Node) -> fx.Node:
        return wide_behind.get(value) or (_cast(value, torch.float32) if is_narrow(value) else value)

    for node in calls(graph, *_LAYERS, *_BETWEEN_LAYERS):
        results = list(node.users) if is_call(node, "chunk") else [node]
        are_narrow = all(is_narrow(each) and (each is node or is_call(each, "item")) for each in results)
        if not are_narrow or not (is_call(node, *_LAYERS) or any(each in wide_behind for each in node.all_input_nodes)):
            continue
        with graph.inserting_before(node):
            node.args, node.kwargs = fx.node.map_arg((node.args, node.kwargs), widened)
        for result in results:
            readers, dtype = list(result.users), spec(result).dtype
            result.meta["spec"] = spec(result)._replace(dtype=torch.float32)
            with graph.inserting_after(result):
                wide_behind[narrow := _cast(result, dtype)] = result
            for reader in readers:
                reader.replace_input_with(result, narrow)
    drop_unused(graph)


def as_stored(weight: Any, reader: fx.Node) -> Any:
    """For a C++ kernel, which widens its weight on the way."""
    return weight.args[0] if widens(weight, WEIGHT_FORMATS) and can_read_at(reader, weight.args[0]) else weight


def read_weights_as_stored(graph: fx.Graph, *ops: str) -> None:
    """For such ops, whose second argument is their weight."""
    for node in calls(graph, *ops):
        node.update_arg(1, as_stored(node.args[1], node))


def _cast(value: fx.Node, dtype: torch.dtype) -> fx.Node:
    return add_call(value.graph, "cast", spec(value)._replace(dtype=dtype), value, dtype, spec(value).device)
