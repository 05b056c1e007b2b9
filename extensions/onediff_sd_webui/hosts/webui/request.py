"""What a job asks of OneDiff, and the forms in which API callers say it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ...engines.registry import ENGINES
from ...modes import presets
from ...modes.registry import MODES, levels_in

MAX_LABEL_LENGTH = 255
_KEYS = ("enabled", "backend", "wait", presets.KEY)  # and the modes


class BadRequest(ValueError):
    """The message names the field."""


@dataclasses.dataclass(frozen=True)
class Request:
    enabled: bool = True
    backend: str | None = None  # None: as in Settings
    wait: bool | None = None  # likewise
    modes: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # as they were given
    # The arguments of `onediff_diffusion_model`.
    label_to_load: str = ""
    label_to_save: str = ""
    always_recompile: bool = False
    times: bool = False  # only a prebuild times every engine
    chooses_anew: bool = False  # whatever was decided by a timing, because the user measures
    preset: str = presets.SAME_PICTURE

    def changed(self, given: Mapping[str, Any]) -> Request:
        """`given` has the API's keys."""
        modes = {**self.modes, **{key: value for key, value in given.items() if key in MODES}}
        return dataclasses.replace(self, **{key: given[key] for key in _KEYS if key in given}, modes=modes)


def check(request: Request) -> None:
    for name, flag in (("enabled", request.enabled), ("wait", request.wait is None or request.wait)):
        if not isinstance(flag, bool):
            raise BadRequest(f"{name} must be true or false, not {flag!r}")
    try:
        levels_in(request.modes)
        presets.check(request.preset)
        if request.backend is not None:
            ENGINES.name_for(request.backend)
    except ValueError as error:
        raise BadRequest(str(error)) from None


def take_arguments(script: Any, p: Any) -> list[Any]:
    """What the API caller really sent to a dropdown script.

    The API splices `script_args` into one list for all scripts, whatever its length, and then cuts our share out by
    position. So the share may hold another script's values, and only the list's growth tells how many are ours.
    Later scripts get their own places back.
    """
    share = script.args_to - script.args_from
    usual_length = max(1, *(each.args_to or 0 for each in p.scripts.scripts))
    given = slice(script.args_from, script.args_from + max(0, len(p.script_args) - usual_length + share))
    arguments = list(p.script_args[given])
    if isinstance(p.script_args, list):
        p.script_args[given] = [None] * share
    return arguments


def parse_request(arguments: Sequence[Any], field: str) -> Request:
    if not arguments:
        return Request()
    if len(arguments) > 1 or not isinstance(arguments[0], dict):
        raise BadRequest(f'{field} must hold one object, such as [{{"enabled": true}}]')
    for key in arguments[0]:
        if key not in (*_KEYS, *MODES):
            raise BadRequest(f"unknown key {key!r} in {field}; the keys are: {', '.join((*_KEYS, *MODES))}")
    request = Request().changed(arguments[0])
    check(request)
    return request


def parse_positional_request(arguments: Sequence[Any]) -> Request:
    """As SiliconFlow's extension reads them: flags by their truth, and nothing after the fourth."""
    quantization, to_load, to_save, always_recompile, *_ = (*arguments, None, None, None, None)
    return Request(
        modes={"int8": bool(quantization)},
        label_to_load="" if to_load == "None" else _label(to_load, "script_args[1], the cache to load,"),
        label_to_save=_label(to_save, "script_args[2], the name to save under,"),
        always_recompile=bool(always_recompile),
    )


def _label(value: Any, field: str) -> str:
    if not value:
        return ""
    if not isinstance(value, str) or len(value) > MAX_LABEL_LENGTH:
        raise BadRequest(f"{field} must be a text of at most {MAX_LABEL_LENGTH} characters")
    return value.encode(errors="replace").decode()  # JSON can carry half a character, which no reply could
