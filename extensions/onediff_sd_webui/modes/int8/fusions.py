"""On a GPU, rounding joins the norm or activation before it, and scaling joins the gate and residual after it."""

from typing import Any

from torch import fx

from ...graph.nodes import calls, drop_unused, is_call, spec
from ...kernels.declared.int8 import ScaledTerm, int8_finish, int8_rows
from ...kernels.declared.tokens import GELU, NO_ACTIVATION, TANH_GELU, Norm, Term
from ...passes.host_calls import can_read_at, fuse
from ...passes.patterns import two_operands


def fuse_around_matmuls(graph: fx.Graph) -> None:
    for node in calls(graph, int8_rows.name):
        _take_in_what_precedes(node)
    drop_unused(graph)
    for node in calls(graph, "joined_terms", "gelu", "add"):
        _finish_with(node)


def _take_in_what_precedes(node: Any) -> None:
    dtype, ((x,),), _, *rounding = node.args
    if len(x.users) > 1 or len(spec(x).shape) > 3:
        return
    terms, after = _terms_of(x), None
    if is_call(x, "joined_norms") and len(x.args[0]) == 1:
        norm = Norm(*x.args[0][0])
        if norm.eps is not None and norm.matrices is None:
            terms, after = [Term(norm.x)], tuple(norm[1:])
    if not 1 <= len(terms) <= 2:
        return
    for parts in ([_with_its_scaling(each) or each for each in terms], terms):
        if can_read_at(node, parts, after):
            node.args = dtype, tuple(map(tuple, parts)), after, *rounding
            return


def _finish_with(node: Any) -> None:
    if len(terms := _terms_of(node)) == 1:
        choices = terms
    else:
        choices = [Term(x, addend=other) for x, other in two_operands(node, "add") if spec(other) == spec(node)]
    for term in choices:
        scaled = spec(term.x) == spec(node) and len(spec(node).shape) <= 3 and _with_its_scaling(term)
        if scaled and fuse(node, int8_finish, spec(node).dtype, tuple(scaled)):
            return


def _terms_of(node: Any) -> list[Term]:
    """Those that it puts side by side."""
    if is_call(node, "gelu"):
        return [Term(node.args[0], TANH_GELU if node.args[1] == "tanh" else GELU)]
    if is_call(node, "joined_terms") and (len(node.args[0]) == 1 or node.args[1] in (-1, len(spec(node).shape) - 1)):
        return [Term(*each) for each in node.args[0]]
    return []


def _with_its_scaling(term: Term) -> ScaledTerm | None:
    """If it alone reads a matmul's result."""
    if not is_call(term.x, int8_finish.name) or len(term.x.users) > 1:
        return None
    scaled = ScaledTerm(*term.x.args[1])
    is_plain = (scaled.activation, scaled.factor, scaled.addend) == (NO_ACTIVATION, None, None)
    return scaled._replace(activation=term.activation, factor=term.factor, addend=term.addend) if is_plain else None
