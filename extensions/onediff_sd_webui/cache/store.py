"""A folder of content-addressed entries, which several processes may share. An entry is one file, whole or absent.

An entry is four lines: the format, a checksum, a description and the body. The checksum covers the key too, so that
a file which was renamed cannot answer for another computation.

It is written as a .partial file under a .lock, then renamed. Its modification time is its last use. Its body is a graph
or one of these:

Kernels   a CPU's `library`, or a GPU's `images` by dtype and each kernel's `verdicts`
inductor  the graph, its strides, and the kernels with their wrappers
auto      each contender's best time, in seconds
memo      three objects: the results' layouts, the numbers that changed, and the digests of verified entries
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import filelock

from .about import About

FORMAT = b"onediff-graph 1"
SUFFIX = ".odgraph"
DEFAULT_LIMIT_MB = 1024
MAX_ENTRY_BYTES = 256 << 20
_ENTRY_NAME = re.compile(rf"[0-9a-f]{{32}}{re.escape(SUFFIX)}")
_LEFTOVER_NAME = re.compile(rf"{_ENTRY_NAME.pattern}\.(partial|lock)")
_LEFTOVER_SECONDS = 2 * 3600  # no live process holds one for so long
_SECONDS_FOR_A_WRITE = 60
_SECONDS_FOR_A_READ = 1
_ANY_FORMAT = re.compile(rb"onediff-[a-z]+ \d+")
_LONGEST_HEADER_LINE = 1 << 20
LEDGER = "onediff-usage.txt"  # the bytes in the cache, and when they were last counted
MANY_ENTRIES = 256
_SECONDS_BETWEEN_COUNTS = 24 * 3600  # since files may also come by copying, or from a release without a ledger
_SHARE_AFTER_EVICTION = 0.9  # of a large cache's limit, so that the next write need not count again


class DamagedEntry(Exception):
    pass


class Entry(NamedTuple):
    file: str
    about: About
    bytes: int
    last_used: float

    @property
    def path(self) -> Path:
        return Path(self.file)

    @property
    def key(self) -> str:
        return self.path.stem


def make_key(*parts: str) -> str:
    """Other formats get other names, so that no release overwrites the entries of another."""
    digest = hashlib.sha256(b"\0".join([FORMAT, *(part.encode() for part in parts)]))
    return digest.hexdigest()[:32]  # short, for Windows' limit on paths


class Store:
    """It reads, replaces and deletes only files with its own kind of name, and never one in another format."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.reserves: list[Store] = []  # only read, and only for what this folder lacks
        self._listed: dict[str, Entry] = {}  # by file name, so that only changed files are opened again

    def read(self, key: str) -> str | None:
        found = self._find(key)
        return None if found is None else found[1]

    def copy_to(self, other: Store, key: str) -> None:
        """If there is such an entry. Raises as `read` and `write` do."""
        if found := self._find(key):
            other.write(key, found[1], found[0])

    def touch(self, key: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            os.utime(self._path(key))

    def label(self, key: str, name: str) -> None:
        """The name goes inside the entry, so it is never a path. Raises as `read` and `write` do."""
        with self.locked(key, seconds=5):
            found = self._read(key)
            if found is not None and name not in found[0].labels:
                about, body = found
                self.write(key, body, about._replace(labels=(*about.labels, name)))

    def entries(self) -> list[Entry]:
        listed = {}
        for file in self._named(_ENTRY_NAME):
            with contextlib.suppress(OSError):  # another process may have deleted it
                status, known = file.stat(), self._listed.get(file.name)
                is_known = known and (known.bytes, known.last_used) == (status.st_size, status.st_mtime)
                if about := known.about if known and is_known else _about(file.path):
                    listed[file.name] = Entry(file.path, about, status.st_size, status.st_mtime)
        self._listed = listed
        return list(listed.values())

    def damaged(self) -> list[Entry]:
        found = []
        for entry in self.entries():
            try:
                self._read(entry.key)
            except DamagedEntry:
                found.append(entry)
        return found

    def foreign_files(self) -> list[Path]:
        return [Path(file) for file in self._named(_ENTRY_NAME) if _is_foreign(Path(file))]

    def write(self, key: str, body: str, about: About) -> None:
        """Raises OSError or ValueError if the folder cannot be written, and leaves nothing behind."""
        if _is_foreign(self._path(key)):
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        unfinished = self.folder / f"{uuid.uuid4().hex}{SUFFIX}.partial"
        try:
            with unfinished.open("xb") as file:
                file.write(_entry(key, f"{about.dumps()}\n{body}".encode()))
                file.flush()
                os.fsync(file.fileno())
            _between_reads(os.replace, unfinished, self._path(key))
        finally:
            _unlink_quietly(unfinished)

    def discard(self, key: str) -> None:
        if not _is_foreign(self._path(key)):
            with contextlib.suppress(OSError, ValueError):
                _between_reads(os.unlink, self._path(key))
                _unlink_quietly(self.folder / LEDGER)  # its total is wrong now

    def clear(self) -> int:
        """Returns how many entries went. Raises OSError if one stays."""
        entries = self.entries()
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                _between_reads(os.unlink, entry.path)
        self.sweep(older_than=_SECONDS_FOR_A_WRITE)
        _unlink_quietly(self.folder / LEDGER)
        return len(entries)

    def evict(self, limit_bytes: float, just_written: str, spared: str = "") -> None:
        """Delete the least recently used entries until the rest fit.

        The ledger keeps a running total, so that a write does not list the folder.
        """
        ledger = self.folder / LEDGER
        with contextlib.suppress(OSError, ValueError):  # no ledger, or one that another process is writing
            total, counted_at = map(int, ledger.read_bytes().split())
            total += self._path(just_written).stat().st_size
            if total <= limit_bytes and 0 <= time.time() - counted_at < _SECONDS_BETWEEN_COUNTS:
                ledger.write_text(f"{total} {counted_at}")
                return
        self.sweep()
        entries = sorted(self.entries(), key=lambda entry: entry.last_used)
        total, is_large = sum(entry.bytes for entry in entries), len(entries) >= MANY_ENTRIES
        target = _SHARE_AFTER_EVICTION * limit_bytes if is_large and total > limit_bytes else limit_bytes
        for entry in entries:
            if total > target and entry.key != (spared or just_written):
                self.discard(entry.key)
                total -= entry.bytes
        with contextlib.suppress(OSError):  # another user's, in a shared folder; the next write counts again
            ledger.write_text(f"{total} {int(time.time())}")

    def sweep(self, older_than: float = _LEFTOVER_SECONDS) -> None:
        """Delete what killed writers left."""
        for file in self._named(_LEFTOVER_NAME):
            with contextlib.suppress(OSError):
                if time.time() - file.stat().st_mtime >= older_than:
                    os.unlink(file)

    @contextlib.contextmanager
    def locked(self, key: str, seconds: float) -> Iterator[None]:
        """Keeps other processes from making the same entry. That only saves work, so it goes on without a lock too."""
        path = self.folder / f"{key}{SUFFIX}.lock"
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, ValueError, NotImplementedError):  # a timeout is an OSError
                self.folder.mkdir(parents=True, exist_ok=True)
                if os.access(self.folder, os.W_OK):
                    stack.enter_context(filelock.FileLock(path, timeout=seconds))
                    stack.callback(_unlink_quietly, path)  # whoever still waits will find the entry
            yield

    def _find(self, key: str) -> tuple[About, str] | None:
        return next(filter(None, (store._read(key) for store in (self, *self.reserves))), None)

    def _read(self, key: str) -> tuple[About, str] | None:
        try:
            with self._path(key).open("rb") as file:
                if _is_another_format(file.readline(_LONGEST_HEADER_LINE)):
                    return None
                if os.fstat(file.fileno()).st_size > MAX_ENTRY_BYTES:
                    raise DamagedEntry(f"{self._path(key)} is larger than any entry")
                file.seek(0)
                content = file.read()
        except (OSError, ValueError):  # ValueError: a name that the system cannot express
            return None
        checked = content.split(b"\n", 2)[-1]
        if content != _entry(key, checked):
            raise DamagedEntry(f"{self._path(key)} fails its checksum")
        about, _, body = checked.partition(b"\n")
        return About.loads(about), body.decode(errors="replace")

    def _named(self, pattern: re.Pattern[str]) -> list[os.DirEntry[str]]:
        try:
            return [file for file in os.scandir(self.folder) if pattern.fullmatch(file.name)]
        except (OSError, ValueError):
            return []

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}{SUFFIX}"


def _entry(key: str, checked: bytes) -> bytes:
    return b"\n".join([FORMAT, hashlib.sha256(key.encode() + checked).hexdigest().encode(), checked])


def _is_another_format(first_line: bytes) -> bool:
    return first_line.strip() != FORMAT and bool(_ANY_FORMAT.fullmatch(first_line.strip()))


def _about(path: str) -> About | None:
    """None for an entry in another format."""
    with open(path, "rb") as file:
        written_as, _, about = (file.readline(_LONGEST_HEADER_LINE) for _ in range(3))
    return None if _is_another_format(written_as) else About.loads(about)


def _is_foreign(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return _is_another_format(file.readline(_LONGEST_HEADER_LINE))
    except (OSError, ValueError):
        return False


def _between_reads(change: Callable[..., None], *paths: Path) -> None:
    """Windows refuses to replace or delete a file while another process, or a virus scanner, has it open."""
    deadline = time.monotonic() + _SECONDS_FOR_A_READ
    while sys.platform == "win32" and time.monotonic() < deadline and os.access(paths[-1], os.W_OK):
        with contextlib.suppress(PermissionError):
            return change(*paths)
        time.sleep(0.02)
    return change(*paths)


def _unlink_quietly(path: Path) -> None:
    with contextlib.suppress(OSError, ValueError):
        path.unlink()
