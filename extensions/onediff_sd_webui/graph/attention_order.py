"""The order in which torch tries its attention backends. It is one setting for the whole process."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Order = tuple[str, ...]  # the enabled backends, the preferred one first
MATH = "math"
NOTED_ORDER = "attention_order"  # in the `meta` of a recorded attention; it is no part of the graph's text

_NUMBERS = {"flash": 1, "efficient": 2, MATH: 0, "cudnn": 3}  # as in torch's SDPBackend, and in its usual order
_SWITCHES = {
    name: (getattr(torch._C, f"_get_{word}_sdp_enabled"), getattr(torch._C, f"_set_sdp_use_{word}"))
    for name, word in zip(_NUMBERS, ("flash", "mem_efficient", "math", "cudnn"), strict=True)
    if hasattr(torch._C, f"_get_{word}_sdp_enabled")
}
# Before torch 2.6 the order is fixed.
_get_priority: Callable[[], list[int]] = getattr(torch._C, "_get_sdp_priority_order", lambda: [*_NUMBERS.values()])
_set_priority: Callable[[list[int]], None] = getattr(torch._C, "_set_sdp_priority_order", lambda _: None)
_lock = threading.Lock()  # or one thread would put back what another had set
_Result = TypeVar("_Result")


def order_in_force() -> Order:
    priority = _get_priority()
    enabled = [name for name, (is_enabled, _) in _SWITCHES.items() if is_enabled()]
    return tuple(sorted(enabled, key=lambda name: priority.index(_NUMBERS[name])))


def call_under(order: Order, function: Callable[..., _Result], *args: Any) -> _Result:
    """As `sdpa_kernel(order, set_priority=True)` would, with less Python, and on any torch."""
    with _lock:
        before = _get_priority()
        flipped = [(enable, was) for name, (get, enable) in _SWITCHES.items() if (was := get()) != (name in order)]
        try:
            _set_priority(_priority_of(order, len(before)))
            for enable, was in flipped:
                enable(not was)
            return function(*args)
        finally:
            _set_priority(before)
            for enable, was in flipped:
                enable(was)


@functools.cache
def _priority_of(order: Order, backends: int) -> list[int]:
    """torch wants them all."""
    return [*dict.fromkeys([*map(_NUMBERS.__getitem__, order), *range(backends)])]


@functools.cache
def settle_order(device: torch.device) -> None:
    """On some cards torch puts cuDNN first when it is first asked for a backend, whatever order is in force then.

    A recording that follows a restart does no arithmetic, and would note the order from before that.
    """
    x = torch.empty(1, 1, 8, 8, dtype=torch.float16, device=device)
    with contextlib.suppress(RuntimeError), warnings.catch_warnings():  # no enabled backend need suit it
        warnings.simplefilter("ignore")
        torch._fused_sdp_choice(x, x, x)
