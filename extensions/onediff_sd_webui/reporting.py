"""The process's counters, and the notices that tell the user why something ran eagerly."""

import collections
import contextlib
import dataclasses
import logging
import threading
from collections.abc import Iterator

logger = logging.getLogger("onediff_sd_webui")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    graph_calls: int = 0
    eager_calls: int = 0
    recordings: int = 0
    compiles: int = 0
    cache_hits: int = 0
    captures: int = 0
    extra_calls: int = 0  # that were made once more, to verify a graph or to time it
    speedup: float | None = None  # of the latest denoiser's whole step, where `auto` has measured it
    notices: tuple[str, ...] = ()  # the latest warnings, oldest first


class _Thread(threading.local):
    uncounted: tuple[str, ...] = ()


_lock, _thread = threading.Lock(), _Thread()
_speedup: list[float | None] = [None]
_counts: collections.Counter[str] = collections.Counter()
_notices: collections.deque[str] = collections.deque(maxlen=50)


def stats() -> Stats:
    """The counters of this process at this moment."""
    with _lock:
        return Stats(speedup=_speedup[0], notices=tuple(_notices), **_counts)


def count(counter: str) -> None:
    if counter not in _thread.uncounted:
        with _lock:
            _counts[counter] += 1


@contextlib.contextmanager
def uncounted(*counters: str) -> Iterator[None]:
    before, _thread.uncounted = _thread.uncounted, counters
    try:
        yield
    finally:
        _thread.uncounted = before


def note_speedup(ratio: float | None) -> None:
    _speedup[0] = ratio


def notify(message: str) -> None:
    with _lock:
        _notices.append(message)
    logger.warning("OneDiff: %s", message)
