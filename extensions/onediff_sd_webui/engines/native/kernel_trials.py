"""Compares each declared kernel with its reference, on either kind of device."""

import functools
import importlib
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ...cache.measurements import winner
from ...capture.structure import map_leaves
from ...kernels.registry import KERNELS, Code, Kernel, Loaded
from ...kernels.samples import Sampler, Shape
from ...reporting import notify
from ..trials import check
from ..workers.wire import Message

_LIMITS = {torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.float32: 2e-5}


def declare_all(modules: Iterable[str]) -> None:
    """In the worker: the kernels that the host knows."""
    for each in modules:
        importlib.import_module(each)


def fault_of(kernel: Kernel, shapes: Iterable[Shape], dtype: torch.dtype, device: torch.device) -> str | None:
    """In the worker. It runs without its fallback, which would pass any comparison."""

    def widened(value: object) -> object:
        return value.float() if isinstance(value, Tensor) and not kernel.is_exact else value

    for shape in shapes:
        for arguments in kernel.samples(Sampler(*shape, dtype, device)):
            ours = functools.partial(kernel.on_its_code, *arguments)
            expected = kernel.reference(*map_leaves(arguments, widened))
            if fault := check(ours, expected, 0 if kernel.is_exact else max(_LIMITS[dtype], kernel.tolerance)):
                return fault
    return None


def loaded_from(verdicts: Mapping[str, Message], dtype: str, language: type[Code], module: object) -> Loaded:
    """Without the kernels that failed their trial in this dtype, or lost their race."""
    failed = (
        name.split() for name, each in verdicts.items() if "fault" in each or (each and winner("ours", each) != "ours")
    )
    return Loaded(language, module, {kernel for kernel, where in failed if where == dtype})


def report_faults(verdicts: Mapping[str, Message], device: torch.device) -> None:
    faults = [
        f"{name.replace(' ', ' in ')} ({verdict['fault']})"
        for name, verdict in verdicts.items()
        if "fault" in verdict and name.split()[0] in KERNELS  # an old card may have no convolution in bf16 at all
    ]
    if faults:
        where = "processor" if device.type == "cpu" else "card"
        notify(f"torch stands in for the kernels that failed their trial on this {where}: {', '.join(faults)}")
