"""Everything that a region's code can reach: modules, their attributes, classes, closures, globals and tensors.

It is laid out as flat lists, so that checking all of it is a few loops inside C. Modules are most of it, and each
one's attributes are compared with a copy as one dict, which takes half the time of comparing them one by one.
"""

import argparse
import collections
import contextlib
import contextvars
import enum
import functools
import itertools
import operator
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .forwards import StandIn, is_own_forward, without_stand_ins
from .holes import Hole
from .host import Host, Trust, is_library, package_of
from .structure import PLAIN_TYPES

MAX_PLACES = 500_000
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
_TENSOR_TABLES = ("_parameters", "_buffers")
MODULE_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
# The standard library's own holders of state, other than the plain containers.
_HIDDEN_STATE = (Iterator, Collection, threading.local, threading.Event, contextvars.ContextVar, *weakref.ProxyTypes)
_MISSING = object()
_EMPTY: dict[str, Any] = {}  # one for all modules: the check is bound by how much memory it touches
_Place = tuple[Any, Any, str]  # a container, a key, and a path to show to the user

_describe_tensor = operator.attrgetter("dtype", "shape", "device")
_form_of = operator.attrgetter("dtype", "shape")
_editable_parts = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")  # as autoreload replaces them


class _Anything:
    __eq__ = staticmethod(id)  # type: ignore[assignment]  # always true, at no cost of a Python call


class Attributes:
    """Presents attributes as items: a closure's cell, an object's slots, a global that may not exist yet."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        try:
            return self._owner[name] if type(self._owner) is dict else getattr(self._owner, name)
        except (KeyError, AttributeError, ValueError):  # ValueError: an empty cell
            return _MISSING

    def __setitem__(self, name: str, value: Any) -> None:
        (operator.setitem if type(self._owner) is dict else setattr)(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        (operator.delitem if type(self._owner) is dict else delattr)(self._owner, name)


class _Contents:
    """Presents a set or an array as one item, which is the same object for as long as the contents are equal."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._last: Any = None

    def __getitem__(self, _: None) -> Any:
        owner = self._owner
        now = (owner.shape, str(owner.dtype), owner.tobytes()) if hasattr(owner, "dtype") else tuple(owner)
        if now != self._last:
            self._last = now
        return self._last


class Snapshot:
    def __init__(self, host: Host, in_holes: Collection[nn.Module] = (), sealed: Collection[nn.Module] = ()) -> None:
        """A module in a hole may keep state, so its plain attributes are watched only if they are added by name.

        The weights of the `sealed` among them may move at any time, so no graph gets them.
        """
        self.in_holes = frozenset(in_holes)
        self._tables_in_holes = {id(vars(module)[name]) for module in in_holes for name in _TENSOR_TABLES}
        self._sealed_tables = {id(vars(module)[name]) for module in sealed for name in _TENSOR_TABLES}
        self._sealed_places: tuple[list[Any], list[Any]] = [], []
        self._sealed_forms: list[Any] = []
        self.modules: list[tuple[str, nn.Module]] = []
        self.packages: set[str] = set()
        self.unwatchable: str | None = None
        # Equal for two snapshots that differ only in which objects hold the values.
        self.fingerprint: list[Any] = []
        self._host = host
        self._visited: dict[int, tuple[int, Any]] = {}
        self._functions: list[types.FunctionType] = []
        self._function_parts: list[Any] = []
        self._unopened: list[types.FunctionType] = []
        self._classes: set[type] = set()
        self._containers: list[Any] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._kept_alive: list[Any] = []
        self._sized: list[Any] = []
        self._sizes: list[int] = []
        self._ordered: list[Any] = []
        self._key_order: list[Any] = []
        self._objects: list[Any] = []
        self._types: list[type] = []
        self._compared: dict[int, dict[str, Any]] = {}
        self._live_dicts: list[dict[str, Any]] = []
        self._dict_copies: list[dict[str, Any]] = []
        # Tensors are fetched for each call and never held, so a replaced or offloaded weight is freed.
        self._tensor_containers: list[Any] = []
        self._tensor_keys: list[Any] = []
        self.tensor_ids: list[int] = []
        self._tensor_descriptions: list[Any] = []
        self._slot_of: dict[int, int] = {}
        self._root: nn.Module | None = None

    def tensors(self) -> list[Tensor]:
        return list(map(operator.getitem, self._tensor_containers, self._tensor_keys))

    def tensors_if_untouched(self) -> list[Tensor] | None:
        try:
            tensors = self.tensors()
            function_parts = itertools.chain.from_iterable(map(_editable_parts, self._functions))
            untouched = (
                self._dict_copies == self._live_dicts
                and list(map(len, self._sized)) == self._sizes
                and list(itertools.chain.from_iterable(self._ordered)) == self._key_order
                and all(map(operator.is_, map(operator.getitem, self._containers, self._keys), self._values))
                and all(map(operator.is_, function_parts, self._function_parts))
                and list(map(type, self._objects)) == self._types
                and (list(map(id, tensors)) == self.tensor_ids or self._follow_weights_in_holes(tensors))
                and all(map(operator.eq, map(_describe_tensor, tensors), self._tensor_descriptions))
                and _forms_of(map(operator.getitem, *self._sealed_places)) == self._sealed_forms
            )
        except Exception:  # a missing key, or a new value that cannot be compared
            return None
        return tensors if untouched else None

    def _follow_weights_in_holes(self, tensors: list[Tensor]) -> bool:
        """Offloading hooks replace their layer's weights on every call, and a new snapshot each time would be slow."""
        ids = list(map(id, tensors))
        moved = [slot for slot, before in enumerate(self.tensor_ids) if before != ids[slot]]
        for slot in moved:
            is_tied = ids.count(ids[slot]) > 1 or self.tensor_ids.count(self.tensor_ids[slot]) > 1
            is_in_a_hole = id(self._tensor_containers[slot]) in self._tables_in_holes
            if is_tied or not is_in_a_hole or type(tensors[slot]) not in (Tensor, nn.Parameter):
                return False
        for slot in moved:
            self._slot_of.pop(self.tensor_ids[slot], None)
        self._slot_of.update((ids[slot], slot) for slot in moved)
        self.tensor_ids[:] = ids
        return True

    def rewind(self) -> Callable[[], object]:
        """Puts the attributes and items back as they were. Returns what undoes that."""
        changed: list[tuple[Any, Any, Any]] = [
            (live, name, copy.get(name, _MISSING))
            for live, copy in zip(self._live_dicts, self._dict_copies, strict=True)
            for name in live.keys() | copy.keys()
            if not _is_as_copied(name, live.get(name, _MISSING), copy.get(name, _MISSING))
        ]
        for container, key, value in zip(self._containers, self._keys, self._values, strict=True):
            with contextlib.suppress(LookupError):
                if isinstance(container, (dict, list, Attributes)) and container[key] is not value:
                    changed.append((container, key, value))
        return functools.partial(_exchange, _exchange(changed))

    def slot_of(self, tensor: Tensor) -> int | None:
        """The tensor's position in `tensors()`."""
        slot = self._slot_of.get(id(tensor))
        if slot is None or self._tensor_containers[slot][self._tensor_keys[slot]] is not tensor:
            return None
        return slot

    def add_root(self, module: nn.Module) -> None:
        """Add a module whose own hooks and `forward` attribute lie outside the region."""
        self._root = module
        self.add((module,), 0, "")

    def add(self, container: Any, key: Any, path: str, contents: bool = True) -> None:
        self._walk([(container, key, path)], contents)
        # Foreign functions are never frozen, so their state does not matter. Which are foreign is known only now.
        while ready := [each for each in self._unopened if not self._is_foreign(each)]:
            self._unopened = [each for each in self._unopened if each not in ready]
            self._walk([place for each in ready for place in self._state_of(each)], contents=True)

    def _is_foreign(self, function: types.FunctionType) -> bool:
        return self._host.trust(function.__code__, function.__globals__, self.packages) is Trust.FOREIGN

    def _walk(self, places: list[_Place], contents: bool) -> None:
        pending = collections.deque(places)
        while pending and len(self.fingerprint) < MAX_PLACES:
            container, key, path = pending.popleft()
            value = container[key]
            if isinstance(value, Tensor):
                self._add_tensor(container, key, value)
                continue
            if id(container) not in self._compared:
                self._hold(container, key, value)
            if type(value) in PLAIN_TYPES or (type(value) is tuple and PLAIN_TYPES.issuperset(map(type, value))):
                self.fingerprint.append((key, type(value), repr(value) if type(value) is tuple else value))
            elif id(value) in self._visited:
                self.fingerprint.append((key, "again", self._visited[id(value)][0]))
            elif contents:
                self._visited[id(value)] = (len(self._visited), value)
                self.fingerprint.append((key, type(value)))
                pending.extend(self._places_in(value, path))
            else:
                self.fingerprint.append((key, id(value)))
                if isinstance(value, types.FunctionType):
                    self._hold_by_identity(value)
        if pending:
            self.unwatchable = "it can reach more Python state than can be guarded"

    def _hold(self, container: Any, key: Any, value: Any) -> None:
        if type(container) is tuple:
            self._kept_alive.append(value)
            return
        self._containers.append(container)
        self._keys.append(key)
        self._values.append(value)

    def _hold_parts(self, function: types.FunctionType) -> None:
        self._functions.append(function)
        self._function_parts += _editable_parts(function)

    def _hold_by_identity(self, function: types.FunctionType) -> None:
        """For a function whose state is not opened. It can still be edited in place."""
        self._hold_parts(function)
        defaults = function.__kwdefaults__ or {}
        for name, value in defaults.items():
            self._hold(defaults, name, value)
        self.fingerprint.append(tuple(map(id, (function, *_editable_parts(function), *defaults.values()))))

    def _measure(self, container: Any) -> None:
        self._sized.append(container)
        self._sizes.append(len(container))

    def _entries(self, table: dict[Any, Any], path: str) -> list[_Place]:
        """For a dict that code may loop over, so that its order counts."""
        if len(table) > 1:
            self._ordered.append(table)
            self._key_order.extend(table)
        return self._items(table, list(table), path)

    def _add_tensor(self, container: Any, key: Any, tensor: Tensor) -> None:
        if id(container) in self._sealed_tables:
            self._sealed_places[0].append(container)
            self._sealed_places[1].append(key)
            self._sealed_forms += _forms_of([tensor])
            self.fingerprint.append((key, self._sealed_forms[-1]))
            return
        first_slot = self._slot_of.setdefault(id(tensor), len(self.tensor_ids))
        description = _describe_tensor(tensor)
        self.fingerprint.append((key, first_slot, type(tensor), description))
        self._tensor_containers.append(container)
        self._tensor_keys.append(key)
        self.tensor_ids.append(id(tensor))
        self._tensor_descriptions.append(description)

    def _items(self, container: Any, keys: Iterable[Any], path: str) -> list[_Place]:
        places = [(container, key, f"{path}.{key}" if path else str(key)) for key in keys]
        self.fingerprint.append(len(places))
        return places

    def _places_in(self, value: Any, path: str) -> Iterator[_Place]:
        if isinstance(value, nn.Module):
            yield from self._places_in_module(value, path)
        elif isinstance(value, type):
            yield from self._places_in_class(value)
        elif isinstance(value, types.FunctionType):
            yield from self._places_in_function(value)
        elif (parts := _parts_of_wrapper(value)) is not None:
            yield from self._items(parts, range(len(parts)), path)
        elif isinstance(value, (set, frozenset, bytearray)) or hasattr(type(value), "__array_interface__"):
            contents = _Contents(value)
            self._hold(contents, None, contents[None])
            self.fingerprint.append(contents[None])
        elif isinstance(value, (dict, list, tuple, collections.deque)):
            self._measure(value)
            yield from (
                self._entries(value, path) if isinstance(value, dict) else self._items(value, range(len(value)), path)
            )
            if hasattr(value, "__dict__") and not is_library(type(value).__module__):
                yield from self._places_in_object(value, path)
        elif self._is_opaque(value):
            self.fingerprint.append(id(value))
            yield from self._wrapped_by(value)
            origin = type(value).__module__
            if is_library(origin) and (isinstance(value, _HIDDEN_STATE) or origin.startswith("numpy.random")):
                self.unwatchable = f"it can reach a {type(value).__name__}, whose state cannot be guarded ({path})"
        else:
            yield from self._places_in_object(value, path)

    def _is_opaque(self, value: Any) -> bool:
        if isinstance(value, (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList)):
            return False
        origin = type(value).__module__
        constant = (
            isinstance(value, (enum.Enum, types.ModuleType)) or package_of(origin) in self._host.constant_packages
        )
        return constant or is_library(origin)

    def _places_in_object(self, value: Any, path: str, skipped: Iterable[str] | None = ()) -> Iterator[_Place]:
        """`skipped` is None for all attributes."""
        if type(value) not in self._classes:
            self._classes.add(type(value))
            yield (type(value),), 0, ""
        if hasattr(value, "__dict__"):
            self._objects.append(value)
            self._types.append(type(value))
            if skipped is None:
                return
            if id(vars(value)) not in self._compared:
                self._measure(vars(value))
            yield from self._items(vars(value), [name for name in vars(value) if name not in skipped], path)
        slots = [
            name
            for base in type(value).__mro__
            if "__slots__" in vars(base)
            for name, member in vars(base).items()
            if isinstance(member, types.MemberDescriptorType)
        ]
        yield from self._items(Attributes(value), slots, path)

    def _places_in_module(self, module: nn.Module, path: str) -> Iterator[_Place]:
        self.modules.append((path, module))
        attributes = vars(module)
        if module in self.in_holes:
            self.fingerprint.append("in a hole")
            yield from self._places_in_object(module, path, skipped=None)
            self._measure(attributes["_modules"])
        else:
            yield from self._plain_attributes(module, path)
        yield from self._entries(attributes["_modules"], path)
        for name in _TENSOR_TABLES:
            if attributes[name] or module in self.in_holes:
                self._measure(attributes[name])
            yield from self._items(attributes[name], list(attributes[name]), path)

    def _plain_attributes(self, module: nn.Module, path: str) -> Iterator[_Place]:
        attributes = vars(module)
        hooks = () if module is self._root else HOOK_TABLES
        unread = self._host.ignored_attributes
        anything = _Anything()
        copy = {
            name: anything if name in unread or isinstance(item, Tensor) else item for name, item in attributes.items()
        }
        copy.update({name: dict(attributes[name]) or _EMPTY for name in ("_modules", *hooks)})
        copy.update({name: _EMPTY for name in _TENSOR_TABLES if not attributes[name]})
        self._live_dicts.append(attributes)
        self._dict_copies.append(copy)
        self._compared.update({id(table): table for table in (attributes, attributes["_modules"])})

        skipped = MODULE_BOOKKEEPING | unread
        if "forward" in attributes and (module is self._root or is_own_forward(module, attributes["forward"])):
            skipped |= {"forward"}
        yield from self._places_in_object(module, path, skipped)
        self.fingerprint.extend(tuple(attributes[name]) for name in hooks)

    def _places_in_class(self, kind: type) -> Iterator[_Place]:
        self.fingerprint.append(id(kind))
        if is_library(kind.__module__) and not issubclass(kind, nn.Module):
            return
        if issubclass(kind, nn.Module):
            self.packages.add(package_of(kind.__module__))
        members = vars(kind)
        self._measure(members)
        names = [name for name in members if not name.startswith("__") or callable(members[name])]
        yield from self._items(members, names, kind.__name__)
        yield from self._items(kind.__bases__, range(len(kind.__bases__)), "")

    def _places_in_function(self, function: types.FunctionType) -> Iterator[_Place]:
        if is_library(function.__globals__.get("__name__")):
            self._hold_by_identity(function)
            yield from self._wrapped_by(function)
        else:
            # Not by identity: some hosts make their wrappers anew for each job, from the same code and values.
            self.fingerprint.append((id(function.__code__), id(function.__globals__)))
            self._hold_parts(function)
            self._unopened.append(function)

    def _wrapped_by(self, decorator: Any) -> list[_Place]:
        """A library's decorator holds no state of its own, but the function inside it may."""
        attributes = vars(decorator) if callable(decorator) and hasattr(decorator, "__dict__") else {}
        return self._items(attributes, attributes.keys() & {"__wrapped__"}, "")

    def _state_of(self, function: types.FunctionType) -> Iterator[_Place]:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            yield Attributes(cell), "cell_contents", name
        self._measure(vars(function))
        yield from self._items(vars(function), list(vars(function)), function.__name__)
        yield from self._items((function.__defaults__, function.__kwdefaults__), range(2), function.__name__)


def _forms_of(weights: Iterable[Tensor]) -> list[Any]:
    with torch._C.DisableTorchFunctionSubclass():  # or each attribute of a quantised weight costs a Python call
        return list(map(_form_of, weights))


def _is_as_copied(name: str, now: Any, copied: Any) -> bool:
    is_table = name in ("_modules", *HOOK_TABLES)
    return name in _TENSOR_TABLES or isinstance(copied, _Anything) or (now == copied if is_table else now is copied)


def _exchange(places: list[tuple[Any, Any, Any]]) -> list[tuple[Any, Any, Any]]:
    """Sets each key in its container to the value. Returns the same for what stood there."""
    replaced = []
    for container, key, value in places:
        replaced.append((container, key, container.get(key, _MISSING) if type(container) is dict else container[key]))
        if value is _MISSING:
            del container[key]
        else:
            container[key] = value
    return replaced[::-1]


def _parts_of_wrapper(value: Any) -> tuple[Any, ...] | None:
    """What a thin, immutable wrapper stands for."""
    if isinstance(value, StandIn):
        return (without_stand_ins(value),)
    if isinstance(value, Hole):
        return (id(value),)
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, types.BuiltinMethodType):  # such as `options.get`, or numpy's `rand`
        return value.__qualname__, value.__self__
    if isinstance(value, (functools.partial, functools.partialmethod)):
        return value.func, value.args, value.keywords
    if isinstance(value, (staticmethod, classmethod)):
        return (value.__func__,)
    if isinstance(value, property):
        return (value.fget,)
    return (value(),) if isinstance(value, weakref.ref) else None
