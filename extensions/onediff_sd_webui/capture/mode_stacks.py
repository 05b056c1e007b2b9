"""Puts the recorder's modes on torch's two stacks, and takes them off.

torch's own `with` pops whatever is on top. That goes wrong after a Ctrl-C, and cannot end a mode from further in.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import overrides
from torch.utils import _python_dispatch

Modes = tuple[Any, Any]  # a function mode and a dispatch mode
_STACKS: tuple[Any, ...] = (
    (overrides, torch._C._len_torch_function_stack, torch._C._get_function_stack_at),
    (_python_dispatch, torch._C._len_torch_dispatch_stack, torch._C._get_dispatch_stack_at),
)


def push(modes: Modes) -> None:
    for mode, (stack, _, _) in zip(modes, _STACKS, strict=True):
        stack._push_mode(mode)


def remove(modes: Modes) -> None:
    """Wherever they are, if they are there."""
    for mode, (stack, length, mode_at) in zip(modes, _STACKS, strict=True):
        above = []
        while mode in map(mode_at, range(length())):
            above.append(stack._pop_mode())
        for each in reversed(above[:-1]):
            stack._push_mode(each)


def call_without(modes: Modes, function: Callable[..., Any], *args: Any) -> Any:
    """Without those of them that are on top."""
    taken = []
    try:
        for mode, (stack, length, mode_at) in zip(modes, _STACKS, strict=True):
            if length() and mode_at(length() - 1) is mode:
                taken.append((stack, stack._pop_mode()))
        return function(*args)
    finally:
        for stack, mode in taken:
            stack._push_mode(mode)
