"""What the nodes ask for. It travels along the wires with the model, the VAE or the ControlNet."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from ...engines.registry import AUTO
from ...modes.base import Level
from ...modes.presets import SAME_PICTURE

_REPLACED = "a later node replaces some of this node's settings"


@dataclasses.dataclass(frozen=True)
class Wish:
    engine: str = AUTO
    modes: Mapping[str, Level] = dataclasses.field(default_factory=dict)
    # The ids of those that show the outcome, each with a remark of its own or "".
    nodes: Mapping[str, str] = dataclasses.field(default_factory=dict)
    measures: bool = False
    is_complete: bool = False  # whether a mode that it does not name is thereby turned off
    keys: set[str] = dataclasses.field(default_factory=set)  # of the graphs that ran in its latest use
    preset: str = SAME_PICTURE

    def shown_on(self, node: str | None, remark: str = "", *, measures: bool = False) -> Wish:
        nodes = {} if node is None else {node: remark}
        return dataclasses.replace(self, nodes=nodes, measures=measures, keys=set())

    def after(self, earlier: Wish | None) -> Wish:
        """For a model that has passed through another of our nodes."""
        if earlier is None:
            return self
        engine = self.engine if self.is_complete or self.engine != AUTO else earlier.engine
        modes = self.modes if self.is_complete else {**earlier.modes, **self.modes}
        preset = self.preset if self.is_complete else earlier.preset
        is_kept = earlier.engine in (AUTO, engine) and earlier.modes.items() <= modes.items()
        is_kept &= earlier.preset in (SAME_PICTURE, preset)
        nodes = earlier.nodes if is_kept else dict.fromkeys(earlier.nodes, _REPLACED)
        measures = self.measures or earlier.measures
        return Wish(engine, modes, {**nodes, **self.nodes}, measures, keys=earlier.keys, preset=preset)
