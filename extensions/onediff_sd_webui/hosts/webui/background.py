"""The panel's long actions. One in gradio's own queue would keep Reload UI waiting for ever."""

import threading
from collections.abc import Iterator


class LongAction:
    """Runs on a thread of its own, and keeps the latest view for the panel's poll."""

    def __init__(self) -> None:
        self.view, self.stop = "", threading.Event()
        self._thread = threading.Thread()

    def start(self, views: Iterator[str]) -> None:
        """Unless it is running. The first view must come at once."""

        def follow() -> None:
            for view in views:
                self.view = view

        if not self._thread.is_alive():
            self.stop.clear()
            self.view = next(views)
            self._thread = threading.Thread(target=follow, name="OneDiff panel", daemon=True)
            self._thread.start()
