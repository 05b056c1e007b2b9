from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ..base import OFF, Director, Level, Mode, ModelCall, Plan

if TYPE_CHECKING:
    from torch import fx

    from ...cache.measurements import Measurements


class Pace(NamedTuple):
    steps_per_full_step: int
    most_movement: float  # of a transformer's first block since the last full call, as a share of what it adds
    skips_under_noise: str  # F for a full call, in turns with the skipped ones


PACES: dict[Level, Pace] = {
    "light": Pace(2, 0.15, "FF."),
    "balanced": Pace(3, 0.3, "F."),
    "strong": Pace(5, 0.5, "F.."),
}


class StepCache(Mode):
    title, noun = "Step cache", "the step cache"
    infotext_key = "OneDiff step cache"
    levels = (OFF, *PACES)
    spans_steps = True

    def plan(self, graph: fx.Graph, level: Level, is_block: bool, measurements: Measurements) -> Plan | None:
        from . import shallow  # late, since it needs torch

        return None if is_block else Plan(split=shallow.split(graph, PACES[level].steps_per_full_step))

    def director(self, level: Level, call: ModelCall) -> Director | None:
        from . import directors

        return directors.director_for(call, PACES[level])
