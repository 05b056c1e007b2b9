"""Turns what a failing compiler or library printed into a cause and a cure."""

import errno
import re
import sys
from pathlib import Path
from typing import NamedTuple

_COMMAND = f'"{sys.executable}" "{Path(__file__).resolve().parent.parent / "__main__.py"}"'


class Finding(NamedTuple):
    cause: str
    cure: str

    def __str__(self) -> str:
        return f"{self.cause}. {self.cure}"

    def or_else(self, cure: str) -> "Finding":
        """With this cure, unless a better one is known."""
        return self._replace(cure=cure) if self.cure == ASK_THE_DOCTOR else self


class EngineFailure(Exception):
    """An engine cannot build or run. Trying again would not help."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(str(finding))
        self.finding = finding


class UnsuitedGraph(EngineFailure):
    """The fault lies with this graph, and others may do better."""


class WorkerLost(EngineFailure):
    """A worker died or hung. Another one may well succeed."""


USE_ANOTHER_ENGINE = "Choose another engine"
ASK_THE_DOCTOR = f"Run {_COMMAND} doctor, or choose another engine"
INSTALL_ONEFLOW = f"Run {_COMMAND} install oneflow"
INSTALL_COMPILER = f"Run {_COMMAND} install compiler"
NO_TRITON = Finding(
    "Triton is not installed",
    "Install the release that suits your torch: the package triton on Linux, or triton-windows on Windows",
)
NO_COMPILER = Finding(
    "no C++ compiler was found",
    "Install g++ (on Windows, Visual Studio's C++ build tools), or name one in the variable CXX",
)
NO_KERNEL_COMPILER = Finding(
    NO_COMPILER.cause, f"{INSTALL_COMPILER}, or in the WebUI press Install a compiler, under Advanced"
)
NO_COMPILER_WHEEL = Finding("the kernels that it builds need Linux or Windows on x86-64", USE_ANOTHER_ENGINE)
NO_ONEFLOW = Finding("OneFlow is not installed", f"{INSTALL_ONEFLOW}, or name its Python in ONEDIFF_ONEFLOW_PYTHON")
NO_ONEFLOW_WHEEL = Finding(
    "OneFlow 0.9.0 has no wheel for this Python or system",
    "It needs Python 3.10 on Linux x86-64. "
    + (f"{INSTALL_ONEFLOW} --python PATH_OF_PYTHON_3.10" if sys.platform == "linux" else USE_ANOTHER_ENGINE),
)
UNSUPPORTED_GPU = Finding(
    "it was not built for this GPU",
    "Use a torch that supports your card. Triton needs compute capability 7.0 or later, and OneFlow 6.0 to 8.9",
)

_OUT_OF_MEMORY = r"out of memory|not enough memory|MemoryError|bad_alloc|ALLOC_FAILED|[Cc]an(not|'t) allocate memory"
_NOT_MAPPED = "failed to map segment from shared object"
_KNOWN = (
    (r"no kernel image is available|not compatible with the current PyTorch|too old to be supported", UNSUPPORTED_GPU),
    (r"No module named 'triton'|Cannot find a working triton|TritonMissing", NO_TRITON),
    (r"InvalidCxxCompiler|No working C\+\+ compiler|Failed to find C compiler|Compiler: \S+ is not found", NO_COMPILER),
    (r"No matching distribution found for oneflow", NO_ONEFLOW_WHEEL),
    (r"No module named 'oneflow'", NO_ONEFLOW),
    (r"No module named 'torch'", Finding("torch is not installed", "Run this with the WebUI's own Python")),
    (
        r"No module named 'pkg_resources'|cannot import name 'packaging' from 'pkg_resources'",
        Finding("this torch needs an older setuptools", f'Run "{sys.executable}" -m pip install setuptools==69.5.1'),
    ),
    # Windows words its errors in the user's language, so they are known by their numbers.
    (
        r"No space left on device|\[WinError 112\]",
        Finding("the disk is full", "Free some space in the folder for temporary files"),
    ),
    (
        r"\[WinError 1455\]",
        Finding("it ran out of memory", "Close other programs, or let Windows use a larger paging file"),
    ),
    (
        r"\[WinError 126\].* Error loading .*\btorch\b",
        Finding("a DLL that torch needs is missing", "Install Microsoft's Visual C++ Redistributable, or torch again"),
    ),
    (
        _NOT_MAPPED,
        Finding("programs may not run from the folder for temporary files", "Name another folder in TMPDIR"),
    ),
    (
        _OUT_OF_MEMORY,
        Finding("it ran out of memory", "Close other programs, or use a smaller size"),
    ),
)


def cause_of(error: Exception) -> str:
    """This package's own errors need no name before their message."""
    return str(error) if type(error).__module__.startswith("onediff") else f"{type(error).__name__}: {error}"


def finding_for(error: Exception) -> Finding:
    return error.finding if isinstance(error, EngineFailure) else diagnose(cause_of(error))


def is_out_of_memory(error: Exception) -> bool:
    """In this process. On a CPU, torch says so only in the text of a RuntimeError."""
    return not isinstance(error, EngineFailure) and bool(re.search(_OUT_OF_MEMORY, cause_of(error)))


def is_the_machines_fault(error: Exception) -> bool:
    """Such as a lack of memory, of disk space or of file handles. What was being loaded may be perfectly good."""
    if isinstance(error, OSError) and error.errno == errno.ENOEXEC:  # how Windows refuses a damaged DLL
        return False
    return is_out_of_memory(error) or (isinstance(error, OSError) and bool(error.errno or _NOT_MAPPED in str(error)))


def diagnose(output: str, otherwise: str = "") -> Finding:
    """For an unknown failure, the cause is `otherwise` and the line that says most."""
    if clash := re.search(
        r"([^\s/]+\.so[.\d]*): (?:undefined symbol: |symbol )(\S*(?:nvJitLink|cudnn|cublas)\w*)", output
    ):
        other = next(name for name in ("nvJitLink", "cudnn", "cublas") if name in clash[2])
        return Finding(
            f"CUDA libraries clash: {clash[1]} needs {clash[2]}, which the lib{other} that was loaded lacks",
            "Remove CUDA folders from LD_LIBRARY_PATH. If that does not help, install torch again, so that its "
            "nvidia-* packages match, and keep OneFlow out of its venv",
        )
    if missing := re.search(r"(libcu\w+\.so[.\d]*): cannot open shared object file", output):
        return Finding(
            f"the CUDA library {missing[1]} is missing", f"For OneFlow: {INSTALL_ONEFLOW}. For torch: reinstall it"
        )
    if header := re.search(
        r"(?:fatal error:|include file:) '?([\w/]+(?:\.h)?)'?(?:: No such file| file not found)", output
    ):
        package = "Python's development package, such as python3-dev" if header[1] == "Python.h" else "all of g++"
        return Finding(f"the compiler lacks the header {header[1]}", f"Install {package}")
    for pattern, finding in _KNOWN:
        if re.search(pattern, output):
            return finding
    if absent := re.search(r"No module named '(\w+)'", output):
        return Finding(
            f"the package {absent[1]} is not installed", f'Run "{sys.executable}" -m pip install {absent[1]}'
        )
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    telling = [line for line in lines if re.search(r"Error\b|error:|Check failed", line)] or lines
    cause = ": ".join(filter(None, (otherwise, telling[-1][:300] if telling else "")))
    return Finding(cause or "it failed without a message", ASK_THE_DOCTOR)
