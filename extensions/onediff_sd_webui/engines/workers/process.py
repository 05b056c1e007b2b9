"""The host's end of a worker."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import psutil

from ..diagnosis import USE_ANOTHER_ENGINE, EngineFailure, Finding, UnsuitedGraph, WorkerLost, diagnose
from . import warden, wire

_LOG_BYTES_READ = 20_000
_SIGNALS = {-each.value: each.name for each in signal.Signals}
# Windows has no signals for these: a crash leaves its NTSTATUS as the exit status.
_WINDOWS_CRASHES = {
    3: "an abort",  # the C runtime's own status for it
    0x80000003: "a breakpoint",
    0xC0000005: "an access violation",
    0xC0000006: "a file that could not be paged in",
    0xC0000017: "not enough memory",
    0xC000001D: "an illegal instruction",
    0xC0000094: "a division by zero",
    0xC00000FD: "a stack overflow",
    0xC000012D: "not enough memory",
    0xC0000135: "a missing DLL",
    0xC0000139: "a DLL that lacks a function",
    0xC0000142: "a DLL that failed to start",
    0xC0000374: "a corrupted heap",
    0xC0000409: "an abort",  # or another fast fail
    0xE06D7363: "an uncaught C++ exception",
}
_FIRST_NTSTATUS_FAULT = 0x80000000


class Worker:
    """A fresh interpreter, never a fork, with a temporary folder that goes when it goes. One request at a time."""

    def __init__(
        self,
        module: str,
        *,
        python: str = sys.executable,
        environment: Mapping[str, str] = os.environ,
        in_background: bool = False,
    ) -> None:
        """`module` is the full name of one that has a function `handle`."""
        here = Path(__file__).resolve().parent
        self._timed_out = False
        with _as_engine_failure():
            self.folder = Path(tempfile.mkdtemp(prefix="onediff-worker-"))
        command = [sys.executable, str(here / "warden.py"), str(os.getpid()), str(self.folder)]
        command += ["low" if in_background else "usual", python, str(here / "start.py"), module]
        temporary = dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(self.folder))
        with _as_engine_failure(self.folder):
            # Outside the folder: the warden holds it open, and on Windows could then not delete it.
            self._log = tempfile.TemporaryFile(prefix="onediff-log-")  # noqa: SIM115
            self._warden = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env={**environment, **temporary},
                # Either keeps the host's Ctrl+C, and the closing of its terminal, from ending the warden too.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
            self._family = psutil.Process(self._warden.pid)
        self._end = weakref.finalize(self, _end, self._warden, self._family, self._log, self.folder, os.getpid())

    def close(self) -> None:
        self._end()

    def kill(self) -> None:
        """From any thread. It ends a read or a write that is stuck."""
        warden.kill_family(self._family)

    @property
    def is_closed(self) -> bool:
        return not self._end.alive

    def ask(
        self,
        message: wire.Message,
        blocks: Sequence[Any] = (),
        *,
        patience: float,
        on_progress: Callable[[int, int], None] = lambda _done, _total: None,
    ) -> tuple[wire.Message, list[bytearray]]:
        """`patience` is the seconds that it may stay silent. After any failure, the worker is closed."""
        assert self._warden.stdin is not None
        if self.is_closed:
            raise WorkerLost(diagnose("", "its worker was ended"))
        try:
            with self._deadline(patience):
                wire.send(self._warden.stdin, message, blocks)
            while True:
                with self._deadline(patience):
                    reply, reply_blocks = wire.receive(self._warden.stdout)
                if "progress" not in reply:
                    break
                on_progress(*reply["progress"])
        except (EOFError, OSError, ValueError):
            finding = self._cause_of_death(patience)
            self.close()
            raise WorkerLost(finding) from None
        except BaseException:  # such as Ctrl+C: the reply that is on its way would answer the next request
            self.close()
            raise
        if "error" in reply:
            self.close()
            if reply["unsuited"]:
                cause = reply["error"].strip().rpartition("NotImplementedError: ")[2]
                raise UnsuitedGraph(Finding(cause, USE_ANOTHER_ENGINE))
            raise EngineFailure(diagnose(reply["error"]))
        return reply, reply_blocks

    @contextlib.contextmanager
    def _deadline(self, seconds: float) -> Iterator[None]:
        def expire() -> None:
            self._timed_out = True
            self.kill()

        timer = threading.Timer(seconds, expire)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _cause_of_death(self, patience: float) -> Finding:
        if self._timed_out:
            return diagnose("", f"its worker hung, and was ended after {patience:.0f} s")
        how, output = "its worker ended", ""
        with contextlib.suppress(OSError, ValueError, subprocess.TimeoutExpired):
            self._warden.wait(5)
            self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_BYTES_READ))
            output = self._log.read().decode(errors="replace")
            status = int((self.folder / warden.STATUS_FILE).read_text())
            how = f"its worker {how_it_ended(status)}"
            if _SIGNALS.get(status) == "SIGKILL":
                return diagnose("", "its worker was killed, perhaps for lack of memory")
        return diagnose(output, how)


def how_it_ended(status: int) -> str:
    if status in _SIGNALS:
        return f"died of {_SIGNALS[status]}"
    number = f"0x{status:08X}" if status >= _FIRST_NTSTATUS_FAULT else str(status)
    if sys.platform == "win32" and status in _WINDOWS_CRASHES:
        return f"died of {_WINDOWS_CRASHES[status]} (status {number})"
    return f"ended with status {number}"


@contextlib.contextmanager
def _as_engine_failure(folder_to_delete: Path | None = None) -> Iterator[None]:
    try:
        yield
    except (OSError, psutil.Error) as error:
        if folder_to_delete:
            shutil.rmtree(folder_to_delete, ignore_errors=True)
        raise EngineFailure(diagnose(str(error), "its worker could not be started")) from None


def _end(process: subprocess.Popen[bytes], family: psutil.Process, log: IO[bytes], folder: Path, owner: int) -> None:
    if os.getpid() != owner:  # a fork of the host is exiting
        return
    if process.returncode is None:  # once it is reaped, its id may be another's
        warden.kill_family(family)
    process.wait()
    for stream in filter(None, (process.stdin, process.stdout, log)):
        with contextlib.suppress(OSError):
            stream.close()
    warden.delete_folder(folder)
