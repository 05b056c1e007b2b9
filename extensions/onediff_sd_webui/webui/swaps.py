"""Times each change of LoRAs: reading the files, encoding the prompt with them, and merging them into the UNet."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ..runtime.reporting import stats
from .adapter import Adapter


class _Totals(NamedTuple):
    merge_seconds: float
    compiles: int


class Swaps:
    def __init__(self, host: Adapter) -> None:
        self.last_seconds: float | None = None
        self.recompiles = 0  # in all first steps after a swap, at sizes that had graphs before it
        self._host = host
        self._started: float | None = None
        self._seconds_before_step = 0.0
        self._totals_before_step: _Totals | None = None

    def around_activation(self, activate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before, start = self._host.active_loras(), time.perf_counter()
        result = activate(*args, **kwargs)
        if self._started is None and self._host.active_loras() != before:
            self._started = start
        return result

    def before_step(self) -> None:
        if self._started is not None:
            self._seconds_before_step, self._started = time.perf_counter() - self._started, None
            self._totals_before_step = self._totals()

    def after_step(self, size_is_new: bool) -> None:
        before, self._totals_before_step = self._totals_before_step, None
        if before is not None:
            now = self._totals()
            self.last_seconds = self._seconds_before_step + now.merge_seconds - before.merge_seconds
            self.recompiles += 0 if size_is_new else now.compiles - before.compiles

    def abandon(self) -> None:
        self._started = self._totals_before_step = None

    def _totals(self) -> _Totals:
        return _Totals(self._host.merge_seconds, stats().compiles)
