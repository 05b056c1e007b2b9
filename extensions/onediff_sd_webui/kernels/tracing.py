"""Watches one real call of a kernel's wrapper, and notes its allocations, copies and launches."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .fields import Field

Launch = Callable[[bytes], None]  # takes the kernel's packed struct

# The torch calls that a plan can stand for. Any other may read or write values, and leaves the call without a plan.
_QUESTIONS = {"__get__", "__len__", "size", "dim", "numel", "stride", "storage_offset", "data_ptr", "element_size"}
VIEWS = {"__getitem__", "chunk", "expand", "narrow", "permute", "select", "slice", "split", "split_with_sizes"}
VIEWS |= {"transpose", "unbind"}
_ALLOCATIONS = {"empty", "empty_like", "new_empty"}
_REPEATABLE = {"as_strided", "view", "reshape", "contiguous", "clone", "add"}  # called again, unless they gave a view


class View(NamedTuple):
    """A tensor, described by where it lies in a buffer: one of the call's arguments, or a tensor that it made."""

    buffer: int
    offset: int  # in elements, from the buffer's first
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    element_size: int


class NewBuffer(NamedTuple):
    whole: View
    function: Callable[..., Tensor] | None  # None: a plain allocation
    args: Sequence[Any]
    kwargs: dict[str, Any]


class Launched(NamedTuple):
    launch: Launch
    fields: Sequence[View | int | float | None]


class Condition(NamedTuple):
    """Something besides its arguments that the call depended on, such as which kernels were loaded."""

    read: Callable[[], object]
    value: object


class Trace(TorchFunctionMode):
    """What a call did, in terms of its arguments' layouts. The arguments must be distinct objects."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        super().__init__()
        self.is_complete = True  # whether the steps are all that the call did
        self.steps: list[NewBuffer | Launched] = []
        self.conditions: list[Condition] = []
        self.alignment = 1  # in bytes, if the call looked at addresses
        self._buffers = list(arguments)
        self._known = {id(each): (each, at) for at, each in enumerate(arguments) if isinstance(each, Tensor)}
        self._is_paused = False

    def run(self, function: Callable[..., Any]) -> tuple[Any, Any]:
        """The function's result, and the same with a `View` for each tensor."""
        before = _current.set(self)
        try:
            with self:
                result = function(*self._buffers)
            is_several = type(result) in (tuple, list)
            return result, type(result)(map(self._described, result)) if is_several else self._described(result)
        finally:
            _current.reset(before)
            self._buffers, self._known = [], {}

    def depends_on(self, read: Callable[[], object], value: object) -> None:
        if not any(each.value is value for each in self.conditions):
            self.conditions.append(Condition(read, value))

    def allocate(self, make: Callable[[], Tensor]) -> Tensor:
        """For memory that does not come from torch's allocator."""
        with self.paused():
            self._add_buffer(made := make(), make, (), {})
        return made

    def note_launch(self, launch: Launch, fields: Sequence[Field]) -> None:
        with self.paused():
            self.steps.append(Launched(launch, [self._described(each) for each in fields]))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "").partition(".")[0]
        is_an_alias = name == "__get__" and isinstance(result, Tensor)  # `x.data`, for which no view may stand
        if self._is_paused or not self.is_complete or (name in _QUESTIONS and not is_an_alias):
            return result
        results = result if isinstance(result, (tuple, list)) else [result]
        if name in _ALLOCATIONS:
            self._add_buffer(result, None, (), {"dtype": result.dtype, "device": result.device})
        elif not args or id(args[0]) not in self._known:
            self._give_up()
        elif (name in VIEWS or name in _REPEATABLE) and all(_is_view_of(args[0], each) for each in results):
            self._known.update({id(each): (each, self._known[id(args[0])][1]) for each in results})
        elif (is_an_alias or name in _REPEATABLE) and not any(
            isinstance(each, Tensor) for each in (kwargs or {}).values()
        ):
            self._add_buffer(result, func, [self._described(each) for each in args], kwargs or {})
        else:
            self._give_up()
        return result

    def _add_buffer(self, made: Tensor, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._known[id(made)] = made, len(self._buffers)
        self._buffers.append(made)
        self.steps.append(NewBuffer(self._described(made), function, args, kwargs))

    def _described(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._known:
            self._give_up()
            return None
        buffer = self._known[id(value)][1]
        offset = int(value.storage_offset() - self._buffers[buffer].storage_offset())
        return View(buffer, offset, tuple(value.shape), value.stride(), value.element_size())

    def _give_up(self) -> None:
        self.is_complete = False


def _is_view_of(source: Tensor, result: Tensor) -> bool:
    """An empty tensor has no address to tell by."""
    shares_memory = result.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()
    return shares_memory and bool(result.numel()) and result.dtype == source.dtype


_current: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("onediff_trace", default=None)
current_trace = _current.get
