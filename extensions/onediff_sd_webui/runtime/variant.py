"""A verified graph, bound to one region's weights for one kind of call."""

from __future__ import annotations

import math
import time
from typing import Any

from torch import Tensor

from ..engines.diagnosis import Finding
from ..engines.engine import Arguments, Engine
from ..engines.names import AUTO
from ..graph.modes import plain_torch
from .builds import Build, builds
from .derived import Wanted
from .shared import Shared
from .structure import Outline, rebuild
from .timing import Timing


class Variant:
    def __init__(
        self, engine: Engine, name: str, key: str, weight_slots: list[int], result: Outline, shared: Shared
    ) -> None:
        self.engine = engine
        self.engine_name = name
        self.key = key
        self.subject = shared.subject
        self.timing: Timing | None = None
        self.notice: str | None = None  # why this is not the engine that was asked for
        self.obstacle: Finding | None = None  # why that one cannot run
        self.awaited: Build | None = None  # the build of that engine
        self.rivals: list[str] = []  # the keys of builds that `auto` would time against it
        self.doubted_at = math.inf  # when it was seen to be slower than eager
        self._chosen_at = shared.job_began_at or time.monotonic()
        self._weight_slots = weight_slots
        self._result = result
        self._shared = shared

    @property
    def keys(self) -> list[str]:
        """Its own, and that of the build that will replace it."""
        return [self.key, self.awaited.key] if self.awaited else [self.key]

    @property
    def is_outdated(self) -> bool:
        """Whether the engine should be chosen again."""
        shared = self._shared
        if self.awaited is not None:
            return shared.waits or shared.may_switch_to(self.awaited)
        if shared.backend != AUTO:
            return False
        now = shared.job_began_at or time.monotonic()
        rivals = (build for build in map(builds.find, self.rivals) if build and not build.failure)
        return self.doubted_at < now or any(self._chosen_at < build.finished_at < now for build in rivals)

    def arguments(self, inputs: list[Tensor], reachable: list[Tensor]) -> Arguments:
        """With the graph's weights as they are now. Every check of values is made here."""
        program, version = self.engine.program, self._shared.host.weights_version()
        weights = list(map(reachable.__getitem__, self._weight_slots))
        wanted = [
            Wanted(each.op, [inputs[i] for i in each.inputs], [weights[i] for i in each.weights], each.bytes)
            for each in program.derived
        ]
        halves: list[Any] = [inputs[position].chunk(2) for position in program.halved_inputs]
        derived, are_equal = self._shared.derived.fetch(wanted, version, halves)
        return Arguments(inputs, weights, derived, self._shared.captures, version, bool(halves) and are_equal)

    def __call__(self, inputs: list[Tensor], reachable: list[Tensor]) -> Any:
        with plain_torch(), self._shared.derived.lock:
            outputs = self.engine(self.arguments(inputs, reachable))
        return rebuild(self._result, outputs)
