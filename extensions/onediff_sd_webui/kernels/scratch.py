"""Memory that CPU kernels reuse. A fresh block of megabytes costs a page fault for every 4 kB of it."""

import contextlib
import math
import mmap
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..graph.ops import SMALLEST_POOLED

_HUGE_PAGE = 2 << 20
MOST_IDLE_BYTES = 160 << 20


class Pool:
    """A block comes back when the last view of its tensor is gone, so nothing can write to memory that is in use."""

    def __init__(self) -> None:
        self._idle: list[mmap.mmap] = []  # oldest first
        self._lock = threading.RLock()  # a collection may give a block back in the middle of `empty`

    @property
    def idle_bytes(self) -> int:
        return sum(map(len, self._idle))

    def empty(self, *shape: int) -> Tensor:
        count = math.prod(shape)
        if not is_pooled(count):
            return torch.empty(shape, dtype=torch.float32, device="cpu")
        size = -(-4 * count // _HUGE_PAGE) * _HUGE_PAGE
        block = self._take(size) or _new_block(size)
        lease = memoryview(block)
        weakref.finalize(lease, self._give_back, block).atexit = False
        return torch.frombuffer(lease, dtype=torch.float32, count=count).view(shape)

    def release(self) -> None:
        with self._lock:
            self._idle = []

    def _take(self, size: int) -> mmap.mmap | None:
        with self._lock:
            block = min((each for each in self._idle[::-1] if size <= len(each) <= 1.5 * size), key=len, default=None)
            self._idle = [each for each in self._idle if each is not block]
            return block

    def _give_back(self, block: mmap.mmap) -> None:
        with self._lock:
            self._idle.append(block)
            while self.idle_bytes > MOST_IDLE_BYTES:
                del self._idle[0]


def is_pooled(count: int) -> bool:
    return 4 * count >= SMALLEST_POOLED and hasattr(mmap, "MADV_HUGEPAGE")


def _new_block(size: int) -> mmap.mmap:
    try:
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(str(error)) from None
    with contextlib.suppress(OSError):  # a kernel without huge pages
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


pool = Pool()


class Scratch:
    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}

    def __call__(self, name: str, *shape: int) -> Tensor:
        """An fp32 tensor with any contents, valid until this name is next asked for."""
        size = math.prod(shape)
        if name not in self._buffers or len(self._buffers[name]) < size:
            with torch.inference_mode(False):  # or it could not be written outside that mode
                self._buffers[name] = pool.empty(size)
        return self._buffers[name][:size].view(shape)


_idle: list[Scratch] = []
idle_teams: list[Any] = []  # the C++ kernels' own, each with its scratch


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
    idle_teams.clear()
    pool.release()
