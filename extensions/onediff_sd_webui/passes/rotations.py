"""Recognises a rotary embedding of neighbouring pairs, however a model spells it. One of halves is not fused."""

import math
from typing import Any

import torch
from torch import Tensor, fx

from ..graph.nodes import add_call, calls, is_call, spec
from ..kernels.declared.tokens import Norm, joined_norms
from .host_calls import can_read_at, fuse
from .patterns import ending_as, two_operands, uncast

_VIEWS = ("reshape", "permute", "getitem", "select", "slice", "unbind", "chunk", "item")
_Entry = tuple[Any, int]  # a table, and its sign
# x; the matrices' entries or columns; the sign of the second entry; and the shape of x with its heads apart.
_Match = tuple[Any, list[Any], int, tuple[int, ...]]


def recognise_rotations(graph: fx.Graph) -> None:
    for node in calls(graph, "add", "stack", "with_item", "view_as_real"):
        if not spec(node).shape or not spec(node).dtype.is_floating_point:
            continue
        with graph.inserting_before(node):
            match = _of_complex(node) or _of_two_rows(node) or _of_two_columns(node) or _of_swapped_pairs(node)
            if match is None or not can_read_at(node, match[:2]):
                continue
            x, tables, sign, shape_of_x = match
            whole = spec(x)._replace(shape=shape_of_x)
            last, shape = ending_as(node, whole), spec(tables[0]).shape
            x = _shaped("reshape", whole.shape, x, whole.shape)
            if last is None or len(spec(x).shape) > 4 or any(spec(each) != spec(tables[0]) for each in tables):
                continue
            *lead, pairs = shape if len(tables) == 4 else shape[:-1]
            stacked = _shaped("torch.stack", (*shape, len(tables)), tables, -1)
            flat = _shaped("reshape", (*lead, 4 * pairs), stacked, (*lead, 4 * pairs))
            matrices = add_call(
                graph, "cast", spec(flat)._replace(dtype=torch.float32), flat, torch.float32, spec(x).device
            )
        if 2 * pairs == spec(x).shape[-1] and spec(x).dtype != torch.float64:
            fuse(last, joined_norms, (tuple(Norm(x, matrices=matrices, sign=float(sign))),), 0)


def _of_complex(node: Any) -> _Match | None:
    """`view_as_real(as_complex(x) * turns)`"""
    for numbers, turns in two_operands(node.args[0], "mul") if is_call(node, "view_as_real") else ():
        *lead, pairs, _ = spec(node).shape
        x = _viewed(numbers.args[0], (*lead, 2 * pairs), slice(None)) if is_call(numbers, "as_complex") else None
        if x is not None and spec(turns).dtype.is_complex and spec(turns).shape:
            part = spec(turns)._replace(dtype=torch.empty(0, dtype=spec(turns).dtype).real.dtype)
            real, imaginary = (add_call(node.graph, f"torch.{name}", part, turns) for name in ("real", "imag"))
            return x, [real, imaginary, imaginary, real], -1, (*lead, 2 * pairs)
    return None


def _of_two_rows(node: Any) -> _Match | None:
    """`even * cos - odd * sin` and `even * sin + odd * cos`, stacked or written in turns."""
    rows = _interleaved(node)
    if rows is None or not all(isinstance(each, fx.Node) and spec(each).shape for each in rows):
        return None
    *lead, pairs = spec(rows[0]).shape
    first, second = (_combination(each, (*lead, 2 * pairs)) for each in rows)
    if not (first and second) or first[0] is not second[0] or (first[1][1], second[1][1], second[2][1]) != (1, 1, 1):
        return None
    tables = [table for table, _ in (*first[1:], *second[1:])]
    return (first[0], tables, first[2][1], (*lead, 2 * pairs)) if spec(tables[0]).shape else None


def _of_two_columns(node: Any) -> _Match | None:
    """`matrices[..., 0] * even + matrices[..., 1] * odd`"""
    shape = spec(node).shape
    found = _combination(node, (*shape[:-2], 2 * shape[-2])) if len(shape) > 1 and shape[-1] == 2 else None
    if found is None or spec(found[1][0]).shape[-2:] != shape[-2:]:
        return None
    # Each of the two is broadcast along the matrices' rows.
    factors = (each for product in node.args for each in product.args if each not in (found[1][0], found[2][0]))
    is_broadcast = all(spec(each).shape == (*shape[:-1], 1) for each in factors)
    return (found[0], [found[1][0], found[2][0]], 1, (*shape[:-2], 2 * shape[-2])) if is_broadcast else None


def _of_swapped_pairs(node: Any) -> _Match | None:
    """`x * cos + stack([-odd, even]) * sin`"""
    shape = spec(node).shape
    for own, crossed in two_operands(node, "add"):
        for swapped, sin in two_operands(crossed, "mul"):
            joined = uncast(swapped)
            rows = _interleaved(joined.args[0]) if is_call(joined, "reshape") and spec(joined).shape == shape else None
            if rows is None or not is_call(rows[0], "neg"):
                continue
            x = _viewed(rows[1], shape, slice(0, None, 2))
            if x is None or x is not _viewed(rows[0].args[0], shape, slice(1, None, 2)):
                continue
            for value, cos in two_operands(own, "mul"):
                if (
                    _viewed(value, shape, slice(None)) is x
                    and spec(value).shape == shape
                    and spec(cos).shape[-1:] == spec(sin).shape[-1:] == shape[-1:]
                ):
                    return x, [_side(cos, 0), _side(sin, 0), _side(sin, 1), _side(cos, 1)], -1, shape
    return None


def _interleaved(node: Any) -> tuple[Any, Any] | None:
    if is_call(node, "stack") and node.args and len(node.args[0]) == 2:
        axis = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0)
        return tuple(node.args[0]) if axis in (-1, len(spec(node).shape) - 1) else None
    if is_call(node, "with_item") and is_call(earlier := node.args[0], "with_item"):
        indices = earlier.args[1], node.args[1]
        is_in_turns = indices == ((..., slice(0, None, 2)), (..., slice(1, None, 2)))
        return (earlier.args[2], node.args[2]) if is_in_turns else None
    return None


def _combination(node: Any, shape: tuple[int, ...]) -> tuple[Any, _Entry, _Entry] | None:
    """For `even * a ± odd * b` in any order: the x of this shape that they are of, a and b."""
    if not is_call(node, "add", "sub") or len(node.args) != 2 or node.kwargs:
        return None
    found: dict[int, tuple[Any, _Entry]] = {}
    for product, sign in zip(node.args, (1, 1 if is_call(node, "add") else -1), strict=True):
        for values, table in two_operands(product, "mul"):
            for side in (0, 1):
                is_aligned = spec(values).shape in (spec(node).shape, (*spec(node).shape[:-1], 1))
                if is_aligned and (x := _viewed(values, shape, slice(side, None, 2))) is not None:
                    found[side] = x, (table, sign)
    if len(found) != 2 or found[0][0] is not found[1][0]:
        return None
    return found[0][0], found[0][1], found[1][1]


def _viewed(node: Any, shape: tuple[int, ...], columns: slice) -> Any:
    """The x that, reshaped to this, has `node` as its `x[..., columns]`, in that order. Or else None."""
    chain = []
    while True:
        node = uncast(node)
        is_whole = node.meta["spec"] and math.prod(spec(node).shape) == math.prod(shape)
        if is_whole and not is_call(node, "reshape"):
            break
        if not is_call(node, *_VIEWS) or len(node.all_input_nodes) != 1:
            return None
        chain.append(node)
        node = node.args[0]
    with torch.inference_mode(False):  # in which views do not know their base
        view: Any = (whole := torch.empty(spec(node).shape, device="meta"))
        for step in reversed(chain):
            view = step.target(view, *step.args[1:], **step.kwargs)
        wanted = whole.view(shape)[..., columns]
        is_a_view = view is whole or view._base is whole
    is_all = columns == slice(None) and view.is_contiguous() and view.numel() == whole.numel()
    return node if is_a_view and (is_all or _walk_of(view) == _walk_of(wanted)) else None


def _walk_of(view: Tensor) -> tuple[Any, ...]:
    return view.storage_offset(), [each for each in zip(view.shape, view.stride(), strict=True) if each[0] > 1]


def _side(table: Any, side: int) -> fx.Node:
    *lead, width = spec(table).shape
    return _shaped("Tensor.__getitem__", (*lead, width // 2), table, (..., slice(side, None, 2)))


def _shaped(op: str, shape: tuple[int, ...], source: Any, *args: Any) -> fx.Node:
    first = source[0] if isinstance(source, list) else source
    return add_call(first.graph, op, spec(first)._replace(shape=shape), source, *args)
