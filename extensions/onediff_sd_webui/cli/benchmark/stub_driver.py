"""`native` as on a GPU, but on CPU tensors and with a driver that does nothing, so that only Python is timed."""

import contextlib
import ctypes.util
import dataclasses
import sys
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch

from ...engines.base import Engine, Task
from ...engines.native.gpu_pass import use_cuda_kernels
from ...engines.registry import ENGINES
from ...engines.workers.wire import Progress
from ...kernels.cuda import driver
from ...kernels.cuda.launches import Cuda
from ...kernels.cuda.libraries import Library
from ...kernels.registry import LOADED, Loaded
from ...passes import Pass

_CPU, _GPU = '"cpu"', '"cuda:0"'  # in a graph's text


class _StubLibrary(Library):
    """Each function is C's `fegetround`, which ignores arguments and returns 0. So ctypes costs what it always does."""

    def __init__(self) -> None:
        super().__init__(
            "ucrtbase" if sys.platform == "win32" else ctypes.util.find_library("m") or "", driver.PROTOTYPES
        )

    def untyped(self, name: str) -> Any:
        return super().untyped("fegetround")


@contextlib.contextmanager
def stub_launches() -> Iterator[None]:
    """Meanwhile the CUDA ops take fp32 tensors on the CPU, and leave their results unwritten."""
    key = torch.device("cpu"), torch.float32
    module = driver.Module(b"", torch.device("cuda", 0), _StubLibrary(), stream=lambda _index: 0)
    with mock.patch.dict(LOADED, {key: Loaded(Cuda, module, left_out={"digest"})}):  # whose result decides what runs
        yield


class _WithGpuPasses(Engine):
    """Outside `stub_launches` its ops fall back on torch, so its graphs can be verified."""

    def own_passes(self, task: Task) -> Sequence[Pass]:
        return [use_cuda_kernels]

    def build(self, task: Task, report: Progress) -> str:
        return super().build(dataclasses.replace(task, text=task.text.replace(_CPU, _GPU)), report).replace(_GPU, _CPU)


@contextlib.contextmanager
def gpu_passes_for(backend: str) -> Iterator[None]:
    real, ENGINES.loaded[backend] = ENGINES[backend], _WithGpuPasses(backend)
    try:
        yield
    finally:
        ENGINES.loaded[backend] = real
