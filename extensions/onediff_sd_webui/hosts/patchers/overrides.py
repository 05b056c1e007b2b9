"""Makes each call of an attention override a graph break, so that the rest of its block stays compiled.

An override is foreign code. At a break it runs once for each call, on real tensors and the model's own options.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

KEY = "optimized_attention_override"
_OPTIONS, _FOR_CONTAINERS = "transformer_options", "container_function"


class _Thread(threading.local):
    override: Any = staticmethod(lambda: None)  # that of the region that was called last; weak, so it holds no model


_thread = _Thread()


def follow(options: dict[str, Any]) -> bool:
    """Before each call of a region with these options. Returns all that its graphs depend on of the override."""
    if type(override := options[KEY]) is not _Override:
        options[KEY] = override = _Override(override)  # the host makes this dict anew for each step
    override.options, _thread.override = options, weakref.ref(override)
    return _FOR_CONTAINERS in vars(override)


def original(override: Any) -> Any:
    return override.__wrapped__ if type(override) is _Override else override


class _Override:
    """Passes its calls through, unless a recorder listens."""

    def __init__(self, override: Any) -> None:
        self.__wrapped__ = override
        self.options: dict[str, Any] = {}
        if hasattr(override, _FOR_CONTAINERS):
            self.container_function = self._on_containers

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("__wrapped__"), name)

    def __call__(self, attention: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
        if not self._is_recorded(args[:1], kwargs):
            return self.__wrapped__(attention, *args, **kwargs)
        return _as_a_break(functools.partial(_with_tensors, attention), args, kwargs)

    def _on_containers(self, *args: Any, **kwargs: Any) -> Any:
        if not self._is_recorded((args[0].peek(),), kwargs):
            return self.__wrapped__.container_function(*args, **kwargs)
        operands = (*(each.take() for each in args[:3]), *args[3:])
        return _as_a_break(functools.partial(_with_containers, type(args[0])), operands, kwargs)

    def _is_recorded(self, operands: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return has_torch_function(operands) and _thread.override() is self and kwargs.get(_OPTIONS) is self.options


def _as_a_break(call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def optimized_attention_override(*args: Any, **kwargs: Any) -> Any:
        """A route keeps this, so it finds the override and the options of the present call."""
        options = (override := _thread.override()).options
        try:
            return call(override.__wrapped__, *args, **kwargs, transformer_options=options)
        finally:
            follow(options)  # the override may have called other regions

    del kwargs[_OPTIONS]
    vars(optimized_attention_override).update(breaks_the_graph=True)
    return handle_torch_function(optimized_attention_override, args[:1], *args, **kwargs)


def _with_tensors(attention: Callable[..., Tensor], override: Any, /, *args: Any, **kwargs: Any) -> Any:
    return override(attention, *args, **kwargs)


def _with_containers(kind: type, override: Any, /, *args: Any, **kwargs: Any) -> Any:
    return override.container_function(*map(kind, args[:3]), *args[3:], **kwargs)
