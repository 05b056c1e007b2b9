"""As `cases.py`, for `auto`'s comparison with ComfyUI's own step."""

import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from cases import TIGHT, counted, distance, report_on
from inside import REPOSITORY
from narrow_models import MODELS, build, machine, sample, sped_up
from node_cases import SERVER, _texts

from onediff_sd_webui.cache.graphs import Graphs
from onediff_sd_webui.hosts.comfyui.session import SESSION
from onediff_sd_webui.runtime import job

sys.path.append(str(REPOSITORY / "tests"))
import handicaps


def judged(name, load, is_slowed, by_block):
    """The first image in a new cache, and the second."""
    model, facts, SERVER.last_prompt_id = MODELS[name], {}, None
    handicap = handicaps.every_engine_slowed(by_block) if is_slowed else handicaps.losing((), by_block)
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(SESSION, "graphs", Graphs(Path(folder))),
        patch.object(job, "SMALLEST_MODEL", 0),
        handicap,
        machine(load, **TIGHT) as card,
    ):
        sample(model, plain := build(model, load), 1)
        expected, first = sample(model, plain), sample(model, fast := sped_up(plain, "auto", node="7"))
        with counted(facts):
            second = sample(model, fast)
        facts.update(error=distance(first, expected), drift=distance(second, first), pins=card.pins if card else 0)
        return {**facts, **report_on(fast), "text": _texts()[-1][0]}
