"""What a caller may choose."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any

from ...cache.store import DEFAULT_LIMIT_MB
from ...modes.base import OFF, Level
from ...modes.registry import MODES, levels_in

# SiliconFlow's OneDiff tunes its compiler with these. Here the passes choose for themselves.
_WITHOUT_EFFECT = frozenset({"dynamic", "fullgraph", "memory_format", "options"})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """cache_dir: where graphs are kept. Blank means ONEDIFF_CACHE_DIR, and then the user's cache folder.
    cache_limit_mb: beyond this, the least recently used entries are deleted.
    wait: a call blocks until its engine is built, instead of running on `replay` meanwhile.
    mode: SiliconFlow's OneDiff takes one, such as "O3". It is accepted, and changes nothing.
    step_cache: off, light, balanced or strong. Approximate: a UNet's deep layers run only on some steps.
    int8: approximate: large linear layers run on 8-bit integers.
    fast_math: approximate: large layers sum in fp16 on an RTX card, and run in bf16 on a CPU that has it.
    """

    cache_dir: str | os.PathLike[str] | None = None
    cache_limit_mb: float = DEFAULT_LIMIT_MB
    wait: bool = False
    mode: str | None = None
    step_cache: str = OFF
    int8: bool = False
    fast_math: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.cache_dir, (str, os.PathLike, type(None))):
            raise TypeError(f"cache_dir must be a path, not {type(self.cache_dir).__name__}")
        if type(self.cache_limit_mb) not in (int, float) or not self.cache_limit_mb > 0:
            raise ValueError(f"cache_limit_mb must be a number above 0, not {self.cache_limit_mb!r}")
        if not isinstance(self.wait, bool):
            raise TypeError(f"wait must be True or False, not {self.wait!r}")
        if not isinstance(self.mode, (str, type(None))):
            raise TypeError(f'mode must be a text such as "O3", not {self.mode!r}')
        levels_in(vars(self))


def parse_options(options: Options | Mapping[str, Any] | str | None) -> tuple[Options, dict[str, Level]]:
    """With the modes that they turn on. A text must be a JSON object."""
    if isinstance(options, str):
        with contextlib.suppress(ValueError):
            options = json.loads(options)
    if isinstance(options, Options):
        return options, levels_in(vars(options))
    if not isinstance(options, (Mapping, type(None))):
        raise TypeError(f"options must be an Options or a dict, not {type(options).__name__}")
    fields = [field.name for field in dataclasses.fields(Options)]
    valid = dict.fromkeys([*fields, *MODES])
    given = {key: value for key, value in (options or {}).items() if key not in _WITHOUT_EFFECT}
    for key in given:
        if key not in valid:
            raise ValueError(f"unknown option {key!r}; the options are: {', '.join(valid)}")
    return Options(**{key: value for key, value in given.items() if key in fields}), levels_in(given)
