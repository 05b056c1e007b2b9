"""Splits arguments and results into their tensors and a hashable outline of all the rest."""

import collections
import dataclasses
import enum
import numbers
import uuid
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ..graph.nodes import Ineligible
from .holes import Hole

PLAIN_TYPES = frozenset(
    {bool, int, float, complex, str, bytes, type(None), type(...), range}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size}
)
_TENSOR, _OBJECT = "tensor", "object"
Outline = Any


def flatten(
    value: Any, objects: list[Any] | None = None, *, with_modules: bool = False
) -> tuple[list[Tensor], Outline]:
    """A tensor that stands in several places is listed once, since code may ask whether two arguments are one.

    If `objects` is given, it gets the things that a graph can only hand on to a hole: generators, patches and ids.
    """
    tensors: dict[int, tuple[int, Tensor]] = {}
    opaque = (
        ()
        if objects is None
        else (Hole, torch.Generator, uuid.UUID, *([nn.Module, FunctionType] if with_modules else []))
    )
    outline = _outline(value, tensors, [] if objects is None else objects, opaque)
    return [tensor for _, tensor in tensors.values()], outline


def _outline(value: Any, tensors: dict[int, tuple[int, Tensor]], objects: list[Any], opaque: Any) -> Outline:
    kind, keys = type(value), None
    if kind in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_nested:
        return _TENSOR, tensors.setdefault(id(value), (len(tensors), value))[0]
    if kind in PLAIN_TYPES or isinstance(value, enum.Enum) or is_numpy_number(value):
        return kind, value
    if isinstance(value, opaque):
        objects.append(value)
        return _OBJECT, (len(objects) - 1, value.device if isinstance(value, torch.Generator) else None)
    if kind in (tuple, list) or (isinstance(value, tuple) and (hasattr(kind, "_fields") or hasattr(kind, "n_fields"))):
        items = value
    elif kind is slice:
        items = value.start, value.stop, value.step
    elif kind in (dict, collections.OrderedDict):
        keys, items = tuple(value), value.values()
    elif dataclasses.is_dataclass(kind) and _is_made_of_its_fields(value):
        keys = tuple(field.name for field in dataclasses.fields(value))
        items = [getattr(value, name) for name in keys]
    else:
        raise Ineligible(f"it takes or returns a {kind.__name__}, which is not a plain tensor, value or container")
    return kind, keys, tuple(_outline(item, tensors, objects, opaque) for item in items)


def layouts_of(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    return tuple((each.shape, each.stride(), each.dtype, each.device) for each in tensors)


def empty_in(layout: Any) -> Tensor:
    shape, strides, dtype, device = layout
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def is_numpy_number(value: Any) -> bool:
    return type(value).__module__ == "numpy" and isinstance(value, numbers.Number)


def _is_made_of_its_fields(value: Any) -> bool:
    return set(getattr(value, "__dict__", ())) <= {field.name for field in dataclasses.fields(value) if field.init}


def rebuild(outline: Outline, tensors: Sequence[Tensor], objects: Sequence[Any] = ()) -> Any:
    if len(outline) == 2:
        kind, content = outline
        return tensors[content] if kind is _TENSOR else objects[content[0]] if kind is _OBJECT else content
    kind, keys, outlines = outline
    items: Iterator[Any] = (rebuild(each, tensors, objects) for each in outlines)
    if keys is None:
        return kind(*items) if kind is slice or hasattr(kind, "_fields") else kind(list(items))
    pairs = dict(zip(keys, items, strict=True))
    return kind(pairs) if kind in (dict, collections.OrderedDict) else kind(**pairs)


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """Within the containers that torch's functions take."""
    kind = type(value)
    if kind in (tuple, list):
        return kind([map_leaves(each, change) for each in value])
    if kind is dict:
        return {name: map_leaves(each, change) for name, each in value.items()}
    if kind is slice:
        return slice(*map_leaves((value.start, value.stop, value.step), change))
    return change(value)
