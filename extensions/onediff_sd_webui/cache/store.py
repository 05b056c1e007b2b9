"""A folder of content-addressed entries. An entry is whole or absent, and holds only text.

An entry is three lines: the format, the SHA-256 of the key and the body, and the body. The checksum covers the key
so that a file which was renamed cannot answer for another computation.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

FORMAT = b"onediff-graph 1"
SUFFIX = ".odgraph"


class DamagedEntry(Exception):
    pass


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
    return hashlib.sha256(b"\0".join([FORMAT, *(part.encode() for part in parts)])).hexdigest()


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def read(self, key: str) -> str | None:
        try:
            content = self._path(key).read_bytes()
        except (OSError, ValueError):  # ValueError: a name that the system cannot express
            return None
        body = content.split(b"\n", 2)[-1]
        if content != _entry(key, body):
            raise DamagedEntry(f"{self._path(key)} fails its checksum")
        return body.decode(errors="replace")

    def write(self, key: str, body: str) -> None:
        """Raises OSError or ValueError if the folder cannot be written, and leaves nothing behind."""
        self.folder.mkdir(parents=True, exist_ok=True)
        unfinished = self.folder / f"{uuid.uuid4().hex}{SUFFIX}.partial"
        try:
            with unfinished.open("xb") as file:
                file.write(_entry(key, body.encode()))
                file.flush()
                os.fsync(file.fileno())
            os.replace(unfinished, self._path(key))
        finally:
            with contextlib.suppress(OSError):
                unfinished.unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return self.folder / f"{key[:32]}{SUFFIX}"  # short, for Windows' limit on paths


def _entry(key: str, body: bytes) -> bytes:
    return b"\n".join([FORMAT, hashlib.sha256(key.encode() + body).hexdigest().encode(), body])
