"""Chooses the layers that go fast: the large ones that read the image, unless their sums could overflow."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ...cache.measurements import Measurements
from ...engines.program import Routine
from ...graph.ambient import plain_torch
from ...graph.nodes import LATENTS, Ineligible, Spec, add_call, calls, extract, input_for, is_call, placeholders, spec
from ...passes import Late
from ...passes.patterns import computed_from
from ..base import Plan
from . import trial
from .kernels import CONVOLUTIONS, MATMULS, largest_sum
from .rewrite import OPS, sources_of, use_fast_math, weight_behind

TOLERANCE = 0.05
NARROWEST, FEWEST_ROWS = 64, 32
SAFE_SUM = torch.finfo(torch.float16).max / 2  # later steps have other values


def plan(graph: fx.Graph, is_block: bool, measurements: Measurements) -> Plan | None:
    large = _large_layers(graph, (MATMULS, CONVOLUTIONS))
    if not large:
        if is_block:
            return None
        raise Ineligible("the model has no layer that is large enough")
    _, dtype, device = spec(large[0])
    return Plan(fit=functools.partial(_fitted, trial.kinds_that_gain(device, dtype, measurements), dtype))


def _fitted(kinds: Collection[str], dtype: torch.dtype, graph: fx.Graph, values: Sequence[Tensor]) -> Plan:
    layers = [each for each in _large_layers(graph, kinds) if spec(each).dtype == dtype]
    can_overflow = dtype == torch.float16  # bf16 has the range of fp32
    if can_overflow and layers:
        sums = _largest_sums(graph, layers, values)
        unsafe = {weight_behind(each.args[1]) for each, most in zip(layers, sums, strict=True) if not most <= SAFE_SUM}
        layers = [each for each in layers if weight_behind(each.args[1]) not in unsafe]
    if not layers:
        return Plan()
    weights = {weight_behind(each.args[1]) for each in layers}
    positions = [position for position, node in enumerate(sources_of(graph)) if node in weights]
    rewrite = Late(functools.partial(use_fast_math, weights=positions, kinds=kinds))
    return Plan(rewrite, TOLERANCE, identity=f"{kinds} {positions}", may_overflow=can_overflow, ops=OPS)


def _large_layers(graph: fx.Graph, kinds: Collection[str]) -> list[Any]:
    of_the_image = computed_from(graph, input_for(graph, LATENTS))
    layers = [node for node in calls(graph, "linear", "conv2d") if node in of_the_image and _is_large(node)]
    return [each for each in layers if _kind_of(each) in kinds]


def _kind_of(layer: Any) -> str:
    return CONVOLUTIONS if math.prod(spec(layer.args[1]).shape[2:]) > 1 else MATMULS


def _is_large(layer: Any) -> bool:
    sides = spec(layer.args[1]).shape
    return (
        weight_behind(layer.args[1]) is not None
        and len(sides) == (4 if is_call(layer, "conv2d") else 2)
        and min(sides[:2]) >= NARROWEST
        and math.prod(spec(layer).shape) >= FEWEST_ROWS * sides[0]
    )


def _largest_sums(graph: fx.Graph, layers: Sequence[Any], values: Sequence[Tensor]) -> list[float]:
    """From one exact call on these values."""
    body = [node for node in graph.nodes if node.op == "call_function"]
    copy = extract(placeholders(graph), body, [])
    twins = dict(zip(body, (node for node in copy.nodes if node.op == "call_function"), strict=True))
    probes = []
    for layer in map(twins.__getitem__, layers):
        with copy.inserting_before(layer):
            probes.append(add_call(copy, largest_sum, Spec((), torch.float32, spec(layer).device), *layer.args[:3]))
    routine = Routine(placeholders(copy), [node for node in copy.nodes if node.op == "call_function"], probes)
    with plain_torch():
        return torch.stack(routine(values)).tolist()
