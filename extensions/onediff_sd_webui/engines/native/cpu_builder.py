"""Runs in the worker: compiles the kernels and tries them, so that one which crashes does so here."""

import base64
import subprocess
import sys
from pathlib import Path

import torch

from ...kernels import registry
from ...kernels.cpp.launches import Cpp
from ...kernels.samples import AWKWARD
from .. import private_compiler
from ..libraries import open_library
from ..workers.wire import Message, Progress
from .kernel_trials import declare_all, fault_of

_FLAGS = ("-std=c++17", "-O3", "-ffp-contract=fast", "-fno-math-errno")
_SHAPES = (*AWKWARD, (2, 320, 24, 24))  # the last takes several blocks along each axis
_CPU = torch.device("cpu")


@torch.no_grad()
def handle(message: Message, _blocks: list[bytearray], _report: Progress) -> tuple[Message, list[bytes]]:
    if "try" in message:
        name, dtype = message["try"].split()
        fault = fault_of(registry.KERNELS[name], _SHAPES, registry.DTYPES[dtype], _CPU)
        return {"fault": fault} if fault else {}, []
    torch.set_num_threads(message["threads"])
    declare_all(message["modules"])
    content = compile_library(message["compiler"], Path.cwd())
    loaded = registry.Loaded(Cpp, open_library(content))
    registry.LOADED.update({(_CPU, dtype): loaded for dtype in registry.DTYPES.values()})
    return {"library": base64.b64encode(content).decode()}, []


def compile_library(compiler: str, folder: Path, target: str = "native", system: str = sys.platform) -> bytes:
    """The kernels take their sizes as arguments, so one build serves every model."""
    (main := folder / "kernels.cpp").write_text("\n".join(registry.size_checks(Cpp)), encoding="utf-8")
    sources = [word for code in registry.codes_in(Cpp) for word in ("-include", str(code.source))]
    arguments = [*_FLAGS, f"-march={target}", "-I", str(Cpp.folder), *sources, main.name]
    output = folder / "kernels.so"
    if Path(compiler).stem == "zig":
        commands = private_compiler.prepare_build(Path(compiler), arguments, output, system)
    else:
        commands = [[compiler, *arguments, "-shared", "-fPIC", "-o", output.name]]
    for command in commands:
        done = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", errors="replace")
        if done.returncode:
            reason = next((line for line in done.stderr.splitlines() if "error" in line), done.stderr[-300:])
            raise RuntimeError(f"the compiler failed: {reason}")
    return output.read_bytes()
