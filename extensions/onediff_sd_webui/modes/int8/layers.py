"""Chooses the layers that go to int8, by what the graph shows of them.

Those that are known to be sensitive stay in floating point. The text's and the timestep's are not computed from the
latents, the first and last ones are narrow, and a UNet's skip connections are convolutions.
"""

import math
from typing import Any, NamedTuple

from torch import fx

from ...capture.vouched import ON_BYTES
from ...graph.nodes import LATENTS, calls, input_for, is_call, is_weight, main_device, spec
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


def is_on_a_card(graph: fx.Graph) -> bool:
    return main_device(graph).type != "cpu"


def layers_for_int8(graph: fx.Graph, op: str, limits: Limits) -> list[Any]:
    suitable = computed_from(graph, input_for(graph, LATENTS)) - shared_by_halves(graph)
    return [node for node in calls(graph, op) if node in suitable and is_large(node.args[0], node.args[1], limits)]


def stored_in_int8(graph: fx.Graph) -> list[Any]:
    """The calls of the host's own large int8 layers, in a recording. It rounds their input anyway, sensitive or not."""
    layers: list[Any] = [node for node in graph.nodes if ON_BYTES in node.meta] if is_on_a_card(graph) else []
    alike = (node for node in layers if spec(node).dtype == spec(node.args[1]).dtype)
    return [node for node in alike if _repays(node.args[1], spec(node).shape[-1], ON_A_GPU)]


def is_large(x: Any, weight: Any, limits: Limits) -> bool:
    return _is_a_layers(weight) and _repays(x, spec(weight).shape[0], limits)


def _repays(x: Any, outputs: int, limits: Limits) -> bool:
    (*tokens, inputs), dtype, device = spec(x)
    return (
        dtype in DTYPES.values()
        and min(inputs, outputs) >= limits.narrowest
        and math.prod(tokens) >= limits.fewest_tokens
        and group_of(inputs) >= SMALLEST_GROUP
        and (device.type == "cpu" or (inputs <= WIDEST_ON_A_GPU and outputs % SMALLEST_GROUP == 0))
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
