"""Runs programs, and owns each GPU's pool of captures. The other engines' programs run here too."""

from __future__ import annotations

import torch
from torch import Tensor

from ...reporting import count
from ..base import Arguments, Engine
from ..program import Layouts, Program
from .cuda_device import CudaDevice
from .cuda_graphs import CapturedRoutine, CapturePool


class Replay(Engine):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._pools: dict[torch.device, CapturePool] = {}

    def prepare(self, program: Program, layouts: Layouts | None = None) -> Replayer:
        device = program.capture_device
        if device is not None and device not in self._pools:
            self._pools.setdefault(device, CapturePool(CudaDevice(device)))
        return Replayer(program, None if device is None else self._pools[device], layouts)

    @property
    def bytes_held(self) -> int:
        """An estimate."""
        return sum(pool.scratch_bytes for pool in list(self._pools.values()) if not pool.is_empty)

    def free_memory(self, unless_free_bytes: float) -> None:
        for pool in list(self._pools.values()):
            pool.release(unless_free_bytes)


class Replayer:
    """Regions share programs but not captures, which hold their weights' addresses."""

    def __init__(self, program: Program, pool: CapturePool | None, layouts: Layouts | None) -> None:
        self.program = program
        self._layouts = layouts
        self._is_new = True
        self._obstacles: list[str] = []
        self._captured = {
            shares: CapturedRoutine(routine, pool, lambda: count("captures"), self._obstacles.append)
            for shares, routine in program.ways.items()
            if pool is not None
        }

    def __call__(self, arguments: Arguments) -> list[Tensor]:
        fresh = self.program.fresh_values(arguments.inputs, arguments.weights, arguments.of_the_prompt)
        resident = [*arguments.weights, *arguments.derived, *self.program.constants()]
        if self._is_new:
            layouts, self._layouts, self._is_new = self._layouts, None, False
            return self.program.body([*fresh, *resident], layouts)
        if not (self._captured and arguments.capture_lasts):
            return self.program.ways[arguments.shares_halves]([*fresh, *resident])
        captured = self._captured[arguments.shares_halves]
        outputs = captured(fresh, resident, arguments.capture_lasts, arguments.captures_at_once)
        while self._obstacles:
            arguments.tell(f"a graph runs without CUDA graph capture because {self._obstacles.pop()}")
        return outputs
