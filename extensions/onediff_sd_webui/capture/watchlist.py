"""The state that a region's graphs rest on, as flat lists, so that checking all of it is a few loops inside C."""

import functools
import itertools
import operator
import types
from typing import Any

import torch
from torch import Tensor

_describe_tensor = operator.attrgetter("__class__", "dtype", "shape", "device")
_form_of = operator.attrgetter("dtype", "shape")
editable_parts = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")  # as autoreload replaces them
_chained = itertools.chain.from_iterable
_getter_of = functools.lru_cache(maxsize=1024)(operator.itemgetter)  # shared, so it stays in the processor's cache
_pick = getattr(operator, "call", operator.itemgetter.__call__)  # the first is faster, from Python 3.11


class Watchlist:
    """Holds what each watched thing was, and tells whether all still are. It holds no tensor, so none is kept alive."""

    def __init__(self) -> None:
        self.tensor_ids: list[int] = []
        self._tensor_entries: tuple[list[Any], list[Any]] = [], []  # containers, and their keys
        self._tensor_descriptions: list[Any] = []
        self._slot_of: dict[int, int] = {}
        self._ties: list[int] = []  # for each slot, the first that holds the same tensor
        self._form_entries: tuple[list[Any], list[Any]] = [], []
        self._forms: list[Any] = []
        self._entries: tuple[list[Any], list[Any]] = [], []
        self._values: list[Any] = []
        self._tables: list[Any] = []
        self._table_copies: list[dict[Any, Any]] = []
        self._parts: tuple[list[Any], list[Any]] = [], []  # getters, and their tables
        self._part_values: list[tuple[Any, ...]] = []
        self._sized: list[Any] = []
        self._sizes: list[int] = []
        self._ordered: list[Any] = []
        self._key_order: list[Any] = []
        self._objects: list[Any] = []
        self._types: list[type] = []
        self._functions: list[types.FunctionType] = []
        self._function_parts: list[Any] = []

    def watch_tensor(self, container: Any, key: Any) -> Any:
        """Gives it the next slot. Returns all that is watched of it."""
        tensor = container[key]
        _append(self._tensor_entries, container, key)
        self._ties.append(self._slot_of.setdefault(id(tensor), len(self.tensor_ids)))
        self.tensor_ids.append(id(tensor))
        self._tensor_descriptions.append(_describe_tensor(tensor))
        return self._ties[-1], self._tensor_descriptions[-1]

    def watch_form(self, container: Any, key: Any) -> Any:
        """Of a weight that the host may move at any time. It gets no slot, so no graph takes it."""
        _append(self._form_entries, container, key)
        self._forms += _forms_at([container], [key])
        return self._forms[-1]

    def watch_entry(self, container: Any, key: Any, value: Any) -> None:
        _append(self._entries, container, key)
        self._values.append(value)

    def watch_table(self, table: Any, copy: dict[Any, Any]) -> None:
        """Comparing a dict with a copy takes half the time of comparing its entries one by one."""
        self._tables.append(table)
        self._table_copies.append(copy)

    def watch_part(self, table: dict[Any, Any], copy: dict[Any, Any]) -> None:
        """Its size, and only the entries in `copy`. Each that is left out spares the check a cache miss."""
        _append(self._parts, _getter_of(*copy), table)
        self._part_values.append(tuple(copy.values()))
        self.watch_size(table)

    def watch_size(self, container: Any) -> None:
        self._sized.append(container)
        self._sizes.append(len(container))

    def watch_order(self, table: dict[Any, Any]) -> None:
        self._ordered.append(table)
        self._key_order.extend(table)

    def watch_type(self, value: Any) -> None:
        self._objects.append(value)
        self._types.append(type(value))

    def watch_function(self, function: types.FunctionType) -> None:
        self._functions.append(function)
        self._function_parts += editable_parts(function)

    def spoil(self) -> None:
        """From now on it counts as touched."""
        self.watch_entry((None,), 0, self)

    def tensors(self) -> list[Tensor]:
        """As they are now, by slot."""
        return list(map(operator.getitem, *self._tensor_entries))

    def slot_of(self, tensor: Tensor) -> int | None:
        slot, (containers, keys) = self._slot_of.get(id(tensor)), self._tensor_entries
        return slot if slot is not None and containers[slot][keys[slot]] is tensor else None

    def tensors_if_untouched(self) -> list[Tensor] | None:
        try:
            tensors = self.tensors()
            is_untouched = (
                self._table_copies == self._tables
                and self._part_values == list(map(_pick, *self._parts))
                and list(map(len, self._sized)) == self._sizes
                and list(_chained(self._ordered)) == self._key_order
                and all(map(operator.is_, map(operator.getitem, *self._entries), self._values))
                and all(map(operator.is_, _chained(map(editable_parts, self._functions)), self._function_parts))
                and list(map(type, self._objects)) == self._types
                and list(map(_describe_tensor, tensors)) == self._tensor_descriptions
                and (list(map(id, tensors)) == self.tensor_ids or self._follow(tensors))
                and (not self._forms or _forms_at(*self._form_entries) == self._forms)
            )
        except Exception:  # a missing key, or a new value that cannot be compared
            return None
        return tensors if is_untouched else None

    def reading(self) -> list[Any]:
        """The watched objects as they are now. Two readings hold the same objects unless something changed between."""
        try:
            held = _chained(table.values() for table in (*self._tables, *self._parts[1]))
            return [*held, *map(operator.getitem, *self._entries), *_chained(self._sized)]
        except Exception:
            return []

    def _follow(self, tensors: list[Tensor]) -> bool:
        """Other tensors of the same form are no change, unless they are tied differently."""
        ids, slot_of = list(map(id, tensors)), dict[int, int]()
        if list(map(slot_of.setdefault, ids, itertools.count())) != self._ties:
            return False
        self.tensor_ids, self._slot_of = ids, slot_of
        return True


def _append(entries: tuple[list[Any], list[Any]], container: Any, key: Any) -> None:
    entries[0].append(container)
    entries[1].append(key)


def _forms_at(containers: list[Any], keys: list[Any]) -> list[Any]:
    with torch._C.DisableTorchFunctionSubclass():  # or each attribute of a quantised weight costs a Python call
        return list(map(_form_of, map(operator.getitem, containers, keys)))
