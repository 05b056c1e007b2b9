"""Makes one matmul of the linear layers that read one value: Q, K and V, and every projection of the timestep."""

import collections
import math
from typing import Any

from torch import fx

from ..graph.nodes import add_call, calls, is_weight, placeholders, replace, spec
from ..kernels.projections import merged_linear, stacked_weights

SHARE_ON_A_GPU = 0.075  # of the model's size, for all that is derived from its weights alone


def bytes_left_to_derive(graph: fx.Graph) -> float:
    """Folded convolution weights come first, since without a kept copy they would be folded on each call."""
    weights = sum(spec(node).bytes for node in placeholders(graph) if is_weight(node))
    return SHARE_ON_A_GPU * weights - sum(spec(node).bytes for node in calls(graph, "folded_filters"))


def merge_projections(graph: fx.Graph, budget: float = math.inf) -> None:
    """Those first that save the most launches for their size."""
    readers: dict[Any, list[Any]] = collections.defaultdict(list)
    for node in calls(graph, "linear"):
        x, weight, bias = node.args
        has_plain_bias = bias is None or (is_weight(bias) and spec(bias).shape == spec(weight).shape[:1])
        if is_weight(weight) and len(spec(weight).shape) == 2 and has_plain_bias:
            readers[x, bias is None].append(node)
    groups = [(sum(spec(each.args[1]).bytes for each in layers), layers) for layers in readers.values() if layers[1:]]
    for size, layers in sorted(groups, key=lambda group: group[0] / (len(group[1]) - 1)):
        if size <= budget:
            budget -= size
            _merge(graph, layers)


def _merge(graph: fx.Graph, layers: list[Any]) -> None:
    x = layers[0].args[0]  # read only now, since an earlier merge may have replaced it
    weights = tuple(layer.args[1] for layer in layers)
    biases = tuple(layer.args[2] for layer in layers if layer.args[2] is not None)
    shape = (sum(spec(weight).shape[0] for weight in weights), spec(x).shape[-1])
    with graph.inserting_before(layers[0]):
        stacked = add_call(graph, stacked_weights, spec(weights[0])._replace(shape=shape), *weights)
        merged = add_call(graph, merged_linear, None, x, stacked, weights, biases)
    for position, layer in enumerate(layers):
        replace(layer, "item", merged, position)
