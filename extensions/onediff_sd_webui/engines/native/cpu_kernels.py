"""Gets the C++ kernels built and tried, once for each machine, and loads those that passed."""

import base64
import json
import platform
import sys

import torch

from ...kernels import registry
from ...kernels.cpp.launches import Cpp, openmp_entry
from ...kernels.products import has_onednn
from .. import toolchain
from ..diagnosis import USE_ANOTHER_ENGINE, EngineFailure, Finding
from ..libraries import open_library
from ..trials import verdicts_of
from .kernel_trials import report_faults

WORKER = f"{__package__}.cpu_builder"


def why_unsuited(_device: torch.device) -> Finding | None:
    """Why not even kernels that were built elsewhere could run."""
    if sys.platform != "linux" or platform.machine() != "x86_64" or not openmp_entry() or not has_onednn():
        return Finding("on a CPU it needs Linux on x86-64, and a torch with OpenMP and oneDNN", USE_ANOTHER_ENGINE)
    return None


def build(device: torch.device) -> str:
    """The body of a cache entry."""
    if obstacle := toolchain.why_no_kernels(device):
        raise EngineFailure(obstacle)
    request = {"threads": torch.get_num_threads(), "compiler": toolchain.cpp_compiler()}
    built, verdicts = verdicts_of(WORKER, {**request, "modules": registry.declaring_modules()}, registry.trials_in(Cpp))
    return json.dumps({**built, "verdicts": verdicts})


def load(body: str, device: torch.device) -> None:
    entry = json.loads(body)
    library, verdicts = open_library(base64.b64decode(entry["library"])), entry["verdicts"]
    for name, dtype in registry.DTYPES.items():
        left_out = {kernel for kernel in registry.KERNELS if "fault" in verdicts.get(f"{kernel} {name}", ())}
        registry.LOADED[device, dtype] = registry.Loaded(Cpp, library, left_out)
    report_faults(verdicts, device)
