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
        from ...capture.vouched import ON_BYTES  # late, since they need torch
        from ...graph.nodes import spec
        from ...passes import Late
        from . import layers, rewrite, trial

        limits = layers.ON_A_GPU if layers.is_on_a_card(graph) else layers.IN_CPP
        stored = layers.stored_in_int8(graph)
        for first in [*stored, *layers.layers_for_int8(graph, "linear", limits)][:1]:
            (_, dtype, device), rival = spec(first), first.meta[ON_BYTES][0] if stored else None
            check = functools.partial(trial.refuse_without_gain, device, dtype, measurements, rival=rival)
            by_callee = {node.args[0]: node.meta[ON_BYTES] for node in stored}
            identity = str([(at, int8.group, int8.has_bias, other) for at, (int8, other) in by_callee.items()])
            use_int8 = Late(functools.partial(rewrite.use_int8, stored=by_callee))
            return Plan(use_int8, TOLERANCE, identity=identity, ops=rewrite.OPS, check=check)
        return None
