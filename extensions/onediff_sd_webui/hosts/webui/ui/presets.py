"""The first view's one choice. `javascript/onediff.js` keeps it in step with the controls that a job reads."""

import html
import json

from ....modes.presets import PRESETS, Preset
from ....modes.registry import MODES


def view(group: str) -> str:
    cards = "".join(
        f'<label><input type="radio" name="{group}" value="{name}" '
        f'data-onediff-levels="{html.escape(_positions(preset))}">'
        f"<b>{preset.title}</b><span>{preset.trade}</span></label>"
        for name, preset in PRESETS.items()
    )
    own_mix = '<p class="onediff-quiet onediff-own-mix" hidden>Your own choice of modes is set under Advanced.</p>'
    return f'<div class="onediff-presets" role="radiogroup" aria-label="Speed">{cards}</div>{own_mix}'


def _positions(preset: Preset) -> str:
    """Among each mode's levels."""
    return json.dumps(
        {name: mode.levels.index(preset.levels.get(name, mode.levels[0])) for name, mode in MODES.items()}
    )
