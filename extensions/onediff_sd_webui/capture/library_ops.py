"""The ops that other libraries, such as comfy-kitchen, register with torch. Their schemas say what they write."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .footprints import Footprint


class LibraryCall(NamedTuple):
    """One call of such an op, as a graph can hold it."""

    pure: Callable[..., Any]  # takes the same arguments, and gives the op's results or the new values of `written`
    written: list[Tensor]


def library_of(function: Any) -> str | None:
    """Of an op that is registered with torch."""
    qualified = function._schema.name if hasattr(function, "_schema") else getattr(function, "_qualified_op_name", None)
    return qualified and str(qualified).partition("::")[0]


def is_another_librarys(function: Any) -> bool:
    """Their ops also reach the recorder, and may share a name with one of torch's."""
    return library_of(function) not in (None, "aten")


def library_call(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> LibraryCall | None:
    """None unless the op either gives only new tensors, or gives nothing and writes to tensors that lie apart."""
    if _only_gives_new_tensors(op):
        return LibraryCall(op, [])
    schema, *others = _schemas(op)
    aliased = [(position, each) for position, each in enumerate(schema.arguments) if each.alias_info]
    if others or schema.returns or not aliased or not all(each.alias_info.is_write for _, each in aliased):
        return None
    places = [position if position < len(args) else each.name for position, each in aliased]
    written: list[Any] = [args[each] if isinstance(each, int) else kwargs.get(each) for each in places]
    if not all(isinstance(each, Tensor) for each in written):
        return None
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    if any(sum(_may_overlap(target, each) for each in tensors) > 1 for target in written):
        return None
    return LibraryCall(_out_of_place(schema) or functools.partial(_on_copies, op, places), written)


def _schemas(op: Any) -> list[Any]:
    return [op._schema] if hasattr(op, "_schema") else [getattr(op, name)._schema for name in op.overloads()]


def _only_gives_new_tensors(op: Any) -> bool:
    given = [each for schema in _schemas(op) for each in schema.arguments]
    returned = [each for schema in _schemas(op) for each in schema.returns]
    return {str(each.type) for each in returned} == {"Tensor"} and not any(x.alias_info for x in (*given, *returned))


def _may_overlap(one: Tensor, other: Tensor) -> bool:
    is_shared = one.untyped_storage()._cdata == other.untyped_storage()._cdata
    return is_shared and Footprint.of(one).may_overlap(Footprint.of(other))


def _out_of_place(schema: Any) -> Any:
    """By torch's convention, `rope` gives what `rope_` writes. It spares the copies, and is verified like all else."""
    library, _, name = schema.name.partition("::")
    twin = getattr(getattr(torch.ops, library), name[:-1], None) if name.endswith("_") else None
    if twin is None or not _only_gives_new_tensors(twin):
        return None
    own, *others = _schemas(twin)
    parameters = [[(each.name, str(each.type), each.default_value) for each in x.arguments] for x in (own, schema)]
    gives_each = len(own.returns) == sum(bool(each.alias_info) for each in schema.arguments)
    return twin if gives_each and not others and parameters[0] == parameters[1] else None


def _on_copies(op: Any, places: list[int | str], /, *args: Any, **kwargs: Any) -> Any:
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    given.update({each: given[each].clone() for each in places})
    op(*map(given.get, range(len(args))), **{name: given[name] for name in kwargs})
    return given[places[0]] if len(places) == 1 else tuple(map(given.get, places))
