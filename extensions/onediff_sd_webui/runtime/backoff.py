"""Keeps a region from being recorded on every call, which would be slower than eager."""

import operator
from collections.abc import Callable
from typing import Any

from ..graph.nodes import Ineligible

MAX_STRIKES = 8
Reading = Callable[[], list[Any]]  # see `Watchlist.reading`


class Backoff:
    """A strike is a recording that was of no use. After too many in a row, ever more calls run eagerly."""

    def __init__(self) -> None:
        self.strikes = 0
        self.calls_left = 0
        self._reason = Ineligible()
        self._read_cause: Reading | None = None
        self._last_reading: list[Any] = []

    def strike(self, reason: Ineligible, weight: int = 1, read_cause: Reading | None = None) -> None:
        self.strikes += weight
        if self.strikes > MAX_STRIKES:
            self.begin(2 ** min(self.strikes - 5, 8), reason, read_cause)

    def begin(self, calls: int, reason: Ineligible, read_cause: Reading | None = None) -> None:
        """It ends early once `read_cause` shows that the state has stopped changing."""
        self.calls_left, self._reason, self._read_cause, self._last_reading = calls, reason, read_cause, []

    def end(self) -> None:
        self.strikes = 0
        self.begin(0, Ineligible())

    def pass_a_call(self) -> None:
        """Raises the reason, unless its cause has ended."""
        before, now = self._last_reading, self._read_cause() if self._read_cause else []
        has_settled = bool(now) and len(now) == len(before) and all(map(operator.is_, now, before))
        self.calls_left = 0 if has_settled else self.calls_left - 1
        self._last_reading = now if self.calls_left else []
        if not has_settled:
            raise self._reason
