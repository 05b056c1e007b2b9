"""Runs in the worker: compiles the CUDA kernels, and compares and times each against torch, and channels-last too."""

import base64
import functools
from typing import Any

import torch
from torch import Tensor

from ...capture.canonical import tensors_in
from ...capture.structure import map_leaves
from ...graph.ops import OPS
from ...kernels.channels_last import to_channels_last
from ...kernels.cuda import cards, driver, nvrtc, ops
from ...kernels.cuda import token_ops as token_ops  # which enter the table of ops
from ...kernels.cuda.launches import LOADED, ON_TORCH, Launches, Loaded
from ...weights import digests
from .. import gpu_trials
from ..workers.wire import Message, Progress
from . import gpu_samples

_LIMITS = {torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.float32: 1e-5}
_LIMIT_BETWEEN_LAYOUTS = 2e-2  # each may take another of cuDNN's algorithms, and fp32 may run as TF32


@torch.no_grad()
def handle(message: Message, _blocks: list[bytearray], _report: Progress) -> tuple[Message, list[bytes]]:
    device = torch.device(message["device"])
    torch.cuda.set_device(device)  # or a context would be made on the first card too
    if "try" in message:
        kernel, dtype = message["try"].split()
        if kernel == gpu_samples.CHANNELS_LAST:
            return try_channels_last(nvrtc.DTYPES[dtype], device), []
        return try_kernel(kernel, nvrtc.DTYPES[dtype], device), []
    compiler = nvrtc.Compiler()
    images = {name: compiler.compile(name, cards.chip_of(device)) for name in nvrtc.DTYPES}
    LOADED.update({(device, nvrtc.DTYPES[name]): Loaded(driver.Module(each, device)) for name, each in images.items()})
    return {name: base64.b64encode(image).decode() for name, image in images.items()}, []


def try_kernel(kernel: str, dtype: torch.dtype, device: torch.device) -> Message:
    for shape in (*gpu_samples.AWKWARD, gpu_samples.TYPICAL):
        arguments = gpu_samples.arguments_for(kernel, shape, dtype, device)
        if kernel == "digest":
            ours: Any = functools.partial(ops.digest, arguments, digests.factors_on(device))
            theirs: Any = functools.partial(digests.digest_on_torch, arguments)
            fault = None if torch.equal(ours(), theirs()) else "it did not give torch's result"
        else:
            # Without the op's fallback, which would pass any comparison.
            on_kernels = OPS[kernel].function.__wrapped__  # type: ignore[attr-defined]
            ours = functools.partial(on_kernels, Launches(kernel, next(tensors_in(arguments))), *arguments)
            theirs = functools.partial(ON_TORCH[kernel], *arguments)
            wide = map_leaves(arguments, lambda each: each.float() if isinstance(each, Tensor) else each)
            fault = gpu_trials.check(ours, ON_TORCH[kernel](*wide), _LIMITS[dtype])
        if fault:
            return {"fault": fault}
    return gpu_trials.race(ours, theirs, device)


def try_channels_last(dtype: torch.dtype, device: torch.device) -> Message:
    """It can be far slower on a card that has no tensor cores for this dtype."""
    plain = gpu_samples.convolutions(dtype, device)
    turned = [(to_channels_last(x), to_channels_last(weight)) for x, weight in plain]
    ours, theirs = (functools.partial(_convolve, each) for each in (turned, plain))
    fault = gpu_trials.check(ours, theirs(), _LIMIT_BETWEEN_LAYOUTS)
    return {"fault": fault} if fault else gpu_trials.race(ours, theirs, device)


def _convolve(operands: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
    return [torch.conv2d(x, weight, padding=1) for x, weight in operands]
