"""Finds the layers that other code has patched. A hook or a replaced forward must run on every call."""

import functools
import inspect
import types
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from .forwards import is_own_forward, without_stand_ins
from .host import Host, Trust
from .snapshot import HOOK_TABLES

_PLAIN_WEIGHTS = (nn.Parameter, Tensor, type(None))


def patch_on(host: Host, module: nn.Module, packages: Collection[str], *, is_root: bool) -> str | None:
    """In words for the user. The hooks and the `forward` of a region's own module lie outside it."""
    for table in () if is_root else HOOK_TABLES:
        for hook in vars(module)[table].values():
            if not host.hook_stays_within_the_call(hook):
                return f"it has a hook ({describe_callable(host, hook)})"
    # Extensions replace the `_forward` behind ldm's checkpointing as often as `forward` itself.
    for name in ("forward", "_forward"):
        method, own = getattr(type(module), name, None), vars(module).get(name)
        if not isinstance(method, types.FunctionType):
            continue
        if host.trust(method.__code__, method.__globals__, packages) is Trust.FOREIGN:
            return f"other code runs in it ({describe_callable(host, method)})"
        if own is None or (is_root and name == "forward") or is_own_forward(module, own, name):
            continue
        if not host.wraps_without_effect(module, own):
            return f"its forward was replaced ({describe_callable(host, own)})"
    kind: Any = type(module)
    return None if is_root or not _keeps_a_cache(kind) else "it keeps its results in a cache of its own"


def is_packed(host: Host, module: nn.Module, is_offloaded: bool) -> bool:
    """Whether it is a layer whose own code must unpack or fetch its weight. Such code changes nothing outside it.

    `is_offloaded`: so is a module around it.
    """
    attributes = vars(module)
    if any(attributes[table] for table in HOOK_TABLES):
        return False
    if (base := attributes["_modules"].get("base_layer")) is not None:  # peft's, whose merged copy would not fit
        return is_offloaded or is_packed(host, base, False)
    if host.fetches_weights(module):
        return True
    weights = attributes["_parameters"].values()
    is_a_layer = not attributes["_modules"] and is_own_forward(module, attributes.get("forward") or module.forward)
    return any(type(each) not in _PLAIN_WEIGHTS for each in weights) and is_a_layer


@functools.lru_cache(maxsize=1024)
def _keeps_a_cache(kind: Any) -> bool:
    """No guard could find the tensors in an `lru_cache`."""
    members = list(vars(kind).values())
    decorated = [each for each in members if isinstance(each, types.FunctionType) and hasattr(each, "__wrapped__")]
    cells = (cell for each in decorated for cell in each.__closure__ or ())
    return any(hasattr(each, "cache_info") for each in (*members, *(cell.cell_contents for cell in cells)))


def helpers_of(module: nn.Module) -> list[Any]:
    """The kinds of callable that it holds, such as its attention processor."""
    held = (innermost(value) for name, value in vars(module).items() if callable(value) and name != "_call_impl")
    return [getattr(each, "__code__", type(each)) for each in held]


def innermost(function: Any) -> Any:
    function = without_stand_ins(function)
    while isinstance(function, (functools.partial, types.MethodType)):
        function = function.func if isinstance(function, functools.partial) else function.__func__
    return function


def describe_callable(host: Host, function: Any) -> str:
    function = innermost(function)
    if isinstance(function, types.FunctionType):
        return host.describe(function.__code__, function.__globals__)
    call = inspect.getattr_static(type(function), "__call__", None)
    if isinstance(call, types.FunctionType):
        return host.describe(call.__code__.replace(co_name=type(function).__name__), call.__globals__)
    return f"a {type(function).__name__}"
