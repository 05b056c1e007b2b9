"""What the doctor looks at, in the order that it reports."""

import functools
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from ..engines import private_compiler, toolchain
from ..engines.diagnosis import ASK_THE_DOCTOR, EngineFailure, Finding, WorkerLost, finding_for
from ..engines.registry import ENGINES, REPLAY

PATIENCE = 600  # seconds for one probe
_PACKAGES = ("torch", "gradio", "xformers", "filelock", "psutil")


class Check(NamedTuple):
    name: str
    ok: bool
    detail: str  # for a failure, its cause
    cure: str = ""


def examine(
    cache: Path, device: str | None, *, shows_folder: bool = True, stop: threading.Event | None = None
) -> Iterator[Check]:
    """`device` None means the first GPU, if there is one. `stop` ends it, without the check that is under way."""
    stop, has_a_device = stop or threading.Event(), True
    looks: dict[str, Callable[[], str]] = {
        "system": lambda: f"{platform.platform()}, Python {platform.python_version()}",
        "packages": _packages,
        "compilers": _compilers,
        "cache": lambda: _cache(cache, shows_folder),
        "device": functools.partial(_probe, {"device": device}, stop),
        **{engine: functools.partial(_probe, {"device": device, "engine": engine}, stop) for engine in ENGINES},
    }
    for name, look in looks.items():
        found = _check(name, look) if has_a_device else Check(name, False, "it was not tried", "Mend the device first")
        has_a_device &= found.ok or name != "device"
        if stop.is_set():
            return
        yield found


def names() -> list[str]:
    """Of the checks that `examine` gives."""
    return ["system", "packages", "compilers", "cache", "device", *ENGINES]


def works(checks: Sequence[Check]) -> bool:
    """Whether images can be compiled at all, since the other engines are optional."""
    return any(check.ok for check in checks if check.name == REPLAY)


def verdict(checks: Sequence[Check]) -> str:
    failed = [check for check in checks if not check.ok]
    if not works(checks):
        first = next(check for check in failed if check.name in ("device", REPLAY))
        return f"OneDiff does not work here: {first.detail}."
    faults = [check.name for check in failed if check.name not in ENGINES]
    engines = [check.name for check in failed if check.name in ENGINES]
    line = f"OneDiff works here, but see: {', '.join(faults)}." if faults else "OneDiff works here."
    return f"{line} Optional engines that do not: {', '.join(engines)}." if engines else line


def _check(name: str, look: Callable[[], str]) -> Check:
    try:
        return Check(name, True, look())
    except Exception as error:
        cause, cure = finding_for(error)
        if cure == ASK_THE_DOCTOR:
            again = "Check again while nothing else is running. If it fails again, please report it"
            cure = again if isinstance(error, WorkerLost) else "No cure is known; please report it"
        return Check(name, False, cause, cure)


def _packages() -> str:
    versions = {name: next((each.version for each in metadata.distributions(name=name)), None) for name in _PACKAGES}
    if any(metadata.distributions(name="oneflow")):
        raise EngineFailure(
            Finding(
                "OneFlow is installed beside torch, where its CUDA libraries can clash with torch's",
                f'Run "{sys.executable}" -m pip uninstall oneflow, and install torch again. OneDiff uses its own copy',
            )
        )
    return ", ".join(f"{name} {version}" for name, version in versions.items() if version) or "none were found"


def _compilers() -> str:
    compiler = toolchain.cpp_compiler()
    if compiler:
        done = subprocess.run([compiler, "--version"], capture_output=True, text=True, errors="replace", timeout=60)
        compiler = (done.stdout or done.stderr).partition("\n")[0].strip() or compiler
    if private_compiler.installed_at() is not None:
        use = "for native" if toolchain.private_install_in_use() else "not in use"
        compiler = ", ".join(filter(None, (compiler, f"{private_compiler.PACKAGE.replace('==', ' ')} ({use})")))
    return f"C++: {compiler or 'none'}; Triton: {', '.join(toolchain.triton_versions()) or 'none'}"


def _cache(folder: Path, shows_folder: bool) -> str:
    from ..cache.store import Store  # it needs filelock

    store, name = Store(folder), str(folder) if shows_folder else "the folder"
    nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    entries, damaged = store.entries(), store.damaged()
    if damaged:
        raise EngineFailure(
            Finding(f"{name} holds {len(damaged)} damaged entries", "None is needed: they are built again")
        )
    summary = f"{name}: {len(entries)} entries, {sum(entry.bytes for entry in entries) / 1e6:.1f} MB"
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        if entries:
            return f"{summary}, read-only"
        raise EngineFailure(Finding(f"{name} cannot be written ({error.strerror})", "Choose another folder")) from None
    return f"{summary}, {shutil.disk_usage(nearest).free / 1e9:.1f} GB free"


def _probe(request: dict[str, Any], stop: threading.Event) -> str:
    from ..engines.workers.process import Worker  # it needs psutil

    worker = Worker(f"{__package__}.probes")

    def kill_if_stopped() -> None:
        while not worker.is_closed:
            if stop.wait(0.2):
                return worker.kill()

    threading.Thread(target=kill_if_stopped, daemon=True).start()
    try:
        reply, _ = worker.ask(request, patience=PATIENCE)
    finally:
        worker.close()
    if "cause" in reply:
        raise EngineFailure(Finding(reply["cause"], reply["cure"]))
    return str(reply["detail"])
