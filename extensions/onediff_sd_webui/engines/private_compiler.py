"""Finds, installs and runs the compiler of `install compiler`: the clang and the linker inside PyPI's ziglang.

`zig c++` is not used. It would first build its own runtime libraries into a cache, and the kernels need none of them.
"""

import contextlib
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from .diagnosis import NO_COMPILER_WHEEL, EngineFailure, Finding, diagnose
from .installs import FINISHED, private_home, run_step

PACKAGE = "ziglang==0.15.2"
MEGABYTES = 260
_HEADERS = {
    "linux": ("x86-linux-gnu", "generic-glibc", "x86-linux-any", "any-linux-any"),
    "win32": ("any-windows-any",),
}
_TARGETS = {
    "linux": ("--target=x86_64-linux-gnu", "-fPIC", "-D__GLIBC_MINOR__=17"),
    "win32": ("--target=x86_64-windows-gnu",),
}
# No C++ runtime is linked, and no code runs when a DLL is loaded.
_WITHOUT_A_RUNTIME = ("-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics", "-Werror=global-constructors")
_TUNING = ("-mprefer-vector-width=512",)  # or clang may split AVX-512's vectors in two
# All that a kernel may call on Windows. Both libraries are in every Python process there.
_IMPORTS = {
    "ucrtbase": ("memcpy", "memmove", "memset", "memcmp"),
    "ntdll": ("___chkstk_ms == __chkstk",),  # it touches each page of a large stack frame
}
_SAMPLE = '#include <string.h>\nextern "C" void copy(char* to, char* from, int size) { memcpy(to, from, size); }\n'


def folder() -> Path:
    return private_home("compiler")


def is_offered() -> bool:
    """Only where the kernels can run."""
    return (sys.platform, platform.machine()) in (("linux", "x86_64"), ("win32", "AMD64"))


def program() -> Path:
    return folder() / "ziglang" / ("zig.exe" if sys.platform == "win32" else "zig")


def installed_at() -> int | None:
    """None unless an install of this release was finished. Each install gives another value."""
    with contextlib.suppress(OSError):
        if (mark := folder() / FINISHED).read_bytes() == PACKAGE.encode() and program().is_file():
            return mark.stat().st_mtime_ns
    return None


def prepare_build(zig: Path, arguments: Sequence[str], output: Path, system: str = sys.platform) -> list[list[str]]:
    """The commands that make a shared library, to be run in the output's folder. They write nowhere else."""
    headers = [word for each in _header_folders(system) for word in ("-isystem", str(zig.parent / each))]
    flags = [*_TARGETS[system], *_WITHOUT_A_RUNTIME, *_TUNING, "-nostdinc", *headers]
    commands = [["clang", *flags, *arguments, "-c", "-o", "kernels.o"]]
    if system == "win32":
        for name, functions in _IMPORTS.items():
            (output.parent / f"{name}.def").write_text("\n".join([f"LIBRARY {name}.dll", "EXPORTS", *functions, ""]))
            commands.append(["dlltool", "-m", "i386:x86-64", "-d", f"{name}.def", "-l", f"{name}.lib"])
        link = ["lld-link", "-lldmingw", "-dll", "-noentry", "-export-all-symbols", f"-out:{output.name}"]
        commands.append([*link, "kernels.o", *(f"{name}.lib" for name in _IMPORTS)])
    else:
        commands.append(["ld.lld", "-shared", "-Bsymbolic", "kernels.o", "-o", output.name])
    return [[str(zig), *each] for each in commands]


def install() -> bool:
    """False if it was there already, and works. Raises EngineFailure. Running it again mends an install."""
    if not is_offered():
        raise EngineFailure(NO_COMPILER_WHEEL)
    try:
        with _alone():
            if installed_at() is not None:
                with contextlib.suppress(EngineFailure, OSError):
                    _try_it()
                    return False
            _install_afresh()
    except (OSError, zipfile.BadZipFile) as error:
        cause = diagnose(str(error), f"{folder()} cannot be set up")
        raise EngineFailure(cause.or_else("Check that the folder can be written, and try again")) from None
    return True


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    import filelock  # late, since the doctor starts without it

    folder().parent.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(folder().with_suffix(".lock"), timeout=0):
            yield
    except filelock.Timeout:
        raise EngineFailure(Finding("another install of it is running", "Wait for that one to end")) from None


def _install_afresh() -> None:
    mark = folder() / FINISHED
    mark.unlink(missing_ok=True)
    shutil.rmtree(folder(), ignore_errors=True)
    try:
        with _work_folder() as work:
            _unpack(_download(work))
        _try_it()
        mark.write_bytes(PACKAGE.encode())
    except BaseException:
        shutil.rmtree(folder(), ignore_errors=True)
        raise


@contextlib.contextmanager
def _work_folder() -> Iterator[Path]:
    (work := folder() / "work").mkdir(parents=True, exist_ok=True)
    try:
        yield work
    finally:
        shutil.rmtree(work, ignore_errors=True)


def _download(work: Path) -> Path:
    """By pip, which knows the user's index and proxy, but installs nothing."""
    python, temporary = sys.executable, dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(work))
    flags = ("--no-deps", "--only-binary", ":all:", "--no-cache-dir", "--no-input", "--disable-pip-version-check")
    try:
        if importlib.util.find_spec("pip") is None:  # as in a venv that uv made
            run_step(python, "-m", "venv", str(work / "venv"))
            python = str(work / "venv" / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python"))
        run_step(python, "-m", "pip", "download", *flags, "--dest", str(work), PACKAGE, **temporary, PYTHONUTF8="1")
    except EngineFailure as error:
        raise EngineFailure(error.finding.or_else("Check that pip can reach PyPI, and try again")) from None
    return next(work.glob("*.whl"))


def _unpack(wheel: Path) -> None:
    """Only what the kernels need. Windows' headers are for building a DLL, so they come on Linux too."""
    headers = {f"ziglang/{each}/" for system in (sys.platform, "win32") for each in _header_folders(system)}
    wanted = (f"ziglang/{program().name}", "ziglang/LICENSE", *headers)
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder(), [name for name in archive.namelist() if name.startswith(wanted)])
    os.chmod(program(), 0o755)


def _header_folders(system: str) -> list[str]:
    return ["lib/include", *(f"lib/libc/include/{each}" for each in _HEADERS[system])]


def _try_it() -> None:
    with _work_folder() as work:
        (work / "sample.cpp").write_text(_SAMPLE)
        for command in prepare_build(program(), ["sample.cpp"], work / "sample.so"):
            done = subprocess.run(command, cwd=work, capture_output=True, encoding="utf-8", errors="replace")
            if done.returncode:
                raise EngineFailure(diagnose(done.stderr, "it cannot compile here").or_else("Please report it"))
