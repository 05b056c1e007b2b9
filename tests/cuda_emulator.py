"""Runs the CUDA kernels' own text on a CPU, through the product's own calls into the driver."""

import ctypes
import re
import subprocess
from pathlib import Path

import torch

from onediff_sd_webui.engines import toolchain
from onediff_sd_webui.kernels.cuda import driver, nvrtc
from onediff_sd_webui.kernels.cuda.launches import ALIGNMENT
from onediff_sd_webui.kernels.cuda.libraries import Library, NvidiaError
from onediff_sd_webui.kernels.registry import DTYPES

FILES = Path(__file__).parent / "kernels" / "emulator"
_CHECKS = [
    "-fsanitize=kernel-address,bounds,alignment,signed-integer-overflow",
    *("--param", "asan-instrumentation-with-call-threshold=0", "--param", "asan-stack=0", "--param", "asan-globals=0"),
]


def _compile(*arguments, **options):
    subprocess.run(
        [toolchain.cpp_compiler(), "-std=c++17", "-O1", "-fPIC", *map(str, arguments)], check=True, **options
    )


def build_driver(folder):
    _compile("-shared", FILES / "driver.cpp", "-o", folder / "driver.so", "-ldl")


def build_kernels(folder, name, text):
    """Each kernel gets an entry that copies its struct, as a launch does, and a note of that struct's size."""
    for limit, kernel, struct in re.findall(r"^KERNEL\((\w+).*?\) (\w+)\((\w+) job\)", text, re.MULTILINE):
        text += f"""
            extern "C" __attribute__((no_sanitize_address)) void run_{kernel}(const {struct}* job) {{ {kernel}(*job); }}
            extern "C" const int size_of_{kernel} = sizeof({struct}), threads_of_{kernel} = {limit};"""
    objects = folder / f"{name}.o"
    _compile(
        *_CHECKS,
        f"-D{name.upper()}=",
        "-include",
        FILES / "device.h",
        "-x",
        "c++",
        "-c",
        "-",
        "-o",
        objects,
        input=text.encode(),
    )
    _compile("-shared", objects, folder / "driver.so", "-o", folder / f"{name}.so")


def build(folder):
    build_driver(folder)
    for name in DTYPES:
        build_kernels(folder, name, nvrtc.source(name))


def install(folder, set_attribute):
    library = Library(folder / "driver.so", driver.PROTOTYPES)
    set_attribute(driver, "_driver", lambda: library)
    set_attribute(driver, "stream_of", lambda _index: 0)


class Module(driver.Module):
    """Its image is the path of a library of kernels."""

    runs_backwards = runs_the_last_block_only = False
    watched_field = None  # its position in the struct

    def __init__(self, image, _device=None):
        super().__init__(image, torch.device("cpu", 0))
        self.launched = []
        self._library = ctypes.CDLL(image.decode())
        self._library.last_fault.restype, self._library.watched_bytes.restype = ctypes.c_char_p, ctypes.c_uint64

    @property
    def watched_bytes(self):
        """What the last launch touched of the watched operand, if each block fetches each of its sectors once."""
        return self._library.watched_bytes()

    def launch(self, name, grid, block, fields):
        self._operands = [(at, _bytes_spanned(each)) for at, each in enumerate(fields) if torch.is_tensor(each)]
        super().launch(name, grid, block, fields)

    def bind(self, name, grid, block):
        """A plan binds a kernel right after the launch that it traced, so its operands have the sizes of that one's."""
        size, threads = (ctypes.c_int.in_dll(self._library, f"{what}_of_{name}").value for what in ("size", "threads"))
        operands, launch = self._operands, super().bind(name, grid, block)

        def checked(job):
            assert len(job) == size and block[0] * block[1] <= threads
            words = memoryview(job).cast("q")
            assert not any(words[at] % ALIGNMENT for at, _ in operands)
            edges = [edge for at, spanned in operands for edge in (words[at], words[at] + spanned)]
            ranges = (ctypes.c_uint64 * len(edges))(*edges)
            self._library.prepare(ranges, len(operands), self.runs_backwards, self.runs_the_last_block_only)
            watched = [(words[at], words[at] + spanned) for at, spanned in operands if at == self.watched_field]
            self._library.watch((ctypes.c_uint64 * 2)(*watched[0] if watched else ()))
            try:
                launch(job)
            except NvidiaError as error:
                raise NvidiaError(f"{error}: {(self._library.last_fault() or b'').decode()}") from None
            self.launched.append(name)

        return checked


def _bytes_spanned(tensor):
    last = sum((side - 1) * stride for side, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()
