"""What the panel's controls say, read from the values that the page sends with a job."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...modes import presets
from ...modes.registry import MODES, levels_in
from . import picks
from .infotext import AS_IN_SETTINGS, SCRIPT_TITLE
from .picks import Pick
from .request import Request, check, parse_request

ALWAYS_ON_TITLE = "OneDiff Always On"
LORA_ROWS = 6
NO_LORA = "None"
_FIRST_MODE = 2 + 2 * LORA_ROWS


class FromThePage(NamedTuple):
    is_ticked: bool
    measure_token: str  # a new one for each press of the button
    controls: Sequence[Any]


def read_controls(values: Sequence[Any]) -> tuple[Request, list[Pick]]:
    """Raises ValueError with the cause. A caller from before a mode was added gives no value for it."""
    enabled, engine, *rows = values[:_FIRST_MODE]
    given = dict(zip(presets.among_the_modes([*MODES], presets.KEY), values[_FIRST_MODE:], strict=False))
    preset = given.pop(presets.KEY, None)
    modes = {name: level for name, level in given.items() if level}
    backend = None if engine in (AS_IN_SETTINGS, None) else engine
    request = Request(enabled=bool(enabled), backend=backend, modes=modes)
    check(request)
    if isinstance(preset, str) and preset in presets.PRESETS and levels_in(modes) == presets.PRESETS[preset].levels:
        request = dataclasses.replace(request, modes={}, preset=preset)  # unless a mode was changed since
    chosen = [Pick(name, strength) for name, strength in zip(rows[::2], rows[1::2], strict=True) if is_a_lora(name)]
    picks.check(chosen)
    return request, chosen


def is_a_lora(name: Any) -> bool:
    return bool(name) and name != NO_LORA


def from_the_page(p: Any) -> FromThePage | None:
    """None for a job of the API, or one that another extension made up."""
    switches, controls = _share_of(p, ALWAYS_ON_TITLE)[1:], _share_of(p, SCRIPT_TITLE)
    if getattr(p, "is_api", False) or len(switches) < 2 or len(controls) < _FIRST_MODE or controls[0] is None:
        return None
    return FromThePage(switches[0] is True, switches[1] if isinstance(switches[1], str) else "", controls)


def from_alwayson_scripts(p: Any) -> Request | None:
    given = [each for each in _share_of(p, ALWAYS_ON_TITLE)[:1] if each is not None]
    return parse_request(given, f'the args of "{ALWAYS_ON_TITLE}"') if given else None


def _share_of(p: Any, title: str) -> Sequence[Any]:
    for script in (*getattr(p.scripts, "alwayson_scripts", ()), *getattr(p.scripts, "selectable_scripts", ())):
        if script.name == title.lower():
            return (p.script_args or ())[script.args_from : script.args_to]
    return ()
