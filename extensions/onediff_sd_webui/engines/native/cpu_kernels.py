"""Gets the C++ kernels built and tried, once for each machine, and loads those that passed."""

import base64
import json

import torch

from ...kernels import registry
from ...kernels.cpp.launches import Cpp, openmp_entry
from ...kernels.products import has_onednn
from .. import private_compiler, toolchain
from ..diagnosis import USE_ANOTHER_ENGINE, EngineFailure, Finding
from ..libraries import open_library
from ..trials import verdicts_of
from .kernel_trials import loaded_from, report_faults

WORKER = f"{__package__}.cpu_builder"


def why_unsuited(_device: torch.device) -> Finding | None:
    """Why not even kernels that were built elsewhere could run."""
    if not (private_compiler.is_offered() and openmp_entry() and has_onednn()):
        needs = "Linux or Windows on x86-64, and a torch with OpenMP and oneDNN"
        return Finding(f"on a CPU it needs {needs}", USE_ANOTHER_ENGINE)
    return None


def build(_device: torch.device) -> str:
    """The body of a cache entry."""
    if obstacle := toolchain.why_no_kernel_compiler():
        raise EngineFailure(obstacle)
    request = {"threads": torch.get_num_threads(), "compiler": toolchain.kernel_compiler()}
    built, verdicts = verdicts_of(WORKER, {**request, "modules": registry.declaring_modules()}, registry.trials_in(Cpp))
    return json.dumps({**built, "verdicts": verdicts})


def load(body: str, device: torch.device) -> None:
    entry = json.loads(body)
    library, verdicts = open_library(base64.b64decode(entry["library"])), entry["verdicts"]
    for name, dtype in registry.DTYPES.items():
        registry.LOADED[device, dtype] = loaded_from(verdicts, name, Cpp, library)
    report_faults(verdicts, device)
