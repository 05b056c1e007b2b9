"""The compilers that Inductor would use, found without importing them."""

from __future__ import annotations

import os
import shutil
import sys
from importlib import metadata


def cpp_compiler() -> str | None:
    usual = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    return shutil.which(os.environ.get("CXX") or usual)


def triton_versions() -> list[str]:
    names = ("triton", "triton-windows", "pytorch-triton")
    return [each.version for name in names for each in metadata.distributions(name=name)]
