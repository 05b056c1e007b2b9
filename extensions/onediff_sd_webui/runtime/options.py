"""What a caller may choose."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from ..cache.store import DEFAULT_LIMIT_MB


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """cache_dir: where graphs are kept. Blank means ONEDIFF_CACHE_DIR, and then the user's cache folder.
    cache_limit_mb: beyond this, the least recently used entries are deleted.
    wait: a call blocks until its engine is built, instead of running on `replay` meanwhile.
    """

    cache_dir: str | os.PathLike[str] | None = None
    cache_limit_mb: float = DEFAULT_LIMIT_MB
    wait: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.cache_dir, (str, os.PathLike, type(None))):
            raise TypeError(f"cache_dir must be a path, not {type(self.cache_dir).__name__}")
        if type(self.cache_limit_mb) not in (int, float) or not self.cache_limit_mb > 0:
            raise ValueError(f"cache_limit_mb must be a number above 0, not {self.cache_limit_mb!r}")
        if not isinstance(self.wait, bool):
            raise TypeError(f"wait must be True or False, not {self.wait!r}")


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
