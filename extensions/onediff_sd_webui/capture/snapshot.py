"""Walks all that a region's code can reach: modules, their attributes, classes, closures, globals and tensors."""

import argparse
import collections
import contextvars
import enum
import functools
import threading
import types
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from .forwards import StandIn, is_own_forward, without_stand_ins
from .host import Host, Trust, is_library, package_of
from .low_rank import STRENGTHS, is_lora_layer
from .stored import Attribute, Table
from .structure import PLAIN_TYPES, slot_names
from .vouched import HOOK_TABLES, TENSOR_TABLES, Vouched, Way
from .watchlist import Watchlist, editable_parts

MAX_ENTRIES = 500_000
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
_NEVER_READ = _BOOKKEEPING - {"_modules", *HOOK_TABLES, *TENSOR_TABLES}  # by a forward without gradients
# The standard library's own holders of state, other than the plain containers.
_HIDDEN_STATE = (Iterator, Collection, threading.local, threading.Event, contextvars.ContextVar, *weakref.ProxyTypes)
_MISSING = object()
_EMPTY: dict[str, Any] = {}  # one for all modules: the check is bound by how much memory it touches
_Entry = tuple[Any, Any, str]  # a container, a key, and a path to show to the user


class _Anything:
    __eq__ = staticmethod(id)  # type: ignore[assignment]  # always true, at no cost of a Python call


_ANYTHING = _Anything()


class Attributes:
    """Presents attributes as items: a closure's cell, an object's slots, a global that may not exist yet."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        try:
            return self._owner[name] if type(self._owner) is dict else getattr(self._owner, name)
        except (KeyError, AttributeError, ValueError):  # ValueError: an empty cell
            return _MISSING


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
    """Fills a watchlist, and a fingerprint that is equal wherever only other objects hold the same values."""

    def __init__(self, host: Host, root: nn.Module | None, stored: Iterable[Attribute] = ()) -> None:
        """The hooks and the `forward` attribute of `root` lie outside the region, and so does what is `stored`."""
        self.watchlist = Watchlist()
        self.fingerprint: list[Any] = []
        self.modules: list[tuple[str, nn.Module]] = []
        self.tables: list[Table] = []  # of the modules that the host does not vouch for
        self.vouched: dict[nn.Module, Vouched] = {}
        self.packages: set[str] = set()
        self.unwatchable: str | None = None
        self.visited: dict[int, tuple[int, Any]] = {}
        self._host, self._root = host, root
        self._stored: dict[int, set[str]] = collections.defaultdict(set)  # by table
        for each in stored:
            self._stored[id(each.table)].add(each.name)
        self._compared: dict[int, Any] = {}  # the tables that are watched as a whole
        self._unopened: list[types.FunctionType] = []
        self._idle_methods: dict[int, list[_Entry]] = {}  # by their code
        self._code_that_ran: set[int] = set()
        if root is not None:
            self.add((root,), 0, "")

    def add(self, container: Any, key: Any, path: str, contents: bool = True) -> None:
        self._walk([(container, key, path)], contents)
        # Foreign functions are never frozen, so their state does not matter. Which are foreign is known only now.
        while ready := [each for each in self._unopened if not self._is_foreign(each)]:
            self._unopened = [each for each in self._unopened if each not in ready]
            self._walk([entry for each in ready for entry in self._state_of(each)], contents=True)

    def add_methods_with(self, code: types.CodeType) -> None:
        """Classes have hundreds of methods, and what is inside one matters only once it has run."""
        self._code_that_ran.add(id(code))
        for entry in self._idle_methods.pop(id(code), ()):
            self.add(*entry)

    def _is_foreign(self, function: types.FunctionType) -> bool:
        return self._host.trust(function.__code__, function.__globals__, self.packages) is Trust.FOREIGN

    def _walk(self, entries: list[_Entry], contents: bool) -> None:
        pending = collections.deque(entries)
        while pending and len(self.fingerprint) < MAX_ENTRIES:
            container, key, path = pending.popleft()
            value = container[key]
            if isinstance(value, Tensor):
                self.fingerprint.append((key, self.watchlist.watch_tensor(container, key)))
                continue
            if type(container) is not tuple and id(container) not in self._compared:
                self.watchlist.watch_entry(container, key, value)
            if type(value) in PLAIN_TYPES or (type(value) is tuple and PLAIN_TYPES.issuperset(map(type, value))):
                self.fingerprint.append((key, type(value), repr(value) if type(value) is tuple else value))
            elif id(value) in self.visited:
                self.fingerprint.append((key, "again", self.visited[id(value)][0]))
            elif contents:
                self.visited[id(value)] = (len(self.visited), value)
                self.fingerprint.append((key, type(value)))
                pending.extend(self._entries_in(value, path))
            else:
                self.fingerprint.append((key, id(value)))
                if isinstance(value, types.FunctionType):
                    self._watch_by_identity(value)
        if pending:
            self.unwatchable = "it can reach more Python state than can be guarded"

    def _watch_by_identity(self, function: types.FunctionType) -> None:
        """For a function whose state is not opened. It can still be edited in place."""
        self.watchlist.watch_function(function)
        defaults = function.__kwdefaults__ or {}
        for name, value in defaults.items():
            self.watchlist.watch_entry(defaults, name, value)
        self.fingerprint.append(tuple(map(id, (function, *editable_parts(function), *defaults.values()))))

    def _items(self, container: Any, keys: Iterable[Any], path: str) -> list[_Entry]:
        entries = [(container, key, f"{path}.{key}" if path else str(key)) for key in keys]
        self.fingerprint.append(len(entries))
        return entries

    def _items_in_order(self, table: dict[Any, Any], path: str) -> list[_Entry]:
        """For a dict that code may loop over."""
        if len(table) > 1:
            self.watchlist.watch_order(table)
        return self._items(table, list(table), path)

    def _entries_in(self, value: Any, path: str) -> Iterator[_Entry]:
        if isinstance(value, nn.Module):
            yield from self._entries_in_module(value, path)
        elif isinstance(value, type):
            yield from self._entries_in_class(value)
        elif isinstance(value, types.FunctionType):
            yield from self._entries_in_function(value)
        elif (parts := _parts_of_wrapper(value)) is not None:
            yield from self._items(parts, range(len(parts)), path)
        elif isinstance(value, (set, frozenset, bytearray)) or hasattr(type(value), "__array_interface__"):
            contents = _Contents(value)
            self.watchlist.watch_entry(contents, None, contents[None])
            self.fingerprint.append(contents[None])
        elif isinstance(value, (dict, list, tuple, collections.deque)):
            if type(value) is not tuple:
                self.watchlist.watch_size(value)
            is_dict = isinstance(value, dict)
            yield from self._items_in_order(value, path) if is_dict else self._items(value, range(len(value)), path)  # type: ignore[arg-type]
            if hasattr(value, "__dict__") and not is_library(type(value).__module__):
                yield from self._entries_in_object(value, path)
        elif self._is_opaque(value):
            self.fingerprint.append(id(value))
            yield from self._wrapped_by(value)
            origin = type(value).__module__
            if is_library(origin) and (isinstance(value, _HIDDEN_STATE) or origin.startswith("numpy.random")):
                self.unwatchable = f"it can reach a {type(value).__name__}, whose state cannot be guarded ({path})"
        else:
            yield from self._entries_in_object(value, path)

    def _is_opaque(self, value: Any) -> bool:
        if isinstance(value, (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList)):
            return False
        origin = type(value).__module__
        constant = (
            isinstance(value, (enum.Enum, types.ModuleType)) or package_of(origin) in self._host.constant_packages
        )
        return constant or is_library(origin)

    def _entries_in_object(self, value: Any, path: str, skipped: Collection[str] = ()) -> Iterator[_Entry]:
        if id(type(value)) not in self.visited:
            yield (type(value),), 0, ""
        if hasattr(value, "__dict__"):
            self.watchlist.watch_type(value)
            if id(vars(value)) not in self._compared:
                self.watchlist.watch_size(vars(value))
            yield from self._items(vars(value), [name for name in vars(value) if name not in skipped], path)
        yield from self._items(Attributes(value), slot_names(type(value)), path)  # type: ignore[arg-type]

    def _entries_in_module(self, module: nn.Module, path: str) -> Iterator[_Entry]:
        self.modules.append((path, module))
        attributes, is_root = vars(module), module is self._root
        vouched, unread = self._host.vouch_for(module), self._host.ignored_attributes
        if is_root and vouched and vouched.way is not Way.LEND:  # the others stand for its call, which has begun
            vouched = None
        if not is_root and is_lora_layer(module):
            vouched, unread = vouched or Vouched(Way.LORA), unread | {STRENGTHS}
        unread |= vouched.unread if vouched else frozenset()
        unread = unread.union(self._stored.get(id(attributes), ()))
        skipped = _BOOKKEEPING | unread
        if "forward" in attributes and (is_root or vouched or is_own_forward(module, attributes["forward"])):
            skipped |= {"forward"}
        if vouched:
            self.vouched[module] = vouched
            self.fingerprint.append((id(module), vouched))  # graphs hold the layer itself, and not only its weights
        if vouched and vouched.way is Way.CALL:  # its objects are its own bookkeeping
            unread |= {name for name in attributes.keys() - skipped if type(attributes[name]) not in PLAIN_TYPES}

        stored_buffers = self._stored.get(id(attributes["_buffers"]), ())
        if not vouched:
            self.tables.append(Table(module, skipped.union(stored_buffers, ["training"])))

        hooks = () if is_root else HOOK_TABLES
        copy = {name: item for name, item in _copy_of(attributes, unread).items() if name not in _NEVER_READ}
        copy.update({name: dict(attributes[name]) or _EMPTY for name in ("_modules", *hooks)})
        copy.update({name: _EMPTY for name in TENSOR_TABLES if not attributes[name]})
        self.watchlist.watch_part(attributes, copy)
        self._compared.update({id(each): each for each in (attributes, attributes["_modules"])})
        self.fingerprint.extend(tuple(attributes[name]) for name in hooks)
        yield from self._entries_in_object(module, path, skipped | unread)
        yield from self._items_in_order(attributes["_modules"], path)
        for table in filter(None, map(attributes.get, TENSOR_TABLES)):
            self.watchlist.watch_size(table)
            moving = [name for name in table if vouched and vouched.moves(name) and table[name] is not None]
            self.fingerprint.extend((name, self.watchlist.watch_form(table, name)) for name in moving)
            yield from self._items(table, [name for name in table if name not in (*moving, *stored_buffers)], path)

    def _entries_in_class(self, kind: type) -> Iterator[_Entry]:
        self.fingerprint.append(id(kind))
        if is_library(kind.__module__) and not issubclass(kind, nn.Module):
            return
        if issubclass(kind, nn.Module):
            self.packages.add(package_of(kind.__module__))
        members, shared = vars(kind), _copies_of_members(kind)
        copy = _copy_of(members)  # compared by identity, since a member may be a list of tensors
        if not shared or shared[0].keys() != copy.keys() or any(shared[0][name] is not copy[name] for name in copy):
            shared[:] = [copy]
        self.watchlist.watch_table(members, shared[0])
        self._compared[id(members)] = members
        for name, member in members.items():
            if type(member) is types.FunctionType and id(member.__code__) not in self._code_that_ran:
                self._idle_methods.setdefault(id(member.__code__), []).append(((member,), 0, name))
                self.fingerprint.append((name, id(member.__code__)))
            elif not name.startswith("__") or callable(member):
                yield members, name, f"{kind.__name__}.{name}"
        yield from self._items(kind.__bases__, range(len(kind.__bases__)), "")

    def _entries_in_function(self, function: types.FunctionType) -> Iterator[_Entry]:
        if is_library(function.__globals__.get("__name__")):
            self._watch_by_identity(function)
            yield from self._wrapped_by(function)
        else:
            # Not by identity: some hosts make their wrappers anew for each job, from the same code and values.
            self.fingerprint.append((id(function.__code__), id(function.__globals__)))
            self.watchlist.watch_function(function)
            self._unopened.append(function)

    def _wrapped_by(self, decorator: Any) -> list[_Entry]:
        """A library's decorator holds no state of its own, but the function inside it may."""
        attributes = vars(decorator) if callable(decorator) and hasattr(decorator, "__dict__") else {}
        return self._items(attributes, attributes.keys() & {"__wrapped__"}, "")

    def _state_of(self, function: types.FunctionType) -> Iterator[_Entry]:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            is_for_super = name == "__class__"  # which no code assigns to
            yield ((cell.cell_contents,), 0, name) if is_for_super else (Attributes(cell), "cell_contents", name)
        self.watchlist.watch_size(vars(function))
        yield from self._items(vars(function), list(vars(function)), function.__name__)
        yield from self._items((function.__defaults__, function.__kwdefaults__), range(2), function.__name__)


def _copy_of(table: Any, unread: Collection[str] = ()) -> dict[str, Any]:
    return {name: _ANYTHING if name in unread or isinstance(item, Tensor) else item for name, item in table.items()}


@functools.lru_cache(maxsize=256)
def _copies_of_members(kind: type) -> list[dict[str, Any]]:
    """Holds the latest. All regions compare a class with the same copy, which then stays in the processor's cache."""
    return []


def _parts_of_wrapper(value: Any) -> tuple[Any, ...] | None:
    """What a thin, immutable wrapper stands for."""
    if isinstance(value, StandIn):
        return (without_stand_ins(value),)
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
