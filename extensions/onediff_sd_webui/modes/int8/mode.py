from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from ..base import Level, Mode, Plan

if TYPE_CHECKING:
    from torch import fx

    from ...cache.measurements import Measurements

TOLERANCE = 0.1


class Int8(Mode):
    title = noun = "int8"
    infotext_key = "OneDiff int8"

    def plan(self, graph: fx.Graph, level: Level, is_block: bool, measurements: Measurements) -> Plan | None:
        from ...graph.nodes import main_device, spec  # late, since they need torch
        from ...passes import Late
        from . import layers, rewrite, trial

        limits = layers.IN_CPP if main_device(graph).type == "cpu" else layers.ON_A_GPU
        for layer in layers.layers_for_int8(graph, "linear", limits)[:1]:
            check = functools.partial(trial.refuse_without_gain, spec(layer).device, spec(layer).dtype, measurements)
            return Plan(Late(rewrite.use_int8), TOLERANCE, ops=rewrite.OPS, check=check)
        return None
