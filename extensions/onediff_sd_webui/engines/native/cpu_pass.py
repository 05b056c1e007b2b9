"""Puts a CPU's work onto our C++ kernels, each with the norm, gate or sum beside it."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from ...graph.nodes import add_call, add_permute, bypass, calls, is_call, replace, spec
from ...graph.ops import Op
from ...kernels.cpp.launches import WEIGHT_FORMATS, Cpp
from ...kernels.declared.attention import native_attention
from ...kernels.declared.convolution import native_conv
from ...kernels.declared.linear import native_linear
from ...kernels.declared.norm_table import native_norm_table, native_normalise
from ...kernels.declared.tokens import Norm, joined_norms
from ...passes.declared import use_patterns
from ...passes.host_calls import can_read_at, fuse, insertion_point
from ...passes.onednn import is_large
from ...passes.patterns import (
    added_to,
    doubled_image,
    geglu_input,
    is_cpu_fp32,
    is_plain_attention,
    is_plain_conv,
    is_plain_linear,
    sole_user,
    widens,
)
from ...passes.tokens import use_token_kernels
from ...passes.widening import as_stored, read_weights_as_stored, widen_layers

_THINNEST = 16
_TO_PIXELS, _TO_CHANNELS = (0, 2, 3, 1), (0, 3, 1, 2)


def use_cpp_kernels(graph: fx.Graph, widened: Collection[torch.dtype] = ()) -> None:
    """`widened`: the half dtypes that are computed in fp32."""
    widen_layers(graph, widened)
    use_patterns(graph, Cpp)
    use_token_kernels(graph)
    for node in calls(graph, "group_norm"):
        if is_cpu_fp32(node) and len(spec(node).shape) == 4:
            _group_norm(graph, node)
    for node in calls(graph, "conv2d"):
        if is_plain_conv(node) and node.args[3] == (1, 1):
            _convolution(graph, node)
    for node in calls(graph, "mul"):
        linear = geglu_input(node)
        if is_call(linear, "linear") and is_plain_linear(linear):
            fuse(node, native_linear, *linear.args, True, None)
    for node in calls(graph, "linear"):
        if is_plain_linear(node) and not _is_quicker_on_onednn(node):
            _replace_with_its_sum(node, native_linear, *node.args, False)
    for node in calls(graph, "layer_norm"):
        x, shape, weight, bias, eps = node.args
        if is_cpu_fp32(node) and len(shape) == 1:
            replace(node, joined_norms, (tuple(Norm(x, eps, True, weight, bias)),), -1)
    read_weights_as_stored(graph, native_linear.name, native_conv.name)


@native_attention.stands_for("attention")
def _plain_attention(node: Any) -> tuple[Any, ...] | None:
    is_plain = is_cpu_fp32(node) and is_plain_attention(node) and spec(node.args[0]).shape[:3] == spec(node).shape[:3]
    return (*node.args[:3], node.args[5]) if is_plain else None


def _is_quicker_on_onednn(node: Any) -> bool:
    """A few rows do not repay packing the weight, and a few outputs leave most of a panel empty."""
    outputs = spec(node.args[1]).shape[0]
    is_thin = min(outputs, math.prod(spec(node).shape) // outputs) < _THINNEST
    return is_thin and is_large(node) and not widens(node.args[1], WEIGHT_FORMATS)


def _group_norm(graph: fx.Graph, node: Any) -> None:
    batch, channels = spec(node).shape[:2]
    with graph.inserting_before(node):
        table = add_call(graph, native_norm_table, spec(node)._replace(shape=(batch, 3, channels)), *node.args)
    silu = sole_user(node, "silu")
    if not (silu and fuse(silu, native_normalise, node.args[0], table, True)):
        replace(node, native_normalise, node.args[0], table, False)


def _replace_with_its_sum(node: Any, op: Op, *args: Any) -> None:
    """The op's last argument is an addend, or None."""
    total, addend = added_to(node)
    if addend is None or not fuse(total, op, *args, addend):
        replace(node, op, *args, None)


def _convolution(graph: fx.Graph, node: Any) -> None:
    x, weight, bias, _, (padding, _), _, _ = node.args
    window = spec(weight).shape[2:]
    if window == (3, 3):
        small = doubled_image(node)
        takes_the_norm_in = is_call(x, "native_normalise") and can_read_at(node, x.args)
        x, table, then_silu = x.args if takes_the_norm_in else (small or x, None, False)
        _replace_with_its_sum(node, native_conv, x, weight, bias, padding, table, then_silu, small is not None)
    elif window == (1, 1) and padding == 0 and not _is_quicker_on_onednn(node):
        _as_linear(graph, node)


def _as_linear(graph: fx.Graph, node: Any) -> None:
    (x, weight, bias, *_), (last, addend) = node.args, added_to(node)
    before = insertion_point(last, x, weight, bias, addend)
    if before is None or (addend is not None and len(spec(addend).shape) != 4):
        before, last, addend = node, node, None
    sides, weight = spec(weight).shape[:2], as_stored(weight, before)
    with graph.inserting_before(before):
        matrix = add_call(graph, "reshape", spec(weight)._replace(shape=sides), weight, sides)
        pixels, added = (each and add_permute(graph, each, _TO_PIXELS) for each in (x, addend))
        result = spec(pixels)._replace(shape=(*spec(pixels).shape[:3], sides[0]))
        matmul = add_call(graph, native_linear, result, pixels, matrix, bias, False, added)
        image = add_permute(graph, matmul, _TO_CHANNELS)
    bypass(last, image)
