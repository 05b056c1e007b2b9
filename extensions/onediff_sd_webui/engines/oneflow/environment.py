"""Finds and installs the private Python that has OneFlow. Its CUDA libraries would overwrite torch's in the host's."""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from ..diagnosis import NO_ONEFLOW, NO_ONEFLOW_WHEEL, EngineFailure, Finding, diagnose
from ..installs import FINISHED, private_home, run_step, without_paths

PYTHON_VARIABLE = "ONEDIFF_ONEFLOW_PYTHON"
# The wheel names neither CUDA library, and cannot be imported without them even on a CPU.
PACKAGES = ("oneflow==0.9.0", "numpy<2", "nvidia-cublas-cu11", "nvidia-cudnn-cu11<9")
_UNFINISHED = "onediff-unfinished"
_DISTRIBUTED = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_FUSIONS = ("ENABLE_ROUND_TRIP", "CSE", "FUSE_FORWARD_OPS", "GROUP_MATMUL", "PREFER_NHWC")


def usual_folder() -> Path:
    return private_home("oneflow")


def python() -> Path:
    named = os.environ.get(PYTHON_VARIABLE, "").strip().strip("\"'")
    if not named:
        return usual_folder() / "bin" / "python"
    path = Path(os.path.abspath(os.path.expanduser(named)))
    return path / "bin" / "python" if path.is_dir() else path


def why_missing() -> Finding | None:
    if os.environ.get(PYTHON_VARIABLE, "").strip():
        missing = Finding(f"{PYTHON_VARIABLE} names {python()}, which is no file", "Name the Python that has OneFlow")
        return None if python().is_file() else missing
    if not _has_wheels():
        return NO_ONEFLOW_WHEEL
    return None if python().is_file() and (usual_folder() / FINISHED).exists() else NO_ONEFLOW


def variables(gpu_index: int | None, inherited: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The worker sees only the host's card, as its first."""
    found = {name: value for name, value in without_paths(inherited).items() if name not in _DISTRIBUTED}
    found["ONEFLOW_MLIR_ENABLE_INFERENCE_OPTIMIZATION"] = "0"  # it folds weights, which would then ignore a LoRA
    if gpu_index is None:
        return {**found, "CUDA_VISIBLE_DEVICES": ""}
    visible = inherited.get("CUDA_VISIBLE_DEVICES")
    card = visible.split(",")[gpu_index].strip() if visible else str(gpu_index)
    return {**{f"ONEFLOW_MLIR_{name}": "1" for name in _FUSIONS}, **found, "CUDA_VISIBLE_DEVICES": card}


def install(folder: Path, base_python: str | None) -> Path:
    """Returns the new environment's Python. Raises EngineFailure. Running it again finishes or mends an install."""
    private = folder / "bin" / "python"
    is_ours = any((folder / mark).exists() for mark in (_UNFINISHED, FINISHED))
    try:
        if not is_ours and folder.exists() and any(folder.iterdir()):
            raise EngineFailure(Finding(f"{folder} holds other files", "Name a new or empty folder"))
        base = _python_with_wheels(base_python)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _UNFINISHED).touch()
        run_step(base, "-m", "venv", str(folder))
        run_step(str(private), "-m", "pip", "install", "--disable-pip-version-check", *PACKAGES)
        run_step(str(private), "-c", "import oneflow")
        os.replace(folder / _UNFINISHED, folder / FINISHED)
    except OSError as error:
        raise EngineFailure(diagnose(str(error), f"{folder} cannot be set up")) from None
    return private


def _has_wheels() -> bool:
    return (platform.system(), platform.machine()) == ("Linux", "x86_64")


def _python_with_wheels(named: str | None) -> str:
    if named and not shutil.which(named):
        raise EngineFailure(Finding(f"{named} is no program", "Name a Python 3.10"))
    check = "import sys; sys.exit(sys.version_info[:2] != (3, 10))"
    for candidate in filter(None, [named] if named else [sys.executable, shutil.which("python3.10")]):
        if _has_wheels() and subprocess.run([candidate, "-c", check], capture_output=True).returncode == 0:
            return candidate
    raise EngineFailure(NO_ONEFLOW_WHEEL)
