"""A stand-in for a module's `forward`, set on the instance so that classes, paths and state-dict keys stay."""

from collections.abc import Callable
from types import CodeType, FrameType, MethodType
from typing import Any

from torch import nn

_CALL = nn.Module._call_impl.__code__
_CALLERS = frozenset(map(id, (_CALL, *(each for each in _CALL.co_consts if isinstance(each, CodeType)))))


class StandIn:
    """Passes calls through to `function`, or else to whatever `forward` the module's class has at that moment."""

    __slots__ = ("__weakref__", "function", "module")  # or `functools.wraps` would copy its state to a wrapper

    def __init__(self, module: nn.Module | None, function: Callable[..., Any] | None) -> None:
        self.module = module
        self.function = function

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Under this name, `inspect.signature` finds it too."""
        if self.function is not None:
            return self.function
        forward: Callable[..., Any] = type(self.module).forward.__get__(self.module)  # type: ignore[union-attr]
        return forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.function is not None:
            return self.function(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)  # type: ignore[union-attr]  # Dynamo can trace this

    def shallow_copy_in(self, caller: FrameType) -> nn.Module | None:
        """The calling module, if it got this with the original's attributes, as `DataParallel`'s replicas do."""
        module: Any = caller.f_locals.get("self") if id(caller.f_code) in _CALLERS else None
        if module is None or module is self.module or self.module is None or self.function is not None:
            return None
        return module if module._forward_hooks is self.module._forward_hooks else None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or pickled module gets its own plain forward, and nothing that points at the original."""
        if self.function is None:
            return getattr, (self.module, "forward")
        return getattr, (self.function, "__call__")


def without_stand_ins(forward: Any) -> Any:
    while isinstance(forward, StandIn):
        forward = forward.__wrapped__
    return forward


def is_own_forward(module: nn.Module, forward: Any, name: str = "forward") -> bool:
    """Whether calling `forward` is the same as calling the class's method of that name on the module."""
    forward = without_stand_ins(forward)
    return isinstance(forward, MethodType) and forward == MethodType(getattr(type(module), name), module)
