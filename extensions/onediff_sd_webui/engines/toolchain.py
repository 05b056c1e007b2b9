"""The compilers that build kernels, found without importing them."""

from __future__ import annotations

import functools
import importlib.util
import os
import platform
import shutil
import sys
from importlib import metadata
from typing import TYPE_CHECKING

from . import private_compiler
from .diagnosis import NO_COMPILER, NO_KERNEL_COMPILER, NO_TRITON, UNSUPPORTED_GPU, USE_ANOTHER_ENGINE, Finding

if TYPE_CHECKING:
    import torch


def cpp_compiler() -> str | None:
    """The system's. Inductor can use no other."""
    usual = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    return shutil.which(os.environ.get("CXX") or usual)


def kernel_compiler() -> str | None:
    """For `native`. On Windows, Visual C++ lacks the vector types, and MinGW's g++ misaligns them on the stack."""
    if sys.platform != "win32" and (own := cpp_compiler()):
        return own
    return None if private_compiler.installed_at() is None else str(private_compiler.program())


def private_install_in_use() -> int | None:
    """It changes when `install compiler` gives `native` a compiler, or mends one."""
    stamp = private_compiler.installed_at()
    return stamp if stamp is not None and kernel_compiler() == str(private_compiler.program()) else None


def why_no_kernel_compiler() -> Finding | None:
    return None if kernel_compiler() else NO_KERNEL_COMPILER


def install_compiler() -> str:
    """Says what came of it. Raises EngineFailure."""
    outcome = "The compiler is installed." if private_compiler.install() else "The compiler was installed already."
    if private_install_in_use():
        return f"{outcome} On a CPU, the engine native can use it from the next image on."
    return f"{outcome} The engine native prefers this system's own, and uses the new one only if that is removed."


def triton_versions() -> list[str]:
    names = ("triton", "triton-windows", "pytorch-triton")
    return [each.version for name in names for each in metadata.distributions(name=name)]


@functools.cache
def identity() -> str:
    return f"triton={triton_versions()} libc={platform.libc_ver()}"


def why_no_kernels(device: torch.device) -> Finding | None:
    """Why Inductor can build none for this device."""
    import torch  # late, since the doctor starts without it

    if device.type == "cpu":
        return None if cpp_compiler() else NO_COMPILER
    if device.type != "cuda":
        return Finding(f"it does not run on {device.type}", USE_ANOTHER_ENGINE)
    if importlib.util.find_spec("triton") is None:
        return NO_TRITON
    return UNSUPPORTED_GPU if torch.cuda.get_device_capability(device) < (7, 0) else None
