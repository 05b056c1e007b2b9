"""Runs a model's code without its arithmetic, for as long as the layout of each result is known from an earlier run.

Such a call is only logged, and gives a lazy tensor: one with the right layout and no values. Before anything can read
a value, the log is run and the lazy tensors are filled. If a cached graph fills them first, it is never run.

The log always runs with xformers, with layers that call the host, and with --upcast-sampling or manual casting.
"""

import hashlib
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..graph.ambient import Ambient
from ..graph.numbers import free_types
from .canonical import (
    is_cast,
    is_random,
    name_of,
    only_asks_for_metadata,
    pure_op,
    tensors_in,
    writes_first_argument,
)
from .library_ops import is_another_librarys
from .structure import PLAIN_TYPES, is_numpy_number, map_leaves

VIEW, WRITE = "view", "write"
_PARTS = "parts"
# By kind of call: VIEW, WRITE, its result's shape, strides, dtype and device, or for a tuple those under _PARTS.
Layouts = dict[str, Any]
_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


class _Lazy:
    """Stands for a tensor in the log, without keeping it alive."""

    def __init__(self, tensor: Tensor, is_scratch: bool) -> None:
        self.tensor = weakref.ref(tensor)
        self.is_scratch = is_scratch
        self.value: Tensor | None = None
        self.last_use = 0


class _Logged(NamedTuple):
    function: Any
    arguments: Any
    results: list[_Lazy]
    layout: Any
    ambient: Ambient


class Deferral:
    """Makes or logs the torch calls of one recording."""

    def __init__(self, known: Mapping[str, Any]) -> None:
        self.learned: Layouts = {}
        self.has_computed = False
        self.is_dry = False  # no value matters, so no call is logged, and none that could raise for a value is made
        self.error: BaseException | None = None  # of the log, after which lazy tensors stay lazy
        self.owes_a_write = False  # the log holds one to the caller's memory
        self._known = dict(known)
        self._log: list[_Logged] = []
        self._lazy: dict[int, _Lazy] = {}

    def run(
        self,
        function: Any,
        args: Any,
        kwargs: Any,
        written: Sequence[Tensor],
        inputs: list[Tensor],
        *,
        is_scratch: bool,
        may_allocate: bool,
        is_vouched: bool = False,
    ) -> Any:
        """`inputs` are those of `written` that belong to the caller. `is_scratch`: nothing keeps the result.

        `may_allocate`: no C++ code is waiting to read or write it. `is_vouched`: it is an op of a trusted library.
        """
        if only_asks_for_metadata(function, args, kwargs):
            return function(*args, **kwargs)
        ambient = Ambient.now()
        key = _key(function, args, kwargs, ambient)
        layout, operands = self._known.get(key or ""), list(tensors_in((args, kwargs)))
        if self.is_dry and layout == WRITE:
            return None if name_of(function) == "__setitem__" else args[0]
        if self.is_dry and isinstance(layout, (list, dict)):
            return map_leaves(_allocate_all(layout), lambda each: each if each.is_floating_point() else each.zero_())
        if layout and not is_vouched and not _may_wait(function, args, kwargs):
            layout = None
        if layout == VIEW:
            result = function(*args, **kwargs)
            if any(map(self._find, operands)) and not any(result is each for each in operands):
                self._add(function, args, kwargs, result, VIEW, ambient, is_scratch)
            return result
        if layout == WRITE and all(self._find(each) or _is_in(each, inputs) for each in written or args[:1]):
            self.owes_a_write |= bool(inputs)
            self._add(function, args, kwargs, None, WRITE, ambient, is_scratch)
            return None if name_of(function) == "__setitem__" else args[0]
        if isinstance(layout, (list, dict)) and may_allocate:
            result = _allocate_all(layout)
            self._add(function, args, kwargs, result, layout, ambient, is_scratch)
            return result
        if operands:
            self.catch_up()
        result = function(*args, **kwargs)
        found = WRITE if written else _layout_of(function, kwargs, operands, result)
        self.has_computed |= found not in (None, VIEW)
        if key and found:
            self.learned[key] = found
        return map_leaves(result, _as_its_own_base) if isinstance(found, (list, dict)) else result

    def catch_up(self) -> None:
        """Do the arithmetic."""
        log, lazy = self._log, self._lazy
        self.forget()
        if not log:
            return
        try:
            for position, (function, arguments, results, layout, ambient) in enumerate(log):
                self.has_computed |= layout != VIEW
                used: list[_Lazy] = []
                result = ambient.call(function, *map_leaves(arguments, _values_into(used)))
                for at, (each, value) in enumerate(zip(results, tensors_in(result), strict=False)):
                    each.value = value if isinstance(layout, str) else _laid_out(value, _parts_of(layout)[at])
                for each in (*used, *results):
                    if each.last_use <= position and each.tensor() is None:
                        each.value = None
        except BaseException as error:
            self.error = error
            raise
        for each in lazy.values():
            if (tensor := each.tensor()) is not None and each.value is not None:
                tensor.data = each.value

    def has_others_than(self, filled: Collection[Tensor]) -> bool:
        """Whether a lazy tensor would be left if these were given their values."""
        storages = {_storage(each) for each in filled}
        alive = (each.tensor() for each in self._lazy.values() if not each.is_scratch)
        return any(each is not None and _storage(each) not in storages for each in alive)

    def is_lazy(self, tensor: Tensor) -> bool:
        return self._find(tensor) is not None

    def use_what_was_learned(self) -> Mapping[str, Any]:
        """Between pieces, of which a later one may equal an earlier one. Returns all known layouts."""
        self._known.update(self.learned)
        return self._known

    def forget(self) -> None:
        self._log, self._lazy, self.owes_a_write = [], {}, False

    def _find(self, tensor: Tensor) -> _Lazy | None:
        found = self._lazy.get(id(tensor))
        return found if found is not None and found.tensor() is tensor else None

    def _add(
        self, function: Any, args: Any, kwargs: Any, result: Any, layout: Any, ambient: Ambient, is_scratch: bool
    ) -> None:
        def stand_in(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if (lazy := self._find(value)) is None:
                # Another object, since which tensors are alive decides where a graph ends. A write counts as a version.
                return value.detach() if layout == WRITE else value.data
            lazy.last_use = len(self._log)
            return lazy

        arguments, results = map_leaves((args, kwargs), stand_in), []
        for tensor in tensors_in(result):
            self._lazy[id(tensor)] = lazy = _Lazy(tensor, is_scratch)
            results.append(lazy)
        self._log.append(_Logged(function, arguments, results, layout, ambient))


def are_layouts(table: Any) -> bool:
    """For what a file holds."""

    def is_layout(each: Any) -> bool:
        shape, strides, dtype, device = each
        are_sizes = len(shape) == len(strides) and all(type(side) is int and side >= 0 for side in (*shape, *strides))
        return are_sizes and dtype in _DTYPES and bool(torch.device(device).type)

    try:
        return all(each in (VIEW, WRITE) or all(map(is_layout, _parts_of(each))) for each in table.values())
    except (AttributeError, KeyError, TypeError, ValueError, RuntimeError):
        return False


def _values_into(used: list[_Lazy]) -> Callable[[Any], Any]:
    def value_of(each: Any) -> Any:
        if not isinstance(each, _Lazy):
            return each
        used.append(each)
        return each.value

    return value_of


def _key(function: Any, args: Any, kwargs: Any, ambient: Ambient) -> str | None:
    """All that decides the layout of a call's result. None if an argument cannot be described."""
    free, is_plain = free_types(pure_op(function)), True
    is_real = bool(args) and isinstance(args[0], Tensor) and args[0].is_floating_point()  # whatever a number's type

    def describe(value: Any) -> Any:
        nonlocal is_plain
        if isinstance(value, Tensor):
            is_plain &= _is_plain(value) and value.layout == torch.strided
            return is_plain and (*value.shape, value.stride(), value.dtype, value.device)
        is_plain &= type(value) in PLAIN_TYPES or is_numpy_number(value)
        return (is_real or type(value)) if type(value) in free else value

    described = map_leaves((args, kwargs), describe)
    name = function if hasattr(function, "_schema") else (name_of(function), getattr(function, "__module__", None))
    text = str((name, described, ambient.autocast, torch.get_default_dtype())) if is_plain else None
    return text and hashlib.blake2b(text.encode(), digest_size=10).hexdigest()


def _layout_of(function: Any, kwargs: Any, operands: list[Tensor], result: Any) -> Any:
    parts = list(tensors_in(result))
    if any(type(each) is not Tensor or each.layout != torch.strided for each in parts if not _is_in(each, operands)):
        return None
    if writes_first_argument(function, kwargs):
        return WRITE
    if _is_in(result, operands):
        return VIEW if is_cast(function) or name_of(function) in ("dropout", "flatten", "real") else None
    storages = {_storage(each) for each in operands if each.layout == torch.strided and _is_plain(each)}
    if parts and all(_storage(each) in storages for each in parts):
        return VIEW
    if any(each.is_conj() for each in parts):
        return None
    layouts = [[list(each.shape), list(each.stride()), str(each.dtype), str(each.device)] for each in parts]
    if isinstance(result, Tensor):
        return layouts[0]
    is_flat = type(result) is tuple and all(isinstance(each, Tensor) for each in result)
    return {_PARTS: layouts} if is_flat and len(set(map(_storage, parts)) - storages) == len(parts) > 0 else None


def _may_wait(function: Any, args: Any, kwargs: Any) -> bool:
    """An error that depends on a value, as with an index, must be raised where the model's code could catch it."""
    op = pure_op(function)
    positions = args[1:2] if name_of(function) == "__setitem__" else (args, kwargs)
    has_positions = any(not each.is_floating_point() for each in tensors_in(positions))
    if has_positions and any(word in name_of(function) for word in ("item", "index", "gather", "scatter", "embedding")):
        return next(tensors_in(args[1:]), None) is None
    if writes_first_argument(function, kwargs) and op is None and "inplace" not in kwargs:
        return False
    return not (is_random(function) or is_another_librarys(function) or kwargs.get("out") is not None)


def _as_its_own_base(tensor: Tensor) -> Tensor:
    """As a lazy one is, so that its views keep it alive in every run. `linear` gives a view of a hidden matrix."""
    return tensor if tensor._base is None or tensor.requires_grad else tensor.data


def _parts_of(layout: Any) -> Any:
    return layout[_PARTS] if isinstance(layout, dict) else [layout]


def _allocate_all(layout: Any) -> Any:
    return tuple(map(_allocate, layout[_PARTS])) if isinstance(layout, dict) else _allocate(layout)


def _allocate(layout: Any) -> Tensor:
    shape, strides, dtype, device = layout
    return torch.empty_strided(shape, strides, dtype=_DTYPES[dtype], device=device)


def _laid_out(value: Tensor, layout: Any) -> Tensor:
    """As the model's code has seen it. torch's settings can change a result's strides."""
    if [list(value.shape), str(value.dtype)] != layout[::2]:
        raise RuntimeError("OneDiff's cache holds a wrong shape for one of torch's results; please clear the cache")
    return value if list(value.stride()) == layout[1] and not value.storage_offset() else _allocate(layout).copy_(value)


def _is_in(tensor: Any, tensors: list[Tensor]) -> bool:
    return any(tensor is each for each in tensors)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _is_plain(tensor: Tensor) -> bool:
    """A quantised weight that the host has fetched has no memory of its own."""
    return type(tensor) in (Tensor, torch.nn.Parameter)
