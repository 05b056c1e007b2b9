"""Which of the fast kernels work on a device, and are faster there."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from ...cache import machine
from ...cache.about import About, Subject
from ...cache.measurements import LEAST_GAIN, Measurements, Times
from ...cache.store import make_key
from ...engines import gpu_trials, trials
from ...engines.diagnosis import EngineFailure
from ...engines.registry import AUTO
from ...engines.workers.wire import Message, Progress
from ...graph.ambient import plain_torch
from ...graph.nodes import Ineligible
from ...kernels import products
from ...kernels.cuda import cards, cublas, cudnn
from .kernels import CONVOLUTIONS, MATMULS, fast_linear

WORKER = __name__
_ABOUT = About(Subject(part="Fast math"), AUTO)
_WIDTH, _ROWS = 1280, 2048  # SDXL's commonest layer
_LARGEST_ERROR = 2e-2


def kinds_that_gain(device: torch.device, dtype: torch.dtype, measurements: Measurements) -> tuple[str, ...]:
    """Raises Ineligible if none does."""
    key = make_key("fast math", machine.identity(device))
    if (device.type, dtype) == ("cpu", torch.float32):
        times = _times_on_a_cpu(key, device, measurements)
    elif dtype == torch.float16 and cards.is_nvidia(device):
        times = measurements.recall(key) or measurements.keep(key, _ABOUT, _times_on_a_gpu(device))
    else:
        name = str(dtype).removeprefix("torch.")
        raise Ineligible(f"it needs fp16 on an NVIDIA card or fp32 on a CPU, and this is {name} on {device.type}")
    if times is None:  # while they are doubtful, the user's wish stands
        return (MATMULS,)
    if not _gaining(times):
        gain = max((ratio for _, ratio in _ratios(times)), default=0)
        raise Ineligible(f"it would gain nothing on this device (a layer runs at {gain:.2f}x)")
    return _gaining(times)


def _ratios(times: Times) -> list[tuple[str, float]]:
    kinds = [kind for kind in (MATMULS, CONVOLUTIONS) if {f"{kind} ours", f"{kind} torch"} <= times.keys()]
    return [(kind, times[f"{kind} torch"] / times[f"{kind} ours"]) for kind in kinds]


def _gaining(times: Times) -> tuple[str, ...]:
    return tuple(kind for kind, ratio in _ratios(times) if ratio >= LEAST_GAIN)


def _times_on_a_cpu(key: str, device: torch.device, measurements: Measurements) -> Times | None:
    """Its 3x3 convolutions stay exact: Winograd's method saves more than bf16 would, and needs fp32's digits."""
    if not has_bf16_instructions():
        raise Ineligible("this processor has no bf16 instructions")
    times = measurements.recall(key)
    if times is None and not measurements.is_in_doubt(key):
        generator = torch.Generator().manual_seed(0)
        x, weight = (torch.randn(side, _WIDTH, generator=generator, dtype=torch.float32) for side in (_ROWS, _WIDTH))
        ways: dict[str, Callable[..., Any]] = {"ours": fast_linear, "torch": products.product}
        contenders = {f"{MATMULS} {name}": functools.partial(way, x, weight, None) for name, way in ways.items()}
        with plain_torch():
            times = measurements.take(key, _ABOUT, contenders, device, _gaining)
    return times


def has_bf16_instructions() -> bool:
    ask = getattr(getattr(torch, "cpu", None), "_is_avx512_bf16_supported", bool)  # which also knows on Windows
    return products.has_onednn() and ("bf16" in machine.cpu_features() or bool(ask()))


def _times_on_a_gpu(device: torch.device) -> Times:
    try:
        _, verdicts = gpu_trials.try_each(WORKER, {}, (MATMULS, CONVOLUTIONS), device)
    except EngineFailure as failure:
        raise Ineligible(str(failure)) from None
    working = {kind: verdict for kind, verdict in verdicts.items() if "fault" not in verdict}
    if not working:
        raise Ineligible(f"its kernels do not work on this card ({verdicts[MATMULS]['fault']})")
    return {f"{kind} {name}": seconds for kind, verdict in working.items() for name, seconds in verdict.items()}


@torch.no_grad()
def handle(message: Message, _blocks: list[bytearray], _report: Progress) -> tuple[Message, list[bytes]]:
    """Runs in the worker."""
    torch.cuda.set_device(device := torch.device(message["device"]))
    if "try" not in message:
        return {}, []
    for is_typical in (False, True):
        ours, theirs = _ways(message["try"], is_typical, device)
        if fault := trials.check(ours, theirs(), _LARGEST_ERROR):
            return {"fault": fault}, []
    return gpu_trials.race(ours, theirs, device), []


def _ways(kind: str, is_typical: bool, device: torch.device) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """Without the fallback, which would pass any comparison."""

    def random(*sides: int) -> torch.Tensor:
        return torch.randn(sides, device=device).half()

    if kind == MATMULS:
        rows, depth, width = (_ROWS, _WIDTH, 4 * _WIDTH) if is_typical else (77, 72, 136)
        layer = random(rows, depth), random(width, depth) / 8, random(width)
        return lambda: cublas.linear_in_fp16(*layer), lambda: functional.linear(*layer)
    (height, width, inputs, outputs), stride = ((64, 64, 640, 640), 1) if is_typical else ((9, 14, 72, 136), 2)
    x, weight = (random(*sides, inputs).permute(0, 3, 1, 2) for sides in ((2, height, width), (outputs, 3, 3)))
    steps = (stride, stride), (1, 1)
    return lambda: cudnn.conv_in_fp16(x, weight, *steps), lambda: torch.conv2d(x, weight, None, *steps)
