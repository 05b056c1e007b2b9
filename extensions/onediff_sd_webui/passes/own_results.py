"""Hands a new value to the model's code without a copy. A step in many blocks or pieces has hundreds of results."""

from typing import Any

from torch import fx

from ..graph.nodes import calls, is_call, replace, spec


def skip_copies_of_results(graph: fx.Graph) -> None:
    for node in calls(graph, "result"):
        source = node.args[0]
        while is_call(source, "reshape", "permute") and len(source.users) == 1:
            source = source.args[0]
        is_alone = _allocates(source) and sum(not _allocates(user) for user in source.users) == 1
        if is_alone or (is_call(source, "getitem") and _is_cut_in_two(source.args[0])):
            replace(node, "own_result", *node.args)


def _is_cut_in_two(whole: Any) -> bool:
    """Into `[:, :n]` and `[:, n:]`, each of which is one result: a transformer's text and its image."""
    halves = [user for user in whole.users if is_call(user, "getitem") and len(user.users) == 1]
    if not _allocates(whole) or len(whole.users) != 2 or len(halves) != 2 or len(spec(whole).shape) < 2:
        return False
    length = (*spec(halves[0]).shape, 0, 0)[1]
    return [each.args[1] for each in halves] == [(slice(None), slice(length)), (slice(None), slice(length, None))]


def _allocates(node: Any) -> bool:
    return bool(node.op == "call_function" and node.target.allocates)
