"""Gets the CUDA kernels compiled and tried, once for each card and driver, and loads those that passed."""

import base64
import json

import torch

from ...cache.measurements import winner
from ...kernels.cuda import cards, driver, nvrtc
from ...kernels.cuda.launches import LOADED, Loaded
from ...reporting import notify
from ..diagnosis import USE_ANOTHER_ENGINE, Finding
from ..gpu_trials import try_each
from .gpu_samples import CHANNELS_LAST, KERNELS, TRIED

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
    names = [f"{kernel} {dtype}" for dtype in nvrtc.DTYPES for kernel in TRIED]
    images, verdicts = try_each(WORKER, {}, names, device)
    return json.dumps({"images": images, "verdicts": verdicts})


def load(body: str, device: torch.device) -> None:
    entry, loaded, faults = json.loads(body), {}, []
    for name, dtype in nvrtc.DTYPES.items():
        verdicts = {kernel: entry["verdicts"][f"{kernel} {name}"] for kernel in TRIED}
        left_out = {kernel for kernel, each in verdicts.items() if "fault" in each or winner("ours", each) != "ours"}
        loaded[device, dtype] = Loaded(driver.Module(base64.b64decode(entry["images"][name]), device), left_out)
        # Channels-last fails without a word, since an old card may have no convolution in bf16 at all.
        faults += [f"{kernel} in {name} ({fault})" for kernel in KERNELS if (fault := verdicts[kernel].get("fault"))]
    LOADED.update(loaded)
    if faults:
        notify(f"torch stands in for the kernels that failed their trial on this card: {', '.join(faults)}")


def where_channels_last_loses(device: torch.device) -> list[torch.dtype]:
    """Known once the kernels are loaded."""
    loaded = {dtype: LOADED.get((device, dtype)) for dtype in nvrtc.DTYPES.values()}
    return [dtype for dtype, each in loaded.items() if each and CHANNELS_LAST in each.left_out]
