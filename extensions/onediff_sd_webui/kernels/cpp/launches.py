"""Kernels in C++: the checks before each call, and the team of threads that it gets."""

import contextlib
import ctypes
import functools
import math
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from ..fields import Field, Fields, packed
from ..registry import Code, require
from ..scratch import idle_teams, is_pooled, pool
from ..tracing import Launch, current_trace

FP32 = (torch.float32,)
WEIGHT_FORMATS = (torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)


@functools.cache
def openmp_entry() -> int | None:
    """The address of the function that starts a team of torch's own threads."""
    try:
        if sys.platform == "win32":  # Intel's OpenMP, which has none of GNU's entries there; torch has loaded it
            kernel = ctypes.WinDLL("kernel32")
            kernel.GetModuleHandleW.restype = kernel.GetProcAddress.restype = ctypes.c_void_p
            loaded = kernel.GetModuleHandleW("libiomp5md.dll")
            return loaded and kernel.GetProcAddress(ctypes.c_void_p(loaded), b"__kmpc_fork_call")
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
        return ctypes.cast(library.GOMP_parallel, ctypes.c_void_p).value
    except (OSError, AttributeError):
        return None


class CppLaunches:
    """Those of one call of an op. Every size that a kernel is told is that of the memory that it is given."""

    def __init__(self, library: ctypes.CDLL, code: Code, _device: torch.device, _dtype: torch.dtype) -> None:
        self._library, self._structs = library, code.structs

    def strided(self, x: Tensor, *shape: int) -> Tensor:
        require(x.dtype == torch.float32 and x.is_cpu and x.numel())
        return x.expand(shape)

    def dense(self, x: Tensor | None, *shape: int) -> Tensor | None:
        return None if x is None else self.strided(x, *shape).contiguous()

    def weight(self, x: Tensor, *shape: int) -> list[Field]:
        """The struct in `weights.h`."""
        require(x.dtype in WEIGHT_FORMATS and x.is_cpu and x.numel())
        return [x.expand(shape).contiguous(), WEIGHT_FORMATS.index(x.dtype)]

    def pixels(self, x: Tensor | None, *shape: int) -> Tensor | None:
        """For an image of this NCHW shape."""
        return None if x is None else self.strided(x, *shape).permute(0, 2, 3, 1).contiguous()

    def result(self, *shape: int) -> Tensor:
        """An fp32 tensor with any contents."""
        if is_pooled(math.prod(shape)) and (trace := current_trace()):
            return trace.allocate(lambda: pool.empty(*shape))
        return pool.empty(*shape)

    def __call__(self, entry: str, /, **given: Fields) -> None:
        fields, function = self._structs[entry].in_order(given), getattr(self._library, entry)
        function.restype = ctypes.c_int64
        launch = _launcher(function)
        if trace := current_trace():
            trace.note_launch(launch, fields)
        with trace.paused() if trace else contextlib.nullcontext():
            launch(packed(*fields))


class Cpp(Code):
    launches, folder = CppLaunches, Path(__file__).parent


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
