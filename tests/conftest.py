import os
import sys

import pytest
import torch

import cuda_emulator
from helpers import restart
from onediff_sd_webui.cache import measurements
from onediff_sd_webui.engines import private_compiler, toolchain
from onediff_sd_webui.engines.diagnosis import INSTALL_COMPILER
from onediff_sd_webui.engines.native import cpu_kernels
from onediff_sd_webui.engines.native.engine import Native
from onediff_sd_webui.engines.oneflow import remote as oneflow
from onediff_sd_webui.engines.registry import ENGINES

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    """Each test starts cold, in a folder of its own."""
    folder = tmp_path / "graphs"
    monkeypatch.setenv("ONEDIFF_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def the_machine_is_never_busy(monkeypatch):
    """Or its load would decide what `auto` runs."""
    monkeypatch.setattr(measurements, "_processor_seconds_of_others", lambda: 0)


@pytest.fixture(autouse=True)
def no_build_is_left():
    yield
    ENGINES.release()
    restart()
    ENGINES.builds._failures_in_a_row.clear()
    ENGINES.loaded.pop("oneflow", None)  # and its count of crashes


@pytest.fixture(autouse=True)
def tiny_numbers_are_left_as_they_were():
    """Loading a library that was built with -ffast-math would make the host flush them to zero."""
    yield
    is_flushed = not torch.ones(1, dtype=torch.int32).view(torch.float32).mul(2).view(torch.int32)
    torch.set_flush_denormal(False)
    assert not is_flushed


@pytest.fixture
def no_compiler(tmp_path, monkeypatch):
    """Neither the system's nor that of `install compiler`, whose folder gets an awkward name."""
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setitem(ENGINES.loaded, "native", Native("native"))  # which has not built its kernels yet
    for name in ("XDG_DATA_HOME", "LOCALAPPDATA"):
        monkeypatch.setenv(name, str(tmp_path / "Jürgen 山田"))


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    """A folder with the CUDA kernels, compiled for the CPU."""
    if sys.platform != "linux" or not toolchain.cpp_compiler():
        pytest.skip("the emulator needs Linux and g++")
    cuda_emulator.build(folder := tmp_path_factory.mktemp("emulator"))
    return folder


def pytest_runtest_setup(item):
    obstacles = {"inductor": toolchain.why_no_kernels(CPU), "oneflow": oneflow.why_unavailable(CPU)}
    obstacles["native"] = cpu_kernels.why_unsuited(CPU) or toolchain.why_no_kernel_compiler()
    obstacles["compiler"] = None if private_compiler.installed_at() else INSTALL_COMPILER
    for engine, missing in obstacles.items():
        if item.get_closest_marker(engine) and missing:
            (pytest.fail if os.environ.get("ONEDIFF_TEST_ALL_ENGINES") else pytest.skip)(str(missing))
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no NVIDIA GPU")
