"""Long actions run on threads of their own. The WebUI's reload would wait for one that held a thread of gradio's."""

import queue
import threading
from collections.abc import Iterator

_LONGEST_WAIT = 0.5  # seconds


def without_blocking(views: Iterator[str]) -> Iterator[str]:
    """The same views, of which the latest is repeated while the next takes long."""
    made = queue.Queue[str | Exception | None]()

    def make() -> None:
        try:
            for view in views:
                made.put(view)
        except Exception as error:
            made.put(error)
        made.put(None)

    threading.Thread(target=make, name="OneDiff panel", daemon=True).start()
    latest = made.get()
    while latest is not None:
        if isinstance(latest, Exception):
            raise latest
        yield latest
        try:
            latest = made.get(timeout=_LONGEST_WAIT)
        except queue.Empty:
            continue
