"""Gives norms half precision where the model widens their input and narrows their result again.

Each still adds up in fp32, so this saves only traffic: four passes over memory, of five.
"""

from typing import Any

from torch import fx

from ..graph.nodes import add_call, bypass, calls, is_call, spec
from ..kernels.gpu import wide_group_norm
from .host_calls import can_read_at
from .patterns import is_nearest, widens


def narrow_norms(graph: fx.Graph) -> None:
    for node in calls(graph, "group_norm", "layer_norm", "interpolate"):
        if (is_call(node, "interpolate") and not is_nearest(node)) or not all(map(widens, node.all_input_nodes)):
            continue
        narrow = spec(node)._replace(dtype=spec(node.args[0].args[0]).dtype)
        args: Any = fx.node.map_arg(node.args, lambda cast: cast.all_input_nodes[0])
        are_narrow = all(spec(cast.args[0]).dtype == narrow.dtype for cast in node.all_input_nodes)
        if are_narrow and _ends_as(node, narrow) and can_read_at(node, args):
            with graph.inserting_before(node):
                op = wide_group_norm if is_call(node, "group_norm") else node.target
                _redirect(node, add_call(graph, op, narrow, *args, **node.kwargs))


def _ends_as(node: Any, narrow: Any) -> bool:
    return all(
        spec(user)[1:] == narrow[1:]
        if is_call(user, "cast")
        else is_call(user, "silu", "permute", "reshape") and _ends_as(user, narrow)
        for user in node.users
    )


def _redirect(wide: Any, narrow: fx.Node) -> None:
    for user in list(wide.users):
        if is_call(user, "cast"):
            bypass(user, narrow)
        else:
            with wide.graph.inserting_before(user):
                result = spec(user)._replace(dtype=spec(narrow).dtype)
                _redirect(user, add_call(wide.graph, user.target, result, narrow, *user.args[1:]))
