"""Finds the layers that other code has patched. No graph spans one, so that code meets the model's own Python."""

import functools
import inspect
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from torch import nn

from ..graph.nodes import Ineligible
from . import bytecode
from .forwards import is_own_forward, without_stand_ins
from .host import Host, Trust, package_of
from .stored import KnownStores
from .vouched import HOOK_TABLES, Way

UNDER_TORCH_COMPILE = "torch.compile runs it"
FOREIGN_CODE, _HOOKED, _REPLACED = "other code runs in it", "it has a hook", "its forward was replaced"
WRAPPED = (_HOOKED, _REPLACED)  # the causes for which other code sees a layer's arguments and its result
_FETCHED_AS_A_WHOLE = "its weights are fetched a block at a time"


class Patched(Ineligible):
    """The region is divided: its own Python runs, and graphs answer for the layers that this calls."""

    def __init__(
        self, cause: str, layers: Mapping[str, str] | None = None, persists: Callable[[], bool] | None = None
    ) -> None:
        super().__init__(cause)
        self.layers = layers or {}  # the causes to tell the user, by path within the region
        self.persists = persists  # a quick check, which spares the guards; without one, only this kind of call is meant


class _Sighting(NamedTuple):
    cause: str
    caller: tuple[types.CodeType, dict[str, Any]]  # the code that called the foreign code, and its globals
    surroundings: list[Any]


class PatchFinder:
    """One for all regions of a model, so that foreign code or a store that one recording has met surprises no other."""

    def __init__(self, host: Host) -> None:
        self.stores = KnownStores()
        self._host = host
        self._sightings: weakref.WeakKeyDictionary[nn.Module, _Sighting] = weakref.WeakKeyDictionary()

    def refuse_any(self, modules: Iterable[tuple[str, nn.Module]], root: nn.Module | None) -> None:
        """`modules` come with their paths. The hooks and the `forward` of `root` lie outside the region."""
        modules = list(modules)
        packages = packages_of(module for _, module in modules)
        checks = {path: functools.partial(self.cause_in, each, packages, each is root) for path, each in modules}
        if found := {path: cause for path, check in checks.items() if (cause := check())}:
            told = {path: cause for path, cause in found.items() if cause != _FETCHED_AS_A_WHOLE}
            path, cause = next(iter((told or found).items()))
            raise Patched(cause, told, _quickly(dict(modules)[path], checks[path], cause))

    def note(self, module: nn.Module, cause: str, caller: types.FrameType) -> None:
        """Foreign code ran in it. It counts as patched until something around that call is replaced."""
        site = caller.f_code, caller.f_globals
        self._sightings[module] = _Sighting(cause, site, self._surroundings(module, *site))

    def knows(self, module: nn.Module) -> bool:
        return module in self._sightings

    def cause_in(self, module: nn.Module, packages: Collection[str], is_root: bool = False) -> str | None:
        """In words for the user."""
        host, attributes = self._host, vars(module)
        for table in () if is_root else HOOK_TABLES:
            for hook in attributes[table].values():
                if not host.hook_stays_within_the_call(hook):
                    return f"{_HOOKED} ({describe_callable(host, hook)})"
        if attributes.get("_compiled_call_impl") and not is_root:
            return UNDER_TORCH_COMPILE
        # Extensions replace the `_forward` behind ldm's checkpointing as often as `forward` itself.
        for name in ("forward", "_forward"):
            if cause := self._cause_in_method(module, name, packages, is_root):
                return cause
        if self._sightings and (seen := self._sightings.get(module)):
            if seen.surroundings == self._surroundings(module, *seen.caller):
                return seen.cause
            del self._sightings[module]
        kind: Any = type(module)
        return "it keeps its results in a cache of its own" if _keeps_a_cache(kind) else host.patch_in(module)

    def _cause_in_method(self, module: nn.Module, name: str, packages: Collection[str], is_root: bool) -> str | None:
        host, method, own = self._host, getattr(type(module), name, None), vars(module).get(name)
        if not isinstance(method, types.FunctionType):
            return None
        if host.trust(method.__code__, method.__globals__, packages) is Trust.FOREIGN:
            return f"{FOREIGN_CODE} ({describe_callable(host, method)})"
        if own is None or (is_root and name == "forward") or is_own_forward(module, own, name):
            return None
        if name == "forward" and (vouched := host.vouch_for(module)):
            return _FETCHED_AS_A_WHOLE if vouched.way is Way.AROUND else None
        is_idle = host.wraps_without_effect(module, own)
        return None if is_idle else f"{_REPLACED} ({describe_callable(host, own)})"

    def _surroundings(self, module: nn.Module, code: types.CodeType, namespace: dict[str, Any]) -> list[Any]:
        """The kinds of callable that the module and its class hold, and that the code names."""
        unread = self._host.ignored_attributes
        held = [value for name, value in vars(module).items() if name != "forward" and name not in unread]
        held += vars(type(module)).values()
        for first, *others in bytecode.global_chains(code):
            held.append(namespace.get(first))
            for name in others:
                held.append(inspect.getattr_static(held[-1], name, None))
        callables = map(innermost, filter(callable, held))
        return [self._host.token(), *(getattr(each, "__code__", type(each)) for each in callables)]


def _quickly(module: nn.Module, find_cause: Callable[[], str | None], cause: str) -> Callable[[], bool]:
    """Whether the patch persists. Most are a replaced `forward`, and a divided region asks on every call."""
    attributes, forward = vars(module), vars(module).get("forward")
    is_that = cause.startswith(_REPLACED) and forward is not None and "_forward" not in attributes
    return lambda: (is_that and attributes.get("forward") is forward) or find_cause() is not None


def packages_of(modules: Iterable[nn.Module]) -> set[str]:
    """Those whose code is the model's own."""
    kinds = {kind for each in set(map(type, modules)) for kind in each.__mro__ if issubclass(kind, nn.Module)}
    return {package_of(kind.__module__) for kind in kinds}


@functools.lru_cache(maxsize=1024)
def _keeps_a_cache(kind: Any) -> bool:
    """No guard could find the tensors in an `lru_cache`."""
    members = list(vars(kind).values())
    decorated = [each for each in members if isinstance(each, types.FunctionType) and hasattr(each, "__wrapped__")]
    cells = (cell for each in decorated for cell in each.__closure__ or ())
    return any(hasattr(each, "cache_info") for each in (*members, *(cell.cell_contents for cell in cells)))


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
