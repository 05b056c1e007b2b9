"""The transformers' large linear layers run in int8.

Everything that is known to be sensitive stays in floating point: the layers of the text and the timestep, the first
and last layers, the skip connections and attention itself. So do convolutions, which Winograd makes as fast.
"""

import math
from typing import Any

import torch
from torch import fx

from ...graph.nodes import LATENTS, add_call, calls, input_for, is_call, is_weight, replace, spec
from ...passes.host_calls import can_read_at
from ...passes.patterns import computed_from, geglu_input, shared_by_halves
from .kernels import int8_linear, int8_rows, int8_weight

NARROWEST, FEWEST_ROWS = 256, 32


def use_int8(graph: fx.Graph) -> None:
    gates = {layer: node for node in calls(graph, "mul") if (layer := geglu_input(node)) and len(layer.users) == 1}
    rows: dict[fx.Node, fx.Node] = {}
    for layer in layers_for_int8(graph):
        x, weight, bias = layer.args
        with graph.inserting_before(layer):
            rows[x] = rows.get(x) or add_call(graph, int8_rows, None, x)
            quantised = add_call(graph, int8_weight, spec(weight)._replace(dtype=torch.int8), _stored(weight))
        last = gates[layer] if layer in gates and can_read_at(gates[layer], bias) else layer
        replace(last, int8_linear, rows[x], quantised, bias, last is not layer, spec(last).shape, spec(last).dtype)


def layers_for_int8(graph: fx.Graph) -> list[Any]:
    suitable = computed_from(graph, input_for(graph, LATENTS)) - shared_by_halves(graph)
    return [node for node in calls(graph, "linear") if node in suitable and _is_large(node)]


def _stored(weight: Any) -> Any:
    """Under autocast, a layer reads a converted copy."""
    is_converted = is_call(weight, "cast") and spec(weight.args[0]).device == spec(weight).device
    return weight.args[0] if is_converted else weight


def _is_large(layer: Any) -> bool:
    weight, sides = _stored(layer.args[1]), spec(layer.args[1]).shape
    return (
        is_weight(weight)
        and spec(weight).dtype in (torch.float32, torch.float16, torch.bfloat16)
        and len(sides) == 2
        and all(side >= NARROWEST for side in sides)
        and math.prod(spec(layer).shape[:-1]) >= FEWEST_ROWS
    )
