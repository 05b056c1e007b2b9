"""Calls the compiled C++ kernels."""

import contextlib
import ctypes
import functools
import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from ..fields import Field, packed
from ..scratch import idle_teams, is_pooled, pool
from ..tracing import Launch, current_trace


@functools.cache
def openmp_entry() -> int | None:
    """The address of the function that starts a team of torch's own threads."""
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
        return ctypes.cast(library.GOMP_parallel, ctypes.c_void_p).value
    except (OSError, AttributeError):
        return None


class CppLibrary:
    def __init__(self) -> None:
        self.loaded: ctypes.CDLL | None = None

    def run(self, name: str, *fields: Field) -> None:
        """`fields` are those of the kernel's struct, in order."""
        if (loaded := self.loaded) is None:
            raise RuntimeError("the native kernels are not loaded")
        kernel = getattr(loaded, name)
        kernel.restype = ctypes.c_int64
        launch = _launcher(kernel)
        if trace := current_trace():
            trace.depends_on(functools.partial(getattr, self, "loaded"), loaded)
            trace.note_launch(launch, fields)
        with trace.paused() if trace else contextlib.nullcontext():
            launch(packed(*fields))


class _Team:
    """The struct in `team.h`, with its scratch memory. One launch at a time borrows it."""

    def __init__(self, scratch_size: int = 1) -> None:
        self.threads, self.scratch = torch.get_num_threads(), pool.empty(scratch_size)
        self.fields = packed(openmp_entry(), self.threads, self.scratch, scratch_size)


def _launcher(kernel: Callable[[bytes, bytes], int]) -> Launch:
    def launch(job: bytes) -> None:
        try:
            team = idle_teams.pop()
        except IndexError:
            team = _Team()
        if team.threads != torch.get_num_threads():
            team = _Team()
        while needed := kernel(team.fields, job):
            team = _Team(needed)
        idle_teams.append(team)

    return launch


def new_result(*shape: int) -> Tensor:
    """An fp32 tensor with any contents."""
    if is_pooled(math.prod(shape)) and (trace := current_trace()):
        return trace.allocate(lambda: pool.empty(*shape))
    return pool.empty(*shape)


library = CppLibrary()
