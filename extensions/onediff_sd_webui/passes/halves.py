"""Lets cond and uncond share all that comes before the text is first read, whenever their latents are equal.

The graph gets both ways, and `either` chooses between them on each call. SDXL gains nothing, because its pooled text
reaches the first block.
"""

from typing import Any

from torch import fx

from ..graph.nodes import LATENTS, TIMESTEP, Spec, add_call, input_for, is_call, is_weight, placeholders, spec
from ..graph.ops import Kind
from ..kernels.halves import either, first_half, halves_are_equal

_EVERYTHING = slice(None)


def share_halves(graph: fx.Graph) -> None:
    latents, timestep = input_for(graph, LATENTS), input_for(graph, TIMESTEP)
    if latents is None or len(spec(latents).shape) != 4 or not _has_halves(latents):
        return
    timesteps = [timestep] if timestep and spec(timestep).shape == spec(latents).shape[:1] else []
    twins = _twins(graph, {latents, *timesteps})
    shared: dict[Any, None] = {}
    for node in graph.nodes:
        if node in twins and any(source is latents or source in shared for source in node.all_input_nodes):
            shared[node] = None
    has_attention = any(is_call(node, "attention") for node in shared)
    # Less would not repay the check. Without a text, read here or beyond a graph break, there is no cond and uncond.
    reads_text = any(is_call(node, "attention") and node not in shared for node in graph.nodes)
    if has_attention and (reads_text or any(not node.users for node in placeholders(graph))):
        _add_half_way(graph, list(shared), twins, (latents, *timesteps))


def _twins(graph: fx.Graph, assumed: set[Any]) -> set[Any]:
    """The values whose halves are equal, if those of `assumed` are."""
    twins = set(assumed)
    common = {node for node in placeholders(graph) if is_weight(node) or spec(node).shape in ((), (1,))}
    for node in graph.nodes:
        sources = node.all_input_nodes
        if node.op != "call_function" or not all(source in twins or source in common for source in sources):
            continue
        if any(source in twins for source in sources):
            if _has_halves(node) and _treats_images_alike(node, twins):
                twins.add(node)
        elif is_call(node, "expand") and _has_halves(node) and _is_broadcast(node.args[0], node):
            twins.add(node)
        else:
            common.add(node)
    return twins


def _has_halves(node: Any) -> bool:
    shape = spec(node).shape if node.meta["spec"] else ()
    return bool(shape) and shape[0] > 0 and shape[0] % 2 == 0


def _is_broadcast(source: Any, node: Any) -> bool:
    return is_call(source, "number") or len(spec(source).shape) < len(spec(node).shape) or spec(source).shape[0] == 1


def _treats_images_alike(node: Any, twins: set[Any]) -> bool:
    """Whether the call, given the first half of each twin, yields the first half of its result."""
    shape, sources = spec(node).shape, node.all_input_nodes
    if is_call(node, "reshape"):
        return True
    own = [source for source in sources if source in twins]
    if any(spec(source).shape[0] != shape[0] for source in own):
        return False
    if node.target.kind is Kind.POINTWISE:
        return all(
            len(spec(source).shape) == len(shape) if source in twins else _is_broadcast(source, node)
            for source in sources
        )
    if is_call(node, "attention"):
        return own == sources and node.args[3] is None and all(len(spec(each).shape) == 4 for each in own)
    if is_call(node, "cat", "concat"):
        axis = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0)
        return own == sources and int(axis) % len(shape) != 0
    return own == list(node.args[:1]) and node.args.count(own[0]) == 1 and _leaves_the_first_axis_alone(node)


def _leaves_the_first_axis_alone(node: Any) -> bool:
    x, *rest = node.args
    rank = len(spec(x).shape)
    if is_call(node, "getitem"):
        first, *others = rest[0] if isinstance(rest[0], tuple) and rest[0] else (rest[0],)
        if first is ...:
            return all(each is None for each in others)
        return bool(first == _EVERYTHING) and all(each is None or isinstance(each, slice) for each in others)
    if is_call(node, "slice"):  # the first axis has kept its length, so all of it is there
        return True
    if is_call(node, "permute"):
        return bool(rest[0][0] == 0)
    if is_call(node, "layer_norm"):
        return len(rest[0]) < rank
    if is_call(node, "linear", "conv2d"):
        return rank >= (2 if is_call(node, "linear") else 4)
    return is_call(node, "cast", "group_norm")


def _halved(node: Any) -> Spec:
    shape = spec(node).shape
    return spec(node)._replace(shape=(shape[0] // 2, *shape[1:]))


def _add_half_way(graph: fx.Graph, shared: list[Any], twins: set[Any], assumed: tuple[Any, ...]) -> None:
    nodes, inside, halves = list(graph.nodes), set(shared), {}
    readers = {node: [user for user in node.users if user not in inside] for node in shared}
    with graph.inserting_before(shared[0]):
        are_equal = add_call(graph, halves_are_equal, None, *assumed)

    def half_of(source: fx.Node) -> fx.Node:
        if source in twins and source not in halves:
            halves[source] = add_call(graph, first_half, _halved(source), source)
        return halves.get(source, source)

    def repeat(node: Any) -> None:
        args: Any = fx.node.map_arg(node.args, half_of)
        kwargs: Any = fx.node.map_arg(node.kwargs, half_of)
        args = (args[0], _halved(node).shape) if is_call(node, "reshape") else args
        halves[node] = add_call(graph, node.target, _halved(node), *args, **kwargs)

    # In long runs, since Inductor fuses neighbours, and a kernel that held both ways would always compute both.
    pending: list[Any] = []
    for node in nodes:
        if node in inside:
            pending.append(node)
        elif any(source in pending for source in node.all_input_nodes):
            with graph.inserting_before(node):
                for each in pending:
                    repeat(each)
                for each in filter(readers.get, pending):
                    chosen = add_call(graph, either, spec(each), are_equal, halves[each], each)
                    for reader in readers[each]:
                        reader.replace_input_with(each, chosen)
            pending = []
