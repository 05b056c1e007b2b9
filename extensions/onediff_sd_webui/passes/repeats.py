"""Computes each repeated call once: every ResBlock's SiLU of the timestep, or autocast's casts for Q, K and V."""

from torch import fx

from ..graph.nodes import bypass, calls_host, is_call


def merge_repeats(graph: fx.Graph) -> None:
    first: dict[str, fx.Node] = {}
    for node in list(graph.nodes):
        # Equal results must not share memory.
        if node.op == "call_function" and not (is_call(node, "result") or calls_host(node)):
            # As text, because 1, 1.0 and True are equal but give different dtypes, and slices have no hash.
            twin = first.setdefault(repr((node.target, node.args, node.kwargs)), node)
            if twin is not node:
                bypass(node, twin)
