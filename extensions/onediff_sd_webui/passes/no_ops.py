"""Drops casts, copies, dropouts, reshapes and arithmetic that change no value."""

from typing import Any

from torch import fx

from ..graph.nodes import bypass, calls, is_call, spec
from .host_calls import fetch_behind
from .patterns import widens


def drop_no_ops(graph: fx.Graph) -> None:
    for node in calls(graph, "cast", "reshape", "permute", "expand", "mul", "div"):
        if not node.args or not isinstance(node.args[0], fx.Node):
            continue
        source: Any = node.args[0]
        if _can_skip(node, source):
            source = source.args[0]
            node.update_arg(0, source)
        if spec(node) == spec(source) and _keeps_values(node):
            bypass(node, source)


def _can_skip(node: Any, source: Any) -> bool:
    if is_call(node, "cast"):
        return widens(source) and not fetch_behind(source.args[0])
    return is_call(node, "reshape") and is_call(source, "reshape")


def _keeps_values(node: Any) -> bool:
    if is_call(node, "permute"):
        return list(node.args[1]) == sorted(node.args[1])
    if is_call(node, "mul", "div"):  # a copy of a fetched weight may outlive its release
        return node.args[1:] == (1,) and not node.kwargs and not fetch_behind(node.args[0])
    return True
