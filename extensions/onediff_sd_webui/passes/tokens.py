"""Turns the work between a transformer's matmuls into the two ops of `declared/tokens.py`."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from ..graph.nodes import add_call, calls, drop_unused, is_call, replace, spec
from ..graph.ops import Op
from ..kernels.declared.tokens import SILU, TANH_GELU, Norm, Term, joined_norms, joined_terms
from .host_calls import fuse
from .no_ops import drop_no_ops
from .patterns import ending_as, sole_user, two_operands, uncast
from .repeats import merge_repeats
from .rotations import recognise_rotations


def use_token_kernels(graph: fx.Graph) -> None:
    if any(calls(graph, "group_norm", "wide_group_norm")):  # a UNet's norms and sums have kernels of their own
        return
    rewrites = _spell_out_addcmul, recognise_rotations, drop_no_ops, merge_repeats, _recognise_norms, _recognise_terms
    for rewrite in (*rewrites, _join, _rotate_in_the_norm, _join):
        rewrite(graph)
        drop_unused(graph)


def _spell_out_addcmul(graph: fx.Graph) -> None:
    for node in calls(graph, "addcmul"):
        if len(node.args) == 3 and not node.kwargs and _has_rows(node):
            addend, *factors = node.args
            shape = tuple(torch.broadcast_shapes(*(spec(each).shape for each in factors)))
            if shape == spec(node).shape and all(spec(each).dtype == spec(node).dtype for each in factors):
                with graph.inserting_before(node):
                    product = add_call(graph, "torch.mul", spec(node), *factors)
                replace(node, "torch.add", product, addend)


def _recognise_norms(graph: fx.Graph) -> None:
    for node in calls(graph, "layer_norm", "rms_norm", "mul"):
        if node.users and _has_rows(node) and (norm := _norm_at(node)):
            _replace_longest(list(_with_what_follows(node, norm)), joined_norms)


def _norm_at(node: Any) -> Norm | None:
    if is_call(node, "layer_norm"):
        x, shape, weight, bias, eps = node.args
        return Norm(x, eps, True, weight, bias) if len(shape) == 1 else None
    if is_call(node, "rms_norm"):
        given = _named(node, "input", "normalized_shape", "weight", "eps")
        eps = _default_eps(spec(given["input"]).dtype) if given.get("eps") is None else given["eps"]
        return Norm(given["input"], eps, weight=given.get("weight")) if len(given["normalized_shape"]) == 1 else None
    for x, root in two_operands(node, "mul"):  # x * rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)
        total: Any = root.args[0] if is_call(root, "rsqrt") else None
        if not is_call(total, "add") or total.kwargs or type(total.args[1]) is not float:
            continue
        mean, eps = total.args
        given = _named(mean, "input", "dim", "keepdim") if is_call(mean, "mean") else {}
        is_over_rows = given.get("dim") == -1 and given.get("keepdim") and "dtype" not in given
        if is_over_rows and is_call(squares := given["input"], "pow") and squares.args[1:] == (2,):
            return Norm(x, eps) if uncast(squares.args[0]) is uncast(x) else None
    return None


def _default_eps(dtype: torch.dtype) -> float:
    """Of `rms_norm`. In half precision, older versions of torch take that dtype's own, and newer ones that of fp32."""
    normed = torch.rms_norm(torch.full((1, 1), 1e-3, dtype=dtype, device="cpu"), [1])  # 0.95 with fp32's, or else 0.03
    return torch.finfo(torch.promote_types(dtype, torch.float32) if normed > 0.5 else dtype).eps


def _with_what_follows(node: Any, norm: Norm) -> Iterator[tuple[Any, Norm]]:
    """Each later node for which the norm can stand, with what it has then taken in."""
    while True:
        yield node, norm
        user = sole_user(node, "cast", "mul", "add")
        if user is None or spec(user).shape != spec(node).shape or norm.shift is not None:
            return
        other: Any = next((other for own, other in two_operands(user, "mul", "add") if own is node), None)
        if is_call(user, "cast"):
            if uncast(user) is user:
                return
        elif not _may_be_an_operand(other, node):
            return
        elif is_call(user, "add"):
            norm = norm._replace(bias=other) if norm.scale is None and norm.bias is None else norm._replace(shift=other)
        elif norm.scale is not None:
            return
        elif is_call(other, "add") and other.args[1:] == (1,) and not other.kwargs:
            norm = norm._replace(scale=other.args[0], one=1.0)
        else:
            is_first = norm.weight is None and norm.bias is None
            norm = norm._replace(weight=other) if is_first else norm._replace(scale=other)
        node = user


def _recognise_terms(graph: fx.Graph) -> None:
    for node in filter(_has_rows, calls(graph, "gelu", "mul")):
        if is_call(node, "gelu") and node.args[1] == "tanh":
            replace(node, joined_terms, (tuple(Term(node.args[0], TANH_GELU)),), -1)
        for x, factor in two_operands(node, "mul"):
            if spec(x).shape != spec(node).shape or not _may_be_an_operand(factor, node):
                continue
            term = Term(x.args[0], SILU, factor) if is_call(x, "silu") and len(x.users) == 1 else Term(x, factor=factor)
            found, total = [(node, term)] if term.activation else [], sole_user(node, "add")
            for own, addend in two_operands(total, "add"):
                if own is node and spec(total).shape == spec(node).shape and _may_be_an_operand(addend, node):
                    found.append((total, term._replace(addend=addend)))
            if _replace_longest(found, joined_terms):
                break


def _replace_longest(candidates: list[tuple[Any, Any]], op: Op) -> bool:
    """The kernels give the dtype of `x`."""
    for node, part in reversed(candidates):
        for x in (uncast(part.x), part.x):
            if (
                spec(x).dtype != torch.float64
                and spec(x).shape == spec(node).shape
                and (last := ending_as(node, spec(x)))
            ):
                plain = [_unwidened(each, spec(x).dtype) for each in part._replace(x=x)]
                if fuse(last, op, (tuple(plain),), -1):
                    return True
    return False


def _unwidened(value: Any, dtype: torch.dtype) -> Any:
    return uncast(value) if isinstance(value, fx.Node) and spec(uncast(value)).dtype == dtype else value


def _join(graph: fx.Graph) -> None:
    """Each part is written straight into its place."""
    for node in filter(_has_rows, calls(graph, "cat", "concat")):
        given = _named(node, "tensors", "dim")
        members, axis = given["tensors"], given.get("dim", 0)
        if "axis" in given or any(spec(each)[1:] != spec(node)[1:] or not _has_rows(each) for each in members):
            continue
        for op in (joined_norms, joined_terms):
            ours = [each for each in members if each.target is op and len(each.users) == 1 and len(each.args[0]) == 1]
            if len(ours) == len(members) or (ours and op is joined_terms):
                fuse(node, op, tuple(each.args[0][0] if each in ours else tuple(Term(each)) for each in members), axis)
                break


def _rotate_in_the_norm(graph: fx.Graph) -> None:
    for node in calls(graph, joined_norms.name):
        rotation = Norm(*node.args[0][0])
        source = rotation.x
        if len(node.args[0]) > 1 or rotation.eps is not None or source.target is not joined_norms:
            continue
        norms, rank = [Norm(*each) for each in source.args[0]], len(spec(node).shape)
        axis = source.args[1] % rank - rank
        if len(source.users) > 1 or any(each.matrices for each in norms) or (axis == -1 and len(norms) > 1):
            continue
        parts, start, whole = [], 0, spec(rotation.matrices)
        for norm in norms:
            matrices, length = rotation.matrices, spec(norm.x).shape[axis]
            if len(norms) > 1 and len(whole.shape) >= -axis and whole.shape[axis] > 1:
                shape = (*whole.shape[:axis], length, *whole.shape[axis + 1 :])
                with graph.inserting_before(node):
                    matrices = add_call(
                        graph, "torch.narrow", whole._replace(shape=shape), matrices, axis, start, length
                    )
            parts.append(tuple(norm._replace(matrices=matrices, sign=rotation.sign)))
            start += length
        fuse(node, joined_norms, tuple(parts), axis)


def _has_rows(node: Any) -> bool:
    shape, dtype, _ = spec(node)
    return 2 <= len(shape) <= 4 and dtype.is_floating_point and math.prod(shape[:-1]) > 0 and shape[-1] > 1


def _may_be_an_operand(other: Any, node: Any) -> bool:
    """The kernels broadcast along every axis but the last."""
    if other is None or other is node or not spec(other).dtype.is_floating_point:
        return False
    is_narrow = spec(other).dtype != torch.float64 and spec(other).device == spec(node).device
    return is_narrow and spec(other).shape[-1:] == spec(node).shape[-1:]


def _named(node: Any, *names: str) -> dict[str, Any]:
    return {**dict(zip(names, node.args, strict=False)), **node.kwargs}
