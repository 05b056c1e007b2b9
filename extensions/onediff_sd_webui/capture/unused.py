"""Finds the arguments that a function never reads, so that their values make no new kind of call."""

import dis
import inspect
from types import CodeType, MethodType
from typing import Any, NamedTuple

from torch import Tensor

from .host import Args, Kwargs

_LOOKS_AT_ITS_FRAME = frozenset({"locals", "vars", "eval", "exec", "currentframe", "_getframe"})
_MOST_KNOWN = 1024


class _Parameters(NamedTuple):
    code: CodeType  # so that its id stays taken
    unused: frozenset[str]
    other_keywords: str | None


_known: dict[int, _Parameters] = {}  # by id, since hashing code reads all of its names and constants


def without_unused(function: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """With None in their places."""
    code = getattr(function, "__code__", None)
    if type(code) is not CodeType:
        return args, kwargs
    _, unused, other_keywords = _known.get(id(code)) or _learn(code)
    if not unused:
        return args, kwargs
    by_position = code.co_varnames[isinstance(function, MethodType) : code.co_argcount]
    by_name = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]

    def kept(name: str | None, value: Any) -> Any:
        return None if name in unused and not isinstance(value, Tensor) else value

    args = (*map(kept, by_position, args), *args[len(by_position) :])
    return args, {name: kept(name if name in by_name else other_keywords, value) for name, value in kwargs.items()}


def _learn(code: CodeType) -> _Parameters:
    if len(_known) >= _MOST_KNOWN:
        _known.clear()
    _known[id(code)] = learned = _Parameters(code, _unused_parameters(code), inspect.getargs(code).varkw)
    return learned


def _unused_parameters(code: CodeType) -> frozenset[str]:
    if _LOOKS_AT_ITS_FRAME.intersection(code.co_names):
        return frozenset()
    used = set(code.co_cellvars)
    for each in dis.get_instructions(code):
        if "FAST" in each.opname:
            used.update(each.argval if isinstance(each.argval, tuple) else [each.argval])
    named, _, other_keywords = inspect.getargs(code)
    return frozenset(filter(None, [*named, other_keywords])) - used
