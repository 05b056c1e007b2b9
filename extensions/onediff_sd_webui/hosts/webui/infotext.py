"""Writes what ran into an image's infotext, and reads it back when that is pasted."""

from collections.abc import Collection, Mapping
from typing import Any

from ...engines.registry import EAGER, ENGINES
from ...modes.base import Level, Mode
from ...modes.presets import PRESETS, SAME_PICTURE
from ...modes.registry import MODES, levels_in
from . import picks
from .picks import Pick
from .request import Request

KEY = "OneDiff"
ENGINE_KEY = "OneDiff engine"  # what was asked for, where KEY says what ran
PRESET_KEY = "OneDiff preset"  # likewise, where the modes' keys say what ran
AS_IN_SETTINGS = "as in Settings"
SCRIPT_TITLE = "OneDiff"
_PICKS = "OneDiff picks"  # only in pasted parameters: those that `prepare_paste` took out of the prompt


def describe(engines: Collection[str], eager_calls: int) -> str:
    """`replay` comes last, since it only stands in for another, and a paste chooses the first."""
    if not engines:
        return EAGER
    names = " + ".join(name for name in reversed(ENGINES.choices) if name in engines)
    return f"{names} (partly eager)" if eager_calls else names


def job_keys() -> list[str]:
    return [KEY, ENGINE_KEY, PRESET_KEY, *(mode.infotext_key for mode in MODES.values())]


def describe_choices(request: Request, engine: str | None) -> dict[str, str]:
    is_a_preset = request.preset != SAME_PICTURE and not request.modes
    return {ENGINE_KEY: engine or AS_IN_SETTINGS, **({PRESET_KEY: request.preset} if is_a_preset else {})}


def describe_modes(used: Mapping[str, Level]) -> dict[str, Any]:
    return {mode.infotext_key: used[name] for name, mode in MODES.items() if name in used}


def prepare_paste(params: dict[str, Any], available_loras: Collection[str], rows: int) -> None:
    """Moves picked LoRAs from the prompt back to the panel. An infotext without ENGINE_KEY chooses the script too."""
    if KEY not in params and picks.KEY not in params:
        return
    if ENGINE_KEY not in params and params.setdefault("Script", SCRIPT_TITLE) != SCRIPT_TITLE:
        return
    prompt = str(params.get("Prompt", ""))
    listed = dict.fromkeys(picks.parse(str(params.get(picks.KEY, ""))))
    moved = [pick for pick in listed if pick.name in available_loras and pick.tag in prompt][:rows]
    params[_PICKS] = moved
    for key in ("Prompt", "Hires prompt"):
        if params.get(key):
            params[key] = picks.without_tags(params[key], moved)


def pasted_on(params: dict[str, Any]) -> bool | None:
    """None leaves the control as it is."""
    return True if ENGINE_KEY in params else None


def pasted_enabled(params: dict[str, Any]) -> bool | None:
    is_named = KEY in params or ENGINE_KEY in params
    return is_named if is_named or picks.KEY in params else None


def pasted_engine(params: dict[str, Any]) -> str | None:
    """The one that was chosen. An infotext that does not tell gives the one that ran."""
    if ENGINE_KEY in params:
        return str(params[ENGINE_KEY]) if params[ENGINE_KEY] in ENGINES.choices else AS_IN_SETTINGS
    engine = str(params.get(KEY, "")).partition(" ")[0]
    return engine if engine in ENGINES.choices else None


def pasted_preset(params: dict[str, Any]) -> str:
    """The one that is named, unless a mode is named too that it cannot have turned on."""
    if (name := str(params.get(PRESET_KEY))) not in PRESETS:
        return SAME_PICTURE
    possible = {**PRESETS[name].levels, **dict.fromkeys(PRESETS[name].with_few_steps, True)}
    ran = levels_in({each: _written_level(mode, params) for each, mode in MODES.items()})
    return name if ran.items() <= possible.items() else SAME_PICTURE


def pasted_level(params: dict[str, Any], mode: Mode) -> Level:
    preset = pasted_preset(params)
    return (
        _written_level(mode, params)
        if preset == SAME_PICTURE
        else PRESETS[preset].levels.get(mode.name, mode.levels[0])
    )


def _written_level(mode: Mode, params: dict[str, Any]) -> Level:
    """An image that does not name the mode was made without it."""
    written = str(params.get(mode.infotext_key)).lower()
    return next((level for level in mode.levels if str(level).lower() == written), mode.levels[0])


def pasted_pick(params: dict[str, Any], row: int) -> Pick | None:
    moved = params.get(_PICKS)
    return moved[row] if isinstance(moved, list) and row < len(moved) else None
