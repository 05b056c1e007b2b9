"""The `replay` engine: the rewritten graph on torch's own kernels, as a CUDA graph where it can be one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from .cuda_graphs import CapturedRoutine, pool_for
from .program import Program

NAME = "replay"


class Replay:
    """One region's use of a program. Regions share programs but not captures, which hold their weights' addresses."""

    def __init__(self, program: Program, on_capture: Callable[[], None], on_notice: Callable[[str], None]) -> None:
        self.program = program
        self._captured = None
        if program.capture_device is not None:
            self._captured = CapturedRoutine(program.body, pool_for(program.capture_device), on_capture, on_notice)

    def __call__(
        self, inputs: Sequence[Tensor], weights: Sequence[Tensor], derived: Sequence[Tensor | None], may_capture: bool
    ) -> list[Tensor]:
        fresh = self.program.fresh_values(inputs, weights)
        resident = [*weights, *derived, *self.program.constants()]
        if self._captured is not None and may_capture:
            return self._captured(fresh, resident)
        return self.program.body([*fresh, *resident])
