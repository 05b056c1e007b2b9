"""Finds the NVIDIA libraries that torch brings along, and calls them."""

import contextlib
import ctypes
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

# A prototype is one of these letters for each parameter. Every function returns a status, and 0 is success.
_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int, "q": ctypes.c_int64}


class NvidiaError(RuntimeError):
    pass


class Library:
    def __init__(self, file: Path | str, prototypes: Mapping[str, str]) -> None:
        self._loaded = ctypes.CDLL(str(file))
        self._functions = {name: self.untyped(name) for name in prototypes}
        for name, function in self._functions.items():
            function.argtypes = [_TYPES[letter] for letter in prototypes[name]]

    def untyped(self, name: str) -> Any:
        """It converts no argument, which takes half the time. So each pointer must be given as a ctypes object."""
        return self._loaded[name]

    def call(self, name: str, *arguments: Any) -> None:
        if status := self._functions[name](*arguments):
            raise NvidiaError(f"{name} failed with status {status}")

    def create(self, name: str, *arguments: Any) -> ctypes.c_void_p:
        """For a function that writes a handle through its first parameter."""
        self.call(name, ctypes.byref(handle := ctypes.c_void_p()), *arguments)
        return handle


@contextlib.contextmanager
def current_stream(device: torch.device) -> Iterator[int]:
    """Meanwhile this card is the current one."""
    with torch.cuda.device(device):
        yield torch.cuda.current_stream().cuda_stream


def cuda_major() -> str:
    """For a torch without CUDA, a pattern that any release matches."""
    return torch.version.cuda.partition(".")[0] if torch.version.cuda else r"\d\d"


def files_of(stem: str, major: str) -> list[Path]:
    """In torch's own folder, in the nvidia-* packages and in a conda environment, on Windows and on Linux."""
    name = re.compile(rf"(lib)?{stem}(-[0-9a-f]{{8}})?(\.so\.{major}[.\d]*|64_{major}(\d|\d_0)?\.dll)")
    inside = ("*/lib", "*/bin", "*/bin/x86_64")
    packages = [folder for entry in sys.path for each in inside for folder in sorted(Path(entry, "nvidia").glob(each))]
    conda = [Path(sys.prefix, each) for each in ("lib", "bin", "Library/bin")]
    folders = [Path(torch.__file__).with_name("lib"), *packages, *conda]
    return [file for folder in folders for file in sorted(folder.glob(f"*{stem}*")) if name.fullmatch(file.name)]


def file_of(stem: str, major: str) -> Path:
    for file in files_of(stem, major):
        return file
    raise NvidiaError(f"torch {torch.__version__} does not bring the library {stem} along")
