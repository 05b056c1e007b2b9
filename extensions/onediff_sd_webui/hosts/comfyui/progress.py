"""Tells how far the preparation of a job has come. It hears only of recordings, so a warm step pays nothing."""

import time
from collections.abc import Callable

from torch import nn

from ...runtime.blocks import blocks_in
from ...runtime.job import Report

RUNNING = "Running…"


class WatchedReport(Report):
    def __init__(self, show: Callable[[str, float | None], None]) -> None:
        """`show` takes a text, and the share that is done if that is known."""
        self.models: list[tuple[str, nn.Module]] = []  # those whose jobs write to it, with their names
        self.attention_override = ""  # the description of its code
        self.seconds_preparing = 0.0
        self._show = show
        self._compiling: str | None = None
        self._since = 0.0
        self._prepared: dict[str, dict[str, bool]] = {}  # by model and block
        self._is_preparing = False
        super().__init__()

    @property
    def compiling(self) -> str | None:
        return self._compiling

    @compiling.setter
    def compiling(self, name: str | None) -> None:
        before, self._compiling = self._compiling, name
        if before is None:
            self._since = time.perf_counter()
        elif name is None:
            self.seconds_preparing += time.perf_counter() - self._since
        if name is not None and not (before or "").startswith(f"{name}."):  # or it is back in an outer recording
            self._prepare(name)

    def end_step(self) -> None:
        if self._is_preparing:
            self._is_preparing = False
            self._show(RUNNING, None)

    def _prepare(self, region: str) -> None:
        self._is_preparing, (model, _, path) = True, region.partition(".")
        if model not in self._prepared:
            modules = (module for name, module in self.models if name == model)
            self._prepared[model] = {block: False for module in modules for block, _ in blocks_in(module)}
        blocks = self._prepared[model]
        blocks.update({block: True for block in blocks if f"{path}.".startswith(f"{block}.")})
        if begun := sum(blocks.values()):
            self._show(f"Preparing the {model}: block {begun} of {len(blocks)}…", (begun - 1) / len(blocks))
        else:
            self._show(f"Preparing the {model}…", None)
