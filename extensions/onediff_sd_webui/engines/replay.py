"""The `replay` engine: the rewritten graph on torch's own kernels, as a CUDA graph where it can be one."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from .cuda_graphs import CapturedRoutine, pool_for
from .engine import Arguments
from .program import Layouts, Program


class Replay:
    """Regions share programs but not captures, which hold their weights' addresses."""

    def __init__(
        self,
        program: Program,
        on_capture: Callable[[], None],
        on_notice: Callable[[str], None],
        layouts: Layouts | None = None,
    ) -> None:
        """The first call fills `layouts`, if it is given."""
        self.program = program
        self._layouts = layouts
        self._captured = None
        if program.capture_device is not None:
            self._captured = CapturedRoutine(program.body, pool_for(program.capture_device), on_capture, on_notice)

    def __call__(self, arguments: Arguments) -> list[Tensor]:
        fresh = self.program.fresh_values(arguments.inputs, arguments.weights)
        resident = [*arguments.weights, *arguments.derived, *self.program.constants()]
        layouts, self._layouts = self._layouts, None
        if self._captured is not None and arguments.may_capture and layouts is None:
            return self._captured(fresh, resident)
        return self.program.body([*fresh, *resident], layouts)
