"""Gets the CUDA kernels compiled and tried, once for each card and driver, and loads those that passed."""

import base64
import json

import torch

from ...kernels import registry
from ...kernels.cuda import cards, driver
from ...kernels.cuda.launches import Cuda
from ...kernels.registry import DTYPES, LOADED
from ..diagnosis import USE_ANOTHER_ENGINE, Finding
from ..gpu_trials import try_each
from .kernel_trials import loaded_from, report_faults

CHANNELS_LAST = "channels_last"  # no kernel of ours, but it is tried and left out like one
WORKER = f"{__package__}.gpu_builder"
OLDEST_CHIP = 70


def why_unsuited(device: torch.device) -> Finding | None:
    if not cards.is_nvidia(device):
        return Finding("its GPU kernels run only on NVIDIA's cards", USE_ANOTHER_ENGINE)
    if cards.chip_of(device) < OLDEST_CHIP:
        return Finding("it needs compute capability 7.0 or later", USE_ANOTHER_ENGINE)
    return None


def build(device: torch.device) -> str:
    """The body of a cache entry."""
    names = [*registry.trials_in(Cuda), *(f"{CHANNELS_LAST} {dtype}" for dtype in DTYPES)]
    images, verdicts = try_each(WORKER, {"modules": registry.declaring_modules()}, names, device)
    return json.dumps({"images": images, "verdicts": verdicts})


def load(body: str, device: torch.device) -> None:
    entry, loaded = json.loads(body), {}
    verdicts = entry["verdicts"]
    for name, dtype in DTYPES.items():
        module = driver.Module(base64.b64decode(entry["images"][name]), device)
        loaded[device, dtype] = loaded_from(verdicts, name, Cuda, module)
    LOADED.update(loaded)
    report_faults(verdicts, device)


def where_channels_last_loses(device: torch.device) -> list[torch.dtype]:
    """Known once the kernels are loaded."""
    loaded = {dtype: LOADED.get((device, dtype)) for dtype in DTYPES.values()}
    return [dtype for dtype, each in loaded.items() if each and CHANNELS_LAST in each.left_out]
