"""A host that lends each layer its weights for the length of its call, and then overwrites them."""

import torch

from onediff_sd_webui.graph.nodes import add_call, calls, is_weight, spec
from onediff_sd_webui.graph.ops import Kind, define

events = []


@define(Kind.HOST)
def fetch_for_a_test(layer, *weights):
    events.append(("fetch", layer))
    return tuple(each.clone() for each in weights)


@define(Kind.HOST)
def release_for_a_test(layer, fetched):
    events.append(("release", layer))
    for each in fetched:
        each.fill_(torch.nan)


def fetch_each_weight(graph):
    """Returns the events that one run must give."""
    layers = [
        node
        for node in calls(graph, "linear", "conv2d", "group_norm", "layer_norm", "rms_norm")
        if any(map(is_weight, node.all_input_nodes))
    ]
    for number, layer in enumerate(layers):
        fetch_around(layer, layer, number)
    return [(event, number) for number in range(len(layers)) for event in ("fetch", "release")]


def fetch_around(first, last, number=0):
    """The weights that `first` reads are released right after `last`."""
    graph, weights = first.graph, list(filter(is_weight, first.all_input_nodes))
    with graph.inserting_before(first):
        fetched = add_call(graph, fetch_for_a_test, None, number, *weights)
        for position, weight in enumerate(weights):
            first.replace_input_with(weight, add_call(graph, "item", spec(weight), fetched, position))
    with graph.inserting_after(last):
        release = add_call(graph, release_for_a_test, None, number, fetched)
    output = next(iter(reversed(graph.nodes)))
    output.args = ((*output.args[0], release),)  # so that it counts as used
