"""Reads the optional dict that an API caller passes in `script_args`."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

from ..runtime.options import check_backend


@dataclass(frozen=True)
class Request:
    enabled: bool = True
    backend: str | None = None  # None: as in Settings


def given_arguments(script: Any, p: Any) -> list[Any]:
    """What the caller really sent.

    The API splices `script_args` into one list for all scripts, whatever its length, and then cuts our share out by
    position. So the share may hold another script's values, and only the list's growth tells how many are ours.
    """
    if not getattr(p, "is_api", False):
        return []
    usual_length = max(1, *(each.args_to or 0 for each in p.scripts.scripts))
    given = len(p.script_args) - usual_length + script.args_to - script.args_from
    return list(p.script_args[script.args_from : script.args_from + max(given, 0)])


def parse_request(arguments: list[Any]) -> Request:
    if not arguments:
        return Request()
    if len(arguments) > 1 or not isinstance(arguments[0], dict):
        raise ValueError('script_args must be empty or hold one object, such as [{"enabled": true}]')
    valid = [field.name for field in fields(Request)]
    for key in arguments[0]:
        if key not in valid:
            raise ValueError(f"unknown key {key!r} in script_args; the keys are: {', '.join(valid)}")
    request = Request(**arguments[0])
    if not isinstance(request.enabled, bool):
        raise ValueError(f"enabled must be true or false, not {request.enabled!r}")
    if request.backend is not None:
        check_backend(request.backend)
    return request
