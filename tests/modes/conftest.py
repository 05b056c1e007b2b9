import pytest
import torch

import cuda_emulator
from onediff_sd_webui.kernels.cuda.launches import Cuda
from onediff_sd_webui.kernels.registry import DTYPES, LOADED, Loaded, Unsuited

CPU = torch.device("cpu")


@pytest.fixture
def launched(emulator, monkeypatch):
    """The names of the kernels that have run in fp32."""
    cuda_emulator.install(emulator, monkeypatch.setattr)
    monkeypatch.setattr(Unsuited, "__init__", lambda _: pytest.fail("torch answered"))
    for name, dtype in DTYPES.items():
        monkeypatch.setitem(LOADED, (CPU, dtype), Loaded(Cuda, cuda_emulator.Module(bytes(emulator / f"{name}.so"))))
    return LOADED[CPU, torch.float32].module.launched
