"""What `install oneflow` and `install compiler` share: a folder of the user's, and a pip that leaves the host alone."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from .diagnosis import EngineFailure, diagnose

FINISHED = "onediff-finished"  # the file that an install writes last


def private_home(name: str) -> Path:
    if sys.platform == "win32":
        parent = Path(os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/AppData/Local"), "Programs")
    else:
        parent = Path(os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share"))
    return Path(os.path.abspath(parent), "onediff-sd-webui", name)


def without_paths(inherited: Mapping[str, str]) -> dict[str, str]:
    """With these, a private Python would read the host's packages, or pip would write to them."""
    redirections = ("PYTHONPATH", "PYTHONHOME", "PIP_TARGET", "PIP_PREFIX", "PIP_USER", "PIP_PYTHON")
    return {name: value for name, value in inherited.items() if name not in redirections}


def run_step(*command: str, **variables: str) -> None:
    """pip's progress goes to the console, and its errors into the diagnosis."""
    environment = {**without_paths(os.environ), **variables}
    done = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True, errors="replace")
    if done.returncode:
        raise EngineFailure(diagnose(done.stderr, f"{' '.join(command[1:4])} failed"))
