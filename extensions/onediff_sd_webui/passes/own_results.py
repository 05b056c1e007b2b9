"""Hands a new value to the model's code without a copy. A step in many blocks or pieces has hundreds of results."""

from typing import Any

from torch import fx

from ..graph.nodes import calls, is_call, replace


def skip_copies_of_results(graph: fx.Graph) -> None:
    for node in calls(graph, "result"):
        source = node.args[0]
        while is_call(source, "reshape", "permute") and len(source.users) == 1:
            source = source.args[0]
        if _allocates(source) and sum(not _allocates(user) for user in source.users) == 1:
            replace(node, "own_result", *node.args)


def _allocates(node: Any) -> bool:
    return bool(node.op == "call_function" and node.target.allocates)
