"""What a cache entry depends on, beside its graph: the software, and for kernels and times, the machine.

Every key holds the software. A graph's adds the format, the recording, the engine, whether it is a block, its modes,
attention and layout, and whether oneDNN is present. Those of kernels add Triton's and libc's versions and the machine.
Those of times add the machine and what was timed; a memo's, the machine, the model's class, its inputs and autocast.
"""

import contextlib
import functools
import hashlib
import inspect
import platform
import re
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import torch

from ..kernels.cuda import cards, driver
from . import cpuid

# Instruction sets. The other flags, such as those for mitigations, differ between machines that can share kernels.
_INSTRUCTIONS = re.compile(
    r"(s?sse|avx|amx|apx|fma|f16c|bmi|adx|abm|popcnt|movbe|gfni|vaes|vpclmul|sha|xop|tbm|asimd|sve|sme|bf16|i8mm|fphp)"
)
# Code that starts jobs or shows their outcome, and never runs inside a recording or a graph. All other files count.
_FRONT_ENDS = re.compile(
    r"__main__\.py|cli/|doctor/|samples/|hosts/(summary\.py|webui/(?!forks/)|comfyui/(nodes|siliconflow\w*)\.py)"
)
_SOURCE_SUFFIXES = (".py", ".cpp", ".h", ".cu")


def software(kind: type | None = None) -> str:
    """This package's source, that of a class from outside it, and torch's version."""
    return f"{_digest_of_source(kind)} torch={torch.__version__}"


def digest_of_package(package: Path) -> str:
    """Of the files that can change what a graph computes."""
    names = sorted(file.relative_to(package).as_posix() for file in package.rglob("*"))
    sources = (name for name in names if name.endswith(_SOURCE_SUFFIXES) and not _FRONT_ENDS.match(name))
    return _digest("", (package / name for name in sources))


@functools.cache
def _digest_of_source(kind: type | None) -> str:
    if kind is None:
        return digest_of_package(Path(__file__).parent.parent)
    file = Path(inspect.getfile(kind))
    return _digest(_digest_of_source(None), [file] if file.suffix in _SOURCE_SUFFIXES else [])


def _digest(start: str, files: Iterable[Path]) -> str:
    return hashlib.sha256("".join([start, *(file.read_text(encoding="utf-8") for file in files)]).encode()).hexdigest()


def identity(device: torch.device) -> str:
    """Each region asks for it, so all that takes a file or a call to the driver is found out once."""
    hardware = gpu_facts(device) if device.type == "cuda" else f"{torch.get_num_threads()} threads"
    return f"{software()} {_system()} {cpu_features()} {hardware}"


@functools.cache
def _system() -> str:
    return f"{sys.implementation.cache_tag} {platform.system()} {platform.machine()}"


@functools.cache
def gpu_facts(device: torch.device) -> str:
    card = f"{torch.cuda.get_device_name(device)} {torch.cuda.get_device_capability(device)}"
    return f"{card} driver={driver.version()}" if cards.is_nvidia(device) else card


@functools.cache
def cpu_features() -> str:
    flags = _features_on_windows() if sys.platform == "win32" else _listed_features()
    return " ".join([torch.backends.cpu.get_cpu_capability(), *flags])


def halves_without_instructions() -> list[torch.dtype]:
    """With such instructions, torch multiplies in that dtype faster than in fp32."""
    flags = {torch.bfloat16: "_bf16", torch.float16: "_fp16"}
    return [dtype for dtype, flag in flags.items() if flag not in cpu_features()]


def _listed_features() -> list[str]:
    try:
        listed = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    except OSError:
        listed = None
    return sorted(filter(_INSTRUCTIONS.match, listed[1].split())) if listed else [platform.processor()]


def _features_on_windows() -> list[str]:
    """The model's name is not enough, since a virtual machine may hide some of its instruction sets."""
    with contextlib.suppress(OSError):
        if sysconfig.get_platform() == "win-amd64":
            return [platform.processor(), *cpuid.on_windows()]
    return [platform.processor(), platform.node()]  # so that no other machine shares its kernels
