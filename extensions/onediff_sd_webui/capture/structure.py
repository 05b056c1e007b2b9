"""Splits arguments and results into their tensors and a hashable outline of all the rest."""

import collections
import dataclasses
import enum
import functools
import numbers
import uuid
from collections.abc import Callable, Sequence
from types import FunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..graph.nodes import Ineligible
from .host import is_library

PLAIN_TYPES = frozenset(
    {bool, int, float, complex, str, bytes, type(None), type(...), range}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size}
)
_TENSOR, _OPAQUE = "tensor", "opaque"
_DEEPEST = 24
Outline = Any


def flatten(value: Any, objects: list[Any] | None = None) -> tuple[list[Tensor], Outline]:
    """A tensor that stands in several places is listed once, since code may ask whether two arguments are one.

    With `objects`, it also takes plain objects, closures, generators and ids, and lists them there.
    """
    tensors: dict[int, tuple[int, Tensor]] = {}
    outline = _outline(value, tensors, objects, 0)
    return [tensor for _, tensor in tensors.values()], outline


def flatten_call(
    args: tuple[Any, ...], kwargs: dict[str, Any], objects: list[Any], stored: Sequence[Any] = ()
) -> tuple[list[Tensor], Outline]:
    """For an outline that is only compared. It has fewer levels than the pair's, and ends in those of `stored`."""
    tensors: dict[int, tuple[int, Tensor]] = {}
    outlines = [_outline(each, tensors, objects, 0) for each in (*args, *kwargs.values())]
    last = [_outline(each, tensors, objects, 0) for each in stored] if stored else ()
    # Other code may have left attributes on a tensor, for the model's own to read.
    outlines += [(at, _outline(vars(x), tensors, objects, 0)) for at, x in list(tensors.values()) if x.__dict__]
    return [tensor for _, tensor in tensors.values()], (*kwargs, *outlines, *last)


def _outline(value: Any, tensors: dict[int, tuple[int, Tensor]], objects: list[Any] | None, depth: int) -> Outline:
    kind: Any = type(value)
    if kind in PLAIN_TYPES:
        return kind, value
    if (kind is Tensor or kind is nn.Parameter) and value.layout is torch.strided and not value.is_nested:
        return _TENSOR, tensors.setdefault(id(value), (len(tensors), value))[0]
    keys: Any = None
    if depth > _DEEPEST:
        raise Ineligible("it takes or returns something that holds itself, or is nested too deeply")
    if kind is tuple or kind is list:
        items: Any = value
    elif kind is dict or kind is collections.OrderedDict:
        keys, items = tuple(value), value.values()
    elif isinstance(value, enum.Enum) or is_numpy_number(value):
        return kind, value
    elif isinstance(value, tuple) and (hasattr(kind, "_fields") or hasattr(kind, "n_fields")):
        items = value
    elif kind is slice:
        items = value.start, value.stop, value.step
    elif objects is not None and isinstance(value, (torch.Generator, uuid.UUID)):  # only a graph break can use these
        objects.append(value)
        return _OPAQUE, (len(objects) - 1, getattr(value, "device", None))
    elif objects is not None and kind is FunctionType:
        objects.append(value)
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        keys, items = (
            (value.__code__, id(value.__globals__)),
            (value.__defaults__, value.__kwdefaults__, vars(value), *cells),
        )
    elif objects is not None and is_plain_class(kind):
        objects.append(value)
        attributes = attributes_of(value)
        keys, items = tuple(attributes), attributes.values()
    elif dataclasses.is_dataclass(kind) and _is_made_of_its_fields(value):
        keys = tuple(field.name for field in dataclasses.fields(value))
        items = [getattr(value, name) for name in keys]
    else:
        raise Ineligible(f"it takes or returns a {kind.__name__}, which is not a plain tensor, value or container")
    return kind, keys, tuple([_outline(item, tensors, objects, depth + 1) for item in items])


@functools.lru_cache(maxsize=1024)
def is_plain_class(kind: Any) -> bool:
    """Whether the attributes are all that its objects hold."""
    is_bare = not any(is_library(each.__module__) for each in kind.__mro__[:-1]) and kind.__new__ is object.__new__
    return kind is SimpleNamespace or (is_bare and bool(kind.__dictoffset__ or slot_names(kind)))


def attributes_of(value: Any) -> dict[str, Any]:
    """Its own `__dict__`, unless its class has `__slots__`."""
    kind: Any = type(value)
    if not (names := slot_names(kind)):
        return vars(value)  # type: ignore[no-any-return]
    return {**getattr(value, "__dict__", {}), **{name: getattr(value, name) for name in names if hasattr(value, name)}}


@functools.lru_cache(maxsize=1024)
def slot_names(kind: type) -> list[str]:
    members = (each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def layouts_of(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    return tuple([(each.shape, each.stride(), each.dtype, each.device) for each in tensors])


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
        return tensors[content] if kind is _TENSOR else objects[content[0]] if kind is _OPAQUE else content
    kind, keys, outlines = outline
    items = [rebuild(each, tensors, objects) for each in outlines]
    if keys is None:
        return kind(*items) if kind is slice or hasattr(kind, "_fields") else kind(items)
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
