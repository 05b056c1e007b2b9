"""The host's side: has a worker build a graph's kernels, and makes a program of them."""

import json

import torch

from ...cache import machine
from ...cache.store import make_key
from ...graph import serialise
from .. import toolchain
from ..base import Engine, Task
from ..diagnosis import Finding
from ..program import Program
from ..workers.process import Worker
from ..workers.wire import Progress
from . import cpu_library, gpu_modules
from .fused import Fused
from .pieces import cut, fuse

_PATIENCE_FOR_A_PART = 20 * 60  # seconds, at a low priority on a busy machine


class Inductor(Engine):
    is_slow = True
    takes_mode_passes = False
    patience = 3600

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._idle: list[Worker] = []  # starting one takes longer than building a block

    def obstacle_on(self, device: torch.device) -> Finding | None:
        return toolchain.why_no_kernels(device)

    def key(self, task: Task) -> str:
        return make_key(super().key(task), toolchain.identity(), machine.identity(task.device))

    def build(self, task: Task, report: Progress) -> str:
        as_modules = keeps_modules(task.device)
        given = {"graph": super().build(task, report), "layouts": task.layouts}
        is_reused = self._idle and not as_modules
        worker = self._idle.pop() if is_reused else Worker(f"{__package__}.compiler", in_background=True)
        request = {**given, "threads": task.threads, "as_modules": as_modules}
        _, (kernels,) = worker.ask(request, patience=_PATIENCE_FOR_A_PART, on_progress=report)
        if as_modules:  # it holds VRAM, and its folder is part of the result
            worker.close()
        else:
            self._idle.append(worker)
        return json.dumps({**given, **json.loads(kernels)})

    def load(self, body: str) -> Program:
        packed = json.loads(body)
        graph = serialise.loads(packed["graph"])
        if packed["passed"]:
            wrappers = (gpu_modules if "modules" in packed else cpu_library).unpack(packed)
            pieces = cut(graph, packed["layouts"])
            distinct = {piece.name: piece for piece in pieces}
            fuse(graph, pieces, {name: Fused(distinct[name], wrappers[name]) for name in packed["passed"]})
        return Program(graph)

    def rest(self) -> None:
        while self._idle:
            self._idle.pop().close()


def keeps_modules(device: torch.device) -> bool:
    return device.type == "cuda"
