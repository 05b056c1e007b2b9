"""Cuts a UNet's recording at a skip connection, into the two graphs that the step cache runs."""

import functools
from typing import Any

import torch
from torch import fx

from ...graph import serialise
from ...graph.nodes import (
    INPUT,
    LATENTS,
    TIMESTEP,
    Ineligible,
    add_call,
    add_placeholder,
    calls,
    calls_host,
    drop_unused,
    input_for,
    inputs_of,
    is_call,
    is_weight,
    placeholders,
    results_of,
    spec,
)
from ...passes.patterns import two_operands, uncast
from ..base import Split
from .schedule import answer

_FEWEST_SKIPS = 3


def split(recorded: fx.Graph, steps_per_full_step: int) -> Split:
    """The full graph also yields the deep features. Raises Ineligible for any model but a UNet."""
    if any(map(calls_host, recorded.nodes)):
        raise Ineligible("some of its layers run as they are, such as a LoRA that cannot be merged")
    text = serialise.dumps(recorded)
    full, shallow = serialise.loads(text), serialise.loads(text)
    features = _deep_features(full)
    inputs, latents, timestep = inputs_of(full), input_for(full, LATENTS), input_for(full, TIMESTEP)
    if latents is None or timestep is None:
        raise Ineligible("it is not given latents and a timestep as tensors, by names such as sample and timestep")

    output = next(iter(reversed(full.nodes)))
    strides = torch.empty(spec(features).shape, device="meta", memory_format=torch.channels_last).stride()
    with full.inserting_before(output):
        output.args = ((*results_of(full), add_call(full, "result", spec(features), features, strides)),)

    weights = placeholders(shallow)[len(inputs) :]
    with shallow.inserting_after(placeholders(shallow)[len(inputs) - 1]):
        given = add_placeholder(shallow, INPUT, spec(features))
    _deep_features(shallow).replace_all_uses_with(given)
    drop_unused(shallow)
    kept = [position for position, weight in enumerate(weights) if weight.users]
    if 2 * len(kept) > len(weights):
        raise Ineligible("most of it lies outside its skip connections")
    for weight in weights:
        if not weight.users:
            shallow.erase_node(weight)
    guides = [at for at, each in enumerate(inputs) if _is_a_residual(each) and each is not latents]
    positions = inputs.index(latents), inputs.index(timestep), guides
    return Split(full, shallow, kept, functools.partial(answer, *positions, steps_per_full_step))


def _deep_features(graph: fx.Graph) -> Any:
    """What comes up from the depths to meet the outermost skip connection."""
    joins = [node.args[0] for node in calls(graph, "cat", "concat") if _joins_two_images(node)]
    if len(joins) < _FEWEST_SKIPS:
        raise Ineligible("it is not a UNet with skip connections")
    first, second = joins[-1]
    for deep, skip in ((first, second), (second, first)):
        if _descends_from(deep, _without_residual(skip)):
            return deep
    raise Ineligible("its last skip connection does not come straight from its first layers")


def _without_residual(skip: Any) -> Any:
    terms = two_operands(uncast(skip), "add")
    return uncast(next((own for own, added in terms if _is_a_residual(uncast(added))), skip))


def _is_a_residual(node: Any) -> bool:
    """An input that is only added to an image, as ControlNet's are."""
    readers = [each for user in node.users for each in (user.users if is_call(user, "cast") else [user])]
    is_added = bool(readers) and all(is_call(each, "add") for each in readers)
    return node.op == "placeholder" and not is_weight(node) and len(spec(node).shape) == 4 and is_added


def _joins_two_images(node: Any) -> bool:
    axis = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0)
    return bool(node.args) and len(node.args[0]) == 2 and len(spec(node).shape) == 4 and axis in (1, -3)


def _descends_from(node: fx.Node, ancestor: fx.Node) -> bool:
    descendants = {ancestor}
    for each in node.graph.nodes:
        if not descendants.isdisjoint(each.all_input_nodes):
            descendants.add(each)
    return node is not ancestor and node in descendants
