"""The first view's one choice. `javascript/onediff.js` keeps it in step with the single modes, which a job reads."""

import html
import json
from typing import NamedTuple

from ....modes.base import Level
from ....modes.registry import MODES


class Preset(NamedTuple):
    title: str
    trade: str
    levels: dict[str, Level]  # the other modes are off


PRESETS = (
    Preset("Same picture", "Gives up nothing. Only rounding differs.", {}),
    Preset("Faster", "Reuses work between steps. Fine details shift a little.", {"step_cache": "balanced"}),
    Preset(
        "Fastest",
        "Reuses more, and rounds more. Details change, and can soften.",
        {"step_cache": "strong", "fast_math": True},
    ),
)


def view(group: str) -> str:
    cards = "".join(
        f'<label><input type="radio" name="{group}" data-onediff-levels="{html.escape(_positions(preset))}">'
        f"<b>{preset.title}</b><span>{preset.trade}</span></label>"
        for preset in PRESETS
    )
    own_mix = '<p class="onediff-quiet onediff-own-mix" hidden>Your own choice of modes is set under Advanced.</p>'
    return f'<div class="onediff-presets" role="radiogroup" aria-label="Speed">{cards}</div>{own_mix}'


def _positions(preset: Preset) -> str:
    """Among each mode's levels."""
    return json.dumps(
        {name: mode.levels.index(preset.levels.get(name, mode.levels[0])) for name, mode in MODES.items()}
    )
