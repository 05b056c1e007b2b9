"""A verified graph, bound to one region's weights for one kind of call."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..engines.program import Program
from ..engines.replay import Replay
from ..graph.modes import plain_torch
from .reporting import count
from .shared import Shared
from .structure import Outline, rebuild
from .timing import Timing


class Variant:
    def __init__(self, program: Program, key: str, weight_slots: list[int], result: Outline, shared: Shared) -> None:
        def tell_uncaptured(reason: str) -> None:
            shared.tell(reason, f"a graph runs without CUDA graph capture because {reason}")

        self.engine = Replay(program, lambda: count("captures"), tell_uncaptured)
        self.key = key
        self.subject = shared.subject
        self.timing: Timing | None = None
        self._weight_slots = weight_slots
        self._result = result
        self._shared = shared

    def weights(self, reachable: list[Tensor]) -> tuple[list[Tensor], list[Tensor | None]]:
        """The graph's weights as they are now, and those derived from them."""
        weights = list(map(reachable.__getitem__, self._weight_slots))
        wanted = [(op, weights[position], size) for op, position, size in self.engine.program.derived]
        return weights, self._shared.derived.fetch(wanted, self._shared.host.weights_version())

    def __call__(self, inputs: list[Tensor], reachable: list[Tensor]) -> Any:
        with plain_torch():
            weights, derived = self.weights(reachable)
            outputs = self.engine(inputs, weights, derived, self._shared.captures)
        return rebuild(self._result, outputs)
