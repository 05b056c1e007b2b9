"""What a caller may choose."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

BACKENDS = ("auto", "replay")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """cache_dir: where graphs are kept. Blank means ONEDIFF_CACHE_DIR, and then the user's cache folder."""

    cache_dir: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.cache_dir, (str, os.PathLike, type(None))):
            raise TypeError(f"cache_dir must be a path, not {type(self.cache_dir).__name__}")


def parse_options(options: Options | Mapping[str, Any] | None) -> Options:
    if isinstance(options, Options):
        return options
    if not isinstance(options, (Mapping, type(None))):
        raise TypeError(f"options must be an Options or a dict, not {type(options).__name__}")
    valid = [field.name for field in dataclasses.fields(Options)]
    for key in options or {}:
        if key not in valid:
            raise ValueError(f"unknown option {key!r}; the options are: {', '.join(valid)}")
    return Options(**(options or {}))


def check_backend(backend: object) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}; the backends are: {', '.join(BACKENDS)}")
