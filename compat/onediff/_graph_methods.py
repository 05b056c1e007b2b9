"""Gives what was compiled the original's methods, for as long as it stays compiled."""

import contextlib
import functools
import types
import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn

from onediff_sd_webui.runtime.model import CompiledModel

from ._graph_files import load_graph, save_graph
from ._modes import turn_on_int8

_FILE_METHODS = {"save_graph": save_graph, "load_graph": load_graph}
_METHODS: dict[str, Any] = {**_FILE_METHODS, "apply_online_quant": turn_on_int8}
_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # those that have the methods now


def add_to_module(module: nn.Module) -> None:
    """They go when its compiled model is released, which every way of restoring it does."""
    model = CompiledModel.of(module)
    if model is None or module in _modules:
        return
    attributes = vars(module)
    shadowed = {name: attributes[name] for name in _METHODS if name in attributes}

    def release() -> None:
        del vars(model)["release"]
        _modules.discard(module)
        for name in _METHODS:
            attributes.pop(name, None)
        attributes.update(shadowed)
        model.release()

    vars(model)["release"] = release
    attributes.update({name: functools.partial(method, module) for name, method in _METHODS.items()})
    _modules.add(module)


@contextlib.contextmanager
def kept_on_modules() -> Iterator[None]:
    """For compiling modules again, which releases their earlier compiled models."""
    modules = list(_modules)
    try:
        yield
    finally:
        for module in modules:
            add_to_module(module)


def add_to_function(compiled: object) -> None:
    """Through a subclass, since it takes no attributes, and `restore` would not recognise a wrapper."""
    kind: type = type(compiled)
    compiled.__class__ = _subclass_of(kind)


@functools.cache
def _subclass_of(kind: type) -> type:
    return type(
        kind.__name__, (kind,), {"__slots__": (), "__get__": _bound, "__getattr__": _of_original, **_FILE_METHODS}
    )


def _bound(compiled: Any, instance: object, _owner: type | None = None) -> Any:
    """So that `compile` can decorate a method."""
    return compiled if instance is None else types.MethodType(compiled, instance)


def _of_original(compiled: Any, name: str) -> Any:
    if name not in functools.WRAPPER_ASSIGNMENTS:
        raise AttributeError(f"a compiled function has no attribute {name!r}")
    return getattr(compiled.__wrapped__, name)
