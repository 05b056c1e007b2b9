"""Compiles the kernels with NVRTC, which needs no GPU and no other program."""

import contextlib
import ctypes
from pathlib import Path

from ..registry import codes_in, size_checks
from .launches import Cuda
from .libraries import Library, NvidiaError, cuda_major, file_of, files_of

PROTOTYPES = {
    "nvrtcVersion": "pp",
    "nvrtcGetNumSupportedArchs": "p",
    "nvrtcGetSupportedArchs": "p",
    "nvrtcCreateProgram": "pppipp",
    "nvrtcCompileProgram": "pip",
    "nvrtcDestroyProgram": "p",
    **{f"nvrtcGet{what}{size}": "pp" for what in ("CUBIN", "PTX", "ProgramLog") for size in ("", "Size")},
}


def source(dtype: str) -> str:
    shared = (Cuda.folder / "values.cu").read_text(encoding="utf-8")
    return "\n".join([f"#define {dtype.upper()}", shared, *(each.text for each in codes_in(Cuda)), *size_checks(Cuda)])


class Compiler:
    def __init__(self, file: Path | None = None) -> None:
        file = file or file_of("nvrtc", cuda_major())
        # NVRTC asks for these by name alone, which finds only what is loaded or on the system's path.
        self._builtins = [
            ctypes.CDLL(str(each)) for each in files_of("nvrtc-builtins", r"\d\d") if each.parent == file.parent
        ]
        self._library = Library(file, PROTOTYPES)

    @property
    def version(self) -> str:
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._library.call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        return f"{major.value}.{minor.value}"

    @property
    def chips(self) -> list[int]:
        """86 stands for compute capability 8.6."""
        self._library.call("nvrtcGetNumSupportedArchs", ctypes.byref(count := ctypes.c_int()))
        self._library.call("nvrtcGetSupportedArchs", chips := (ctypes.c_int * count.value)())
        return list(chips)

    def compile(self, dtype: str, chip: int) -> bytes:
        """A cubin. For a chip that is newer than this NVRTC, it is PTX, which the driver then assembles."""
        known = max((each for each in self.chips if each <= chip), default=None)
        if known is None:
            raise NvidiaError(f"NVRTC {self.version} cannot compile for sm_{chip}, which is too old")
        target, product = (f"sm_{chip}", "CUBIN") if known == chip else (f"compute_{known}", "PTX")
        options = [f"--gpu-architecture={target}".encode(), b"--std=c++17"]
        program = self._library.create("nvrtcCreateProgram", source(dtype).encode(), b"onediff.cu", 0, None, None)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._library.call, "nvrtcDestroyProgram", ctypes.byref(program))
            try:
                self._library.call("nvrtcCompileProgram", program, len(options), (ctypes.c_char_p * 2)(*options))
            except NvidiaError as error:
                log = self._read("ProgramLog", program).decode(errors="replace").rstrip("\0\n")
                raise NvidiaError(f"{error}: {log}") from None
            return self._read(product, program)

    def _read(self, what: str, program: ctypes.c_void_p) -> bytes:
        self._library.call(f"nvrtcGet{what}Size", program, ctypes.byref(size := ctypes.c_size_t()))
        self._library.call(f"nvrtcGet{what}", program, content := ctypes.create_string_buffer(size.value))
        return content.raw
