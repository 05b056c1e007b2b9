"""Makes inputs of the numbers that change between recordings, so that a slider's every value has the same graph.

That works where only pointwise ops and fills use the number. Each new value is still recorded.
"""

import hashlib
from typing import Any

import torch
from torch import Tensor, fx

from .nodes import INPUT, Spec, add_call, add_placeholder, inputs_of, op_of, placeholders, spec
from .ops import Kind, Op

# Beside the pointwise ops. In the first, no number decides a shape; in the second, no float does.
_ARITHMETIC = frozenset({"tensor", "scalar_tensor", "pow", "rpow"})
_FILLING = frozenset({"full", "full_like", "new_full", "with_item", "addmm", "baddbmm"})
Numbers = dict[str, list[Any]]  # for each sequence of calls: its latest numbers, with None for those that have changed


def free_types(op: Op | None) -> tuple[type, ...]:
    """The types of number that flow only into this op's arithmetic."""
    if op is not None and (op.kind is Kind.POINTWISE or op.__name__ in _ARITHMETIC):
        return float, int
    return (float,) if op is not None and op.__name__ in _FILLING else ()


def lift_numbers(graph: fx.Graph, seen: Numbers) -> list[Tensor]:
    """Returns the values of the inputs that it adds after the others, and brings `seen` up to date."""
    now = {node: found for node in graph.nodes if (found := _numbers_of(node))}
    if not now:
        return []
    values = [each for found in now.values() for each in found]
    outline = str([(node.target, node.meta.get("spec"), len(now.get(node, ()))) for node in graph.nodes if op_of(node)])
    key = hashlib.sha256(outline.encode()).hexdigest()[:16]
    before = seen[key] if len(seen.get(key, ())) == len(values) else values
    seen[key] = [value if value == old else None for value, old in zip(values, before, strict=True)]
    constants, lifted = iter(seen[key]), list[Tensor]()
    for node in now:

        def lift(value: Any, node: Any = node) -> Any:
            if type(value) not in free_types(node.target) or next(constants) is not None:
                return value
            # So that a strength of 1 has the graph of 0.5.
            is_real = type(value) is float or _has_real_operand(node)
            lifted.append(torch.tensor(value, dtype=torch.float64 if is_real else torch.int64, device="cpu"))
            return _add_number(graph, node, Spec.of(lifted[-1]))

        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), lift)
    return lifted


def _numbers_of(node: Any) -> list[Any]:
    types, found = free_types(op_of(node)), list[Any]()
    if types:
        fx.node.map_aggregate((node.args, node.kwargs), lambda each: found.append(each) if type(each) in types else 0)
    return found


def _has_real_operand(node: Any) -> bool:
    takes_reals = node.target.__name__ in ("add", "sub", "rsub", "mul", "div", "rdiv", "true_divide", "lerp")
    return takes_reals and any(
        each.meta["spec"] and spec(each).dtype.is_floating_point for each in node.all_input_nodes
    )


def _add_number(graph: fx.Graph, reader: fx.Node, held: Spec) -> fx.Node:
    position = len(inputs_of(graph))
    sources = placeholders(graph)
    with graph.inserting_after(sources[position - 1]) if position else graph.inserting_before(next(iter(graph.nodes))):
        source = add_placeholder(graph, INPUT, held)
    with graph.inserting_before(reader):
        return add_call(graph, "number", None, source)
