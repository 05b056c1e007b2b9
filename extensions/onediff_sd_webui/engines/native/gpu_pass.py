"""Fuses the work between a GPU's matmuls, and keeps its images channels-last unless that layout loses.

Only `native` can keep that layout, since torch's GroupNorm undoes it.
"""

import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx

from ...graph.nodes import add_call, add_permute, bypass, calls, drop_unused, is_call, replace, spec
from ...kernels.channels_last import to_channels_last
from ...kernels.cuda.launches import Cuda
from ...kernels.declared.group_norm import biased_group_norm, joined_group_norm
from ...kernels.declared.rows import biased_sum, summed_layer_norm
from ...kernels.declared.tokens import GELU, TANH_GELU, Term, joined_terms
from ...kernels.upsampling import channels_last_folded_filters
from ...passes.declared import use_patterns
from ...passes.host_calls import can_read_at, fuse
from ...passes.patterns import geglu_input, sole_user
from ...passes.tokens import use_token_kernels

_TO_PIXELS, _TO_CHANNELS = (0, 2, 3, 1), (0, 3, 1, 2)
_GROUP_NORMS = ("group_norm", "wide_group_norm")


def use_cuda_kernels(graph: fx.Graph, in_hosts_layout: Collection[torch.dtype] = ()) -> None:
    """`in_hosts_layout`: the dtypes whose images must not be turned channels-last."""
    use_patterns(graph, Cuda)
    use_token_kernels(graph)
    drop_unused(graph)
    _rewrite_each(graph, _lone_gelu, "joined_terms")
    # One layout for the whole graph, or a norm in fp32 would reorder what the convolutions around it leave alone.
    deciding = [*calls(graph, "conv2d", "upsampled_conv")] or calls(graph, *_GROUP_NORMS)
    if not any(spec(node).dtype in in_hosts_layout for node in deciding):
        _rewrite_each(graph, _sum, "add_biased")
        _rewrite_each(graph, _convolution, "conv2d")
        _rewrite_each(graph, _upsampled_convolution, "upsampled_conv")
        _rewrite_each(graph, _group_norm, *_GROUP_NORMS)
    _rewrite_each(graph, _layer_norm, "layer_norm")
    _rewrite_each(graph, _geglu, "mul")


def _rewrite_each(graph: fx.Graph, rewrite: Callable[[fx.Graph, Any], None], *names: str) -> None:
    for node in filter(_suits, calls(graph, *names)):
        rewrite(graph, node)
    drop_unused(graph)


def _suits(node: Any) -> bool:
    shape, dtype, device = spec(node)
    return device.type == "cuda" and dtype in (torch.float16, torch.bfloat16, torch.float32) and math.prod(shape) > 0


def _lone_gelu(_graph: fx.Graph, node: Any) -> None:
    """With nothing to fuse, torch's own launch costs less Python."""
    first, *others = (Term(*part) for part in node.args[0])
    if not others and first == Term(first.x, TANH_GELU):
        replace(node, "gelu", first.x, "tanh")


def _sum(_graph: fx.Graph, node: Any) -> None:
    if spec(node.args[2]) == spec(node):
        replace(node, biased_sum, *node.args)


def _channels_last(graph: fx.Graph, node: Any, position: int) -> None:
    with graph.inserting_before(node):
        node.update_arg(position, add_call(graph, to_channels_last, spec(node.args[position]), node.args[position]))


def _convolution(graph: fx.Graph, node: Any) -> None:
    _, weight, bias, *steps = node.args
    if len(spec(node).shape) != 4:
        return
    if spec(weight).shape[2:] == (1, 1) and steps == [(1, 1), (0, 0), (1, 1), 1]:
        _as_linear(graph, node)
        return
    _channels_last(graph, node, 0)
    _channels_last(graph, node, 1)
    if bias is not None:  # which cuDNN leaves to a pass of torch's, and a norm may take in
        with graph.inserting_before(node):
            plain = add_call(graph, "conv2d", spec(node), *node.args[:2], None, *steps)
        replace(node, biased_sum, plain, bias, None)


def _as_linear(graph: fx.Graph, node: Any) -> None:
    """cuBLAS adds the bias on the way."""

    def reshaped(value: Any, *shape: int) -> fx.Node:
        return add_call(graph, "reshape", spec(value)._replace(shape=shape), value, shape)

    (x, weight, bias, *_), (batch, outputs, height, width) = node.args, spec(node).shape
    inputs = spec(x).shape[1]
    _channels_last(graph, node, 0)
    with graph.inserting_before(node):
        tokens = reshaped(add_permute(graph, node.args[0], _TO_PIXELS), batch, height * width, inputs)
        result = spec(node)._replace(shape=(batch, height * width, outputs))
        matmul = add_call(graph, "linear", result, tokens, reshaped(weight, outputs, inputs), bias)
        pixels = reshaped(matmul, batch, height, width, outputs)
    replace(node, "permute", pixels, _TO_CHANNELS)


def _upsampled_convolution(graph: fx.Graph, node: Any) -> None:
    _channels_last(graph, node, 0)
    if is_call(node.args[2], "folded_filters"):
        replace(node.args[2], channels_last_folded_filters, node.args[1])


def _group_norm(graph: fx.Graph, node: Any) -> None:
    x, *norm = node.args
    if len(spec(node).shape) != 4 or None in norm:
        return
    silu = sole_user(node, "silu")
    norm.append(silu is not None)
    if _is_a_skips_join(x) and _can_take_in(node, x):
        _with_second_result(node, silu or node, x, joined_group_norm, *x.args[0], *norm)
        return
    adds_the_timestep = is_call(x, "add_biased") and spec(x.args[2]).shape == (*spec(x).shape[:2], 1, 1)
    adds_only_a_bias = is_call(x, "biased_sum") and x.args[2] is None
    takes_the_sum_in = len(x.users) == 1 and (adds_the_timestep or adds_only_a_bias) and can_read_at(node, x.args)
    x, bias, shift = x.args if takes_the_sum_in else (x, None, None)
    with graph.inserting_before(node):  # and not before the SiLU, since the norm's weights may be released by then
        normal = add_call(graph, biased_group_norm, spec(node), x, bias, shift, *norm)
    bypass(silu or node, normal)


def _is_a_skips_join(node: Any) -> bool:
    if not is_call(node, "cat", "concat") or not node.args or len(node.args[0]) != 2:
        return False
    axis = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0)
    return axis == 1 and all(spec(each)[1:] == spec(node)[1:] and len(spec(each).shape) == 4 for each in node.args[0])


def _layer_norm(graph: fx.Graph, node: Any) -> None:
    x, shape, *norm = node.args
    if len(shape) != 1 or None in norm:
        return
    is_sum = is_call(x, "add") and len(x.args) == 2 and not x.kwargs
    if is_sum and all(isinstance(each, fx.Node) and spec(each) == spec(x) for each in x.args) and _can_take_in(node, x):
        _with_second_result(node, node, x, summed_layer_norm, *x.args, *norm)
    else:
        _with_second_result(node, node, None, summed_layer_norm, x, None, *norm)


def _can_take_in(node: fx.Node, value: fx.Node) -> bool:
    """Whether `node` is the first to read `value`, and could compute it too."""
    reader = value.next
    while reader not in value.users:
        reader = reader.next
    return reader is node and can_read_at(node, value.args)


def _with_second_result(before: fx.Node, first: fx.Node, second: fx.Node | None, op: Any, *args: Any) -> None:
    graph = before.graph
    with graph.inserting_before(before):
        both = add_call(graph, op, None, *args)
        results = [
            (each, add_call(graph, "item", spec(each), both, at)) for at, each in enumerate((first, second)) if each
        ]
    for old, new in results:
        bypass(old, new)


def _geglu(_graph: fx.Graph, node: Any) -> None:
    if geglu_input(node) is not None:
        value, activated = node.args
        fuse(node, joined_terms, (tuple(Term(activated.args[0], GELU, value)),), -1)
