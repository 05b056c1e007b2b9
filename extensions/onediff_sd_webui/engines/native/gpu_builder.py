"""Runs in the worker: compiles the CUDA kernels, and compares and times each against torch, and channels-last too."""

import base64
import functools

import torch
from torch import Tensor

from ...kernels.channels_last import to_channels_last
from ...kernels.cuda import cards, driver, nvrtc
from ...kernels.cuda.launches import Cuda
from ...kernels.registry import DTYPES, KERNELS, LOADED, Loaded
from ...kernels.samples import AWKWARD, TYPICAL, Sampler
from .. import gpu_trials, trials
from ..workers.wire import Message, Progress
from .gpu_kernels import CHANNELS_LAST
from .kernel_trials import declare_all, fault_of

_LIMIT_BETWEEN_LAYOUTS = 2e-2  # each may take another of cuDNN's algorithms, and fp32 may run as TF32


@torch.no_grad()
def handle(message: Message, _blocks: list[bytearray], _report: Progress) -> tuple[Message, list[bytes]]:
    device = torch.device(message["device"])
    torch.cuda.set_device(device)  # or a context would be made on the first card too
    if "try" in message:
        kernel, dtype = message["try"].split()
        if kernel == CHANNELS_LAST:
            return try_channels_last(DTYPES[dtype], device), []
        return try_kernel(kernel, DTYPES[dtype], device), []
    declare_all(message["modules"])
    compiler = nvrtc.Compiler()
    images = {name: compiler.compile(name, cards.chip_of(device)) for name in DTYPES}
    LOADED.update({(device, DTYPES[name]): Loaded(Cuda, driver.Module(each, device)) for name, each in images.items()})
    return {name: base64.b64encode(image).decode() for name, image in images.items()}, []


def try_kernel(name: str, dtype: torch.dtype, device: torch.device) -> Message:
    kernel = KERNELS[name]
    if fault := fault_of(kernel, (*AWKWARD, TYPICAL), dtype, device):
        return {"fault": fault}
    arguments = kernel.samples(Sampler(*TYPICAL, dtype, device))[0]
    return gpu_trials.race(lambda: kernel.on_its_code(*arguments), lambda: kernel.reference(*arguments), device)


def try_channels_last(dtype: torch.dtype, device: torch.device) -> Message:
    """It can be far slower on a card that has no tensor cores for this dtype."""
    plain = _convolutions(dtype, device)
    turned = [(to_channels_last(x), to_channels_last(weight)) for x, weight in plain]
    ours, theirs = (functools.partial(_convolve, each) for each in (turned, plain))
    fault = trials.check(ours, theirs(), _LIMIT_BETWEEN_LAYOUTS)
    return {"fault": fault} if fault else gpu_trials.race(ours, theirs, device)


def _convolutions(dtype: torch.dtype, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """The image and the weight of a ResBlock's convolution at two levels of a UNet, in the plain layout."""
    batch, channels, height, width = TYPICAL
    shapes = (batch, channels // 2, height, width), (batch, channels, height // 2, width // 2)
    images = [torch.randn(shape, dtype=dtype, device=device) for shape in shapes]
    return [(x, x.new_empty(x.shape[1], x.shape[1], 3, 3).normal_(std=0.02)) for x in images]


def _convolve(operands: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
    return [torch.conv2d(x, weight, padding=1) for x, weight in operands]
