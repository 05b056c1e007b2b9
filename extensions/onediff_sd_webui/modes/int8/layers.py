"""Chooses the layers that go to int8, by what the graph shows of them.

Those that are known to be sensitive stay in floating point. The text's and the timestep's are not computed from the
latents, the first and last ones are narrow, and a UNet's skip connections are convolutions.
"""

import math
from typing import Any, NamedTuple

from torch import fx

from ...graph.nodes import LATENTS, calls, input_for, is_call, is_weight, spec
from ...kernels.cpp.launches import WEIGHT_FORMATS
from ...kernels.declared.int8 import SMALLEST_GROUP, WIDEST_ON_A_GPU, group_of
from ...kernels.registry import DTYPES
from ...passes.host_calls import can_read_at, fetch_behind
from ...passes.patterns import computed_from, shared_by_halves


class Limits(NamedTuple):
    """A smaller layer would not repay the rounding: of its weight, or of its tokens."""

    fewest_tokens: int
    narrowest: int


IN_CPP, ON_ONEDNN, ON_A_GPU = Limits(64, 256), Limits(512, 256), Limits(512, 1024)


def layers_for_int8(graph: fx.Graph, op: str, limits: Limits) -> list[Any]:
    suitable = computed_from(graph, input_for(graph, LATENTS)) - shared_by_halves(graph)
    return [node for node in calls(graph, op) if node in suitable and is_large(node.args[0], node.args[1], limits)]


def is_large(x: Any, weight: Any, limits: Limits) -> bool:
    (*tokens, _), dtype, device = spec(x)
    sides = spec(weight).shape
    return (
        dtype in DTYPES.values()
        and _is_a_layers(weight)
        and min(sides) >= limits.narrowest
        and math.prod(tokens) >= limits.fewest_tokens
        and group_of(sides[1]) >= SMALLEST_GROUP
        and (device.type == "cpu" or (sides[1] <= WIDEST_ON_A_GPU and sides[0] % SMALLEST_GROUP == 0))
    )


def as_handed_over(weight: Any, reader: fx.Node) -> Any:
    """Before the casts that autocast or the host makes on each call."""
    while is_call(weight, "cast") and can_read_at(reader, source := weight.args[0]):
        if spec(source).dtype not in WEIGHT_FORMATS or spec(source).device != spec(weight).device:
            break
        weight = source
    return weight


def _is_a_layers(weight: Any) -> bool:
    while is_call(weight, "cast", "reshape") and len(spec(weight).shape) == 2:
        weight = weight.args[0]
    return len(spec(weight).shape) == 2 and (is_weight(weight) or fetch_behind(weight) is not None)
