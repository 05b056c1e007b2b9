"""The worker of the kernels' trial, on the emulator. `FAULTS` names kernels that are wrong, crash or are slow."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import torch

import cuda_emulator
from onediff_sd_webui.engines import gpu_trials
from onediff_sd_webui.engines.native import gpu_builder
from onediff_sd_webui.kernels.cuda import cards, driver, nvrtc

folder, faults = Path(os.environ["EMULATOR"]), json.loads(os.environ["FAULTS"])
trying = []


class Module(cuda_emulator.Module):
    def launch(self, name, grid, block, fields):
        fault = faults.get(trying[-1])
        if fault == "crashes":
            os.abort()
        if fault == "has no memory":
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")
        super().launch(name, grid, block, fields)
        if fault == "is wrong":
            next(each for each in fields if torch.is_tensor(each)).mul_(1.02)


cuda_emulator.install(folder, setattr)
torch.cuda.set_device, cards.chip_of, driver.Module = lambda _: None, lambda _: 86, Module
nvrtc.Compiler = lambda: SimpleNamespace(compile=lambda dtype, _chip: bytes(folder / f"{dtype}.so"))
# torch 2.1 has no fp16 convolution on a CPU.
gpu_builder._convolve = lambda operands: [torch.conv2d(x.float(), w.float(), padding=1) for x, w in operands]
gpu_builder.TYPICAL = (2, 64, 4, 4)
gpu_trials.race = lambda *_: {"ours": {"is slow": 1.2, "is level": 1.05}.get(faults.get(trying[-1]), 0.5), "torch": 1}


def handle(message, blocks, report):
    trying.append(message.get("try"))
    return gpu_builder.handle(message, blocks, report)
