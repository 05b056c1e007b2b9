"""Questions that several passes ask about a node."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from ..graph.nodes import Spec, calls, is_call, spec
from .host_calls import can_read_at

_PRECISIONS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def is_cpu_fp32(node: Any) -> bool:
    """Whether the call reads and yields only fp32 tensors on the CPU, none of them empty."""
    specs = [spec(each) for each in (node, *node.all_input_nodes)]
    return all(each.dtype == torch.float32 and each.device.type == "cpu" and math.prod(each.shape) for each in specs)


def is_plain_conv(node: Any) -> bool:
    """A batched fp32 convolution on the CPU, with no dilation or groups, and the same steps along both axes."""
    _, _, _, stride, padding, dilation, groups = node.args
    return (
        is_cpu_fp32(node)
        and len(spec(node).shape) == 4
        and (dilation, groups) == ((1, 1), 1)
        and not isinstance(padding, str)
        and stride[0] == stride[1]
        and padding[0] == padding[1]
    )


def is_plain_linear(node: Any) -> bool:
    x, weight, bias = node.args
    return (
        is_cpu_fp32(node)
        and len(spec(x).shape) >= 2
        and len(spec(weight).shape) == 2
        and (bias is None or spec(bias).shape == spec(weight).shape[:1])
    )


def sole_user(node: Any, *names: str) -> Any:
    """The only call that reads `node`, if it is one of these ops."""
    users = list(node.users)
    return users[0] if len(users) == 1 and is_call(users[0], *names) else None


def added_to(node: Any) -> tuple[Any, Any]:
    """The sum that alone reads `node` and has its shape, and the other term. Or else `node` itself, and None."""
    total = sole_user(node, "add")
    if total is not None and len(total.args) == 2 and not total.kwargs and spec(total) == spec(node):
        other = total.args[total.args[0] is node]
        if isinstance(other, fx.Node) and other is not node and spec(other)[1:] == spec(node)[1:]:
            return total, other
    return node, None


def is_nearest(node: Any) -> bool:
    return is_call(node, "interpolate") and len(node.args) == 1 and node.kwargs.get("mode", "nearest") == "nearest"


def doubled_image(conv: Any) -> Any:
    """For a 3x3 convolution that keeps the size of `interpolate(x, scale_factor=2)`: x. Or else None."""
    source, weight, _, *steps = conv.args
    if not is_nearest(source) or steps != [(1, 1), (1, 1), (1, 1), 1] or spec(weight).shape[2:] != (3, 3):
        return None
    before, after = spec(source.args[0]), spec(source)
    is_double = len(before.shape) == 4 and after.shape[2:] == tuple(2 * side for side in before.shape[2:])
    is_exact = source.kwargs.get("scale_factor") in (None, 2, (2, 2), [2, 2])  # 2.01 gives that size too
    is_doubled = is_double and is_exact and before.dtype == after.dtype
    return source.args[0] if is_doubled and can_read_at(conv, source.args[0]) else None


def geglu_input(product: Any) -> Any:
    """The `x` in `value, gate = x.chunk(2, -1); value * gelu(gate)`, or None."""
    if not is_call(product, "mul") or len(product.args) != 2 or not is_call(product.args[1], "gelu"):
        return None
    value, (gate, approximate) = product.args[0], product.args[1].args
    if approximate != "none" or not (is_call(value, "item") and is_call(gate, "item")):
        return None
    halves = value.args[0]
    if (value.args, gate.args) != ((halves, 0), (halves, 1)) or not (is_call(halves, "chunk") and halves.args):
        return None
    *rows, width = spec(product).shape
    whole = halves.args[0]
    return whole if spec(whole).shape == (*rows, 2 * width) and spec(value) == spec(gate) == spec(product) else None


def is_plain_attention(node: Any) -> bool:
    """With no mask, and with heads in all three."""
    q, k, v, mask, causal, _ = node.args
    return mask is None and not causal and all(len(spec(each).shape) == 4 for each in (q, k, v))


def widens(node: Any, narrow: Collection[torch.dtype] = (torch.float16, torch.bfloat16)) -> bool:
    if not is_call(node, "cast"):
        return False
    before, after = spec(node.args[0]), spec(node)
    return before.dtype in narrow and after.dtype == torch.float32 and before.device == after.device


def computed_from(graph: fx.Graph, source: fx.Node | None) -> set[Any]:
    found = {source}
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def shared_by_halves(graph: fx.Graph) -> set[Any]:
    """All that leads to a value which cond and uncond may share. Its two ways must agree within rounding."""
    found = set(calls(graph, "either"))
    for node in reversed(graph.nodes):
        if node in found:
            found.update(node.all_input_nodes)
    return found


def is_a_transformers_block(graph: fx.Graph) -> bool:
    return any(calls(graph, "attention", "fused_attention", "ordered_attention", "host_attention")) and not any(
        calls(graph, "group_norm", "wide_group_norm", "conv2d")
    )


def two_operands(node: Any, *names: str) -> list[tuple[Any, Any]]:
    """In both orders, if it is a plain call of one of these ops on two tensors."""
    if not is_call(node, *names) or len(node.args) != 2 or node.kwargs:
        return []
    are_tensors = all(isinstance(each, fx.Node) and each.meta["spec"] for each in node.args)
    return [tuple(node.args), tuple(node.args[::-1])] if are_tensors else []


def uncast(node: Any) -> Any:
    """Before any casts that only change its precision."""
    while is_call(node, "cast") and spec(node).device == spec(node.args[0]).device:
        if not all(spec(each).dtype in _PRECISIONS for each in (node, node.args[0])):
            break
        node = node.args[0]
    return node


def ending_as(node: Any, wanted: Spec) -> Any:
    """The first with this spec among `node` and the reshapes and changes of precision that alone follow it."""
    while node is not None and spec(node) != wanted:
        node = sole_user(node, "reshape", "cast")
        node = None if is_call(node, "cast") and uncast(node) is node else node
    return node
