"""A folder of content-addressed entries. An entry is whole or absent, and holds only text.

An entry is four lines: the format, a checksum, a description and the body. The checksum covers the key too, so that
a file which was renamed cannot answer for another computation.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import uuid
from pathlib import Path
from typing import NamedTuple

from .about import About

FORMAT = b"onediff-graph 1"
SUFFIX = ".odgraph"
_ENTRY_NAME = re.compile(rf"[0-9a-f]{{32}}{re.escape(SUFFIX)}")
_ANY_FORMAT = re.compile(rb"onediff-graph \d+")


class DamagedEntry(Exception):
    pass


class Entry(NamedTuple):
    path: Path
    about: About
    bytes: int
    last_used: float

    @property
    def key(self) -> str:
        return self.path.stem


def cache_folder(typed: str | os.PathLike[str] | None, default: Path | None = None) -> Path:
    """The folder as a person typed it. Blank means ONEDIFF_CACHE_DIR, then `default`, then the user's cache folder."""
    for candidate in (typed, os.environ.get("ONEDIFF_CACHE_DIR")):
        text = os.fspath(candidate or "").strip()
        if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
            text = text[1:-1].strip()
        if text:
            return Path(os.path.abspath(os.path.expanduser(text)))
    user_caches = os.environ.get("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME")
    return default or Path(user_caches or os.path.expanduser("~/.cache"), "onediff-sd-webui")


def make_key(*parts: str) -> str:
    """Other formats get other names, so that no release overwrites the entries of another."""
    digest = hashlib.sha256(b"\0".join([FORMAT, *(part.encode() for part in parts)]))
    return digest.hexdigest()[:32]  # short, for Windows' limit on paths


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def read(self, key: str) -> str | None:
        found = self._read(key)
        return None if found is None else found[1]

    def touch(self, key: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            os.utime(self._path(key))

    def label(self, key: str, name: str) -> None:
        """The name goes inside the entry, so it is never a path. Raises as `read` and `write` do."""
        found = self._read(key)
        if found is not None and name not in found[0].labels:
            about, body = found
            self.write(key, body, about._replace(labels=(*about.labels, name)))

    def entries(self) -> list[Entry]:
        """Never a file of the user's, nor an entry in another release's format."""
        try:
            paths = [path for path in self.folder.iterdir() if _ENTRY_NAME.fullmatch(path.name)]
        except (OSError, ValueError):
            return []
        entries = []
        for path in paths:
            with contextlib.suppress(OSError), path.open("rb") as file:  # another process may have deleted it
                written_as, _, about = (file.readline().strip() for _ in range(3))
                if written_as == FORMAT or not _ANY_FORMAT.fullmatch(written_as):
                    status = os.fstat(file.fileno())
                    entries.append(Entry(path, About.loads(about), status.st_size, status.st_mtime))
        return entries

    def write(self, key: str, body: str, about: About) -> None:
        """Raises OSError or ValueError if the folder cannot be written, and leaves nothing behind."""
        self.folder.mkdir(parents=True, exist_ok=True)
        unfinished = self.folder / f"{uuid.uuid4().hex}{SUFFIX}.partial"
        try:
            with unfinished.open("xb") as file:
                file.write(_entry(key, f"{about.dumps()}\n{body}".encode()))
                file.flush()
                os.fsync(file.fileno())
            os.replace(unfinished, self._path(key))
        finally:
            with contextlib.suppress(OSError):
                unfinished.unlink(missing_ok=True)

    def _read(self, key: str) -> tuple[About, str] | None:
        try:
            content = self._path(key).read_bytes()
        except (OSError, ValueError):  # ValueError: a name that the system cannot express
            return None
        checked = content.split(b"\n", 2)[-1]
        if content != _entry(key, checked):
            raise DamagedEntry(f"{self._path(key)} fails its checksum")
        about, _, body = checked.partition(b"\n")
        return About.loads(about), body.decode(errors="replace")

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}{SUFFIX}"


def _entry(key: str, checked: bytes) -> bytes:
    return b"\n".join([FORMAT, hashlib.sha256(key.encode() + checked).hexdigest().encode(), checked])
