"""Keeps a fusion from reading a fetched weight after the host has released it.

A fused call usually stands where the last of its parts stood, which may be behind the release of an earlier part's
weight. Any call of the host's may be such a release, and any of their results may be such a weight.
"""

from collections.abc import Iterator
from typing import Any

from torch import fx

from ..graph.nodes import Ineligible, add_call, bypass, calls_host, is_call, op_of, spec
from ..graph.ops import Kind, Op


def host_calls_in(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if calls_host(node)]


def fuse(last: fx.Node, op: Op, /, *args: Any) -> fx.Node | None:
    """Put a call that yields the value of `last` in its place, or before a release. None if neither is possible."""
    point = insertion_point(last, *args)
    if point is None:
        return None
    with last.graph.inserting_before(point):
        fused = add_call(last.graph, op, last.meta["spec"], *args)
    bypass(last, fused)
    return fused


def can_read_at(node: fx.Node, *values: Any) -> bool:
    """Whether these values, which the graph reads at this node or earlier, are still there for it."""
    return insertion_point(node, *values) is node


def insertion_point(last: fx.Node, *values: Any) -> fx.Node | None:
    """The latest node up to `last` before which all these values exist and none may have been released."""
    given: list[fx.Node] = []
    fx.node.map_arg(values, given.append)
    unread = {fetch for fetch in map(fetch_behind, given) if fetch}.difference(_fetches_read_by(last))
    node = point = last
    has_passed_a_value = False
    while unread:
        node = node.prev
        unread.difference_update((node, *_fetches_read_by(node)))
        has_passed_a_value |= node in given
        if unread and calls_host(node):
            if has_passed_a_value:
                return None
            point = node
    return point


def last_reads(graph: fx.Graph) -> dict[fx.Node, int]:
    """For each result of the host's, how many of the host's calls come before the last call that reads it."""
    found: dict[fx.Node, int] = {}
    host_calls = 0
    for node in graph.nodes:
        host_calls += calls_host(node)
        if host_calls:
            found.update(dict.fromkeys(_fetches_read_by(node), host_calls))
    return found


def refuse_later_reads(graph: fx.Graph, before: dict[fx.Node, int]) -> None:
    """`before` is from `last_reads`. Verification could miss this fault, since a released buffer is reused later."""
    if any(position > before.get(fetch, position) for fetch, position in last_reads(graph).items()):
        raise Ineligible("its rewritten graph would read a weight after the host has released it")


def _fetches_read_by(node: fx.Node) -> Iterator[fx.Node]:
    if not calls_host(node) and not _may_be_a_view(node):
        yield from filter(None, map(fetch_behind, node.all_input_nodes))


def fetch_behind(node: fx.Node) -> fx.Node | None:
    """The call of the host's whose result this is, or may be a view of."""
    while _may_be_a_view(node):
        node = node.all_input_nodes[0]
    return node if calls_host(node) else None


def _may_be_a_view(node: fx.Node) -> bool:
    op = op_of(node)
    if op is None or not (op.kind is Kind.LAYOUT or op.__name__ == "getitem") or not node.all_input_nodes:
        return False
    return spec(node) == spec(node.args[0]) if is_call(node, "cast") else not is_call(node, "result")
