"""The ambient state around a call: autocast, gradients, tracers and the garbage collector."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

if hasattr(torch, "get_autocast_dtype"):  # from torch 2.4
    _HAS_MPS = torch.backends.mps.is_built()
    _AUTOCAST_KINDS = list(filter(torch.amp.autocast_mode.is_autocast_available, ("cuda", "cpu", "mps", "xpu")))

    def autocast_state() -> dict[str, torch.dtype]:
        """The low precision of each device type on which autocast is on."""
        if not (torch._C._is_any_autocast_enabled() or _HAS_MPS):  # which that function overlooks
            return {}
        return {kind: torch.get_autocast_dtype(kind) for kind in filter(torch.is_autocast_enabled, _AUTOCAST_KINDS)}

else:

    def autocast_state() -> dict[str, torch.dtype]:
        state = {}
        if torch.is_autocast_enabled():
            state["cuda"] = torch.get_autocast_gpu_dtype()
        if torch.is_autocast_cpu_enabled():
            state["cpu"] = torch.get_autocast_cpu_dtype()
        return state


# Dynamo makes this true in the code that it traces.
is_traced_by_dynamo: Callable[[], bool] = getattr(torch.compiler, "is_dynamo_compiling", torch._utils.is_compiling)
_NO_CHANGE = contextlib.nullcontext()


def plain_torch() -> contextlib.AbstractContextManager[None]:
    """No gradients and no autocast: a graph spells out its own casts."""
    return _switched_off() if torch.is_grad_enabled() or autocast_state() else _NO_CHANGE


@contextlib.contextmanager
def _switched_off() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        for device_type in autocast_state():
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


class Ambient(NamedTuple):
    """The modes of torch that a call ran under."""

    autocast: dict[str, torch.dtype]
    gradients: bool
    inference: bool

    @classmethod
    def now(cls) -> Ambient:
        return cls(autocast_state(), torch.is_grad_enabled(), torch.is_inference_mode_enabled())

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Under this state, whatever the present one is."""
        now = self.now()
        if now == self:
            return function(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            if now.inference != self.inference:
                stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.gradients))
            for kind in now.autocast.keys() | self.autocast.keys():
                stack.enter_context(torch.autocast(kind, self.autocast.get(kind), enabled=kind in self.autocast))
            return function(*args, **kwargs)


@contextlib.contextmanager
def no_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def another_tracer_is_active() -> bool:
    """Tracers, counters and `with torch.device(...)` all need to see the model's real calls."""
    return bool(
        torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state()
    )
