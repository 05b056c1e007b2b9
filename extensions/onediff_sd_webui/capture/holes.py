"""A hole is a call that a graph makes for real, each time: a patched layer, a patch, or an op that it cannot hold.

This is how a recording hears of such a call before it begins.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import nn

Listener = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # makes the call, and returns its result
_CALL = "_call_impl"  # the method that runs a module's hooks and its forward
_thread = threading.local()


class Hole:
    """A host wraps a patch in this. Outside a recording it only passes calls through."""

    __slots__ = ("cause", "function")

    def __init__(self, function: Callable[..., Any], cause: str) -> None:
        self.function = function
        self.cause = cause  # completes "runs outside the graph because ..."

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _announce(self, *args, **kwargs)


def function_of(callee: Any) -> Callable[..., Any]:
    if isinstance(callee, nn.Module):
        return functools.partial(getattr(type(callee), _CALL), callee)
    function: Callable[..., Any] = callee.function if isinstance(callee, Hole) else callee
    return function


def _announce(callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    listener, modules = getattr(_thread, "listening", (None, ()))
    if listener and (callee in modules or isinstance(callee, Hole)):  # or it is a hole only to a region further out
        return listener(callee, args, kwargs)
    return function_of(callee)(*args, **kwargs)


@contextlib.contextmanager
def heard_by(listener: Listener | None, modules: Collection[nn.Module] = ()) -> Iterator[None]:
    """On this thread, calls of these modules and of any `Hole` go to the listener."""
    before, _thread.listening = getattr(_thread, "listening", (None, ())), (listener, modules)
    ours = [module for module in modules if _CALL not in vars(module)]
    for module in ours:
        vars(module)[_CALL] = functools.partial(_announce, module)
    try:
        yield
    finally:
        _thread.listening = before
        for module in ours:
            vars(module).pop(_CALL, None)
