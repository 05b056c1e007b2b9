"""Working memory that kernels reuse. A fresh block of megabytes costs a page fault for every 4 kB of it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor


class Scratch:
    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}

    def __call__(self, name: str, *shape: int) -> Tensor:
        """An fp32 tensor with any contents, valid until this name is next asked for."""
        size = math.prod(shape)
        if name not in self._buffers or len(self._buffers[name]) < size:
            with torch.inference_mode(False):  # or it could not be written outside that mode
                self._buffers[name] = torch.empty(size, dtype=torch.float32, device="cpu")
        return self._buffers[name][:size].view(shape)


_idle: list[Scratch] = []


@contextlib.contextmanager
def borrow_scratch() -> Iterator[Scratch]:
    try:
        scratch = _idle.pop()
    except IndexError:
        scratch = Scratch()
    try:
        yield scratch
    finally:
        _idle.append(scratch)


def release_scratch() -> None:
    _idle.clear()
