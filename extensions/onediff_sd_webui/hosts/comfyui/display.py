"""The nodes' texts for the present run of a workflow. They go only to the client that asked for that run."""

import collections
import contextlib
from collections.abc import Iterable, Iterator

from comfy import model_management
from server import PromptServer

from .measuring import Gain
from .outcome import Outcome, Use
from .wishes import Wish

_EVENT = "onediff.status"  # which web/onediff.js hears


class Display:
    def __init__(self) -> None:
        self._run: str | None = None
        self._outcomes = collections.defaultdict[str, Outcome](Outcome)  # both by node
        self._texts: dict[str, str] = {}

    @property
    def texts(self) -> dict[str, str]:
        return dict(self._texts) if self._run == _present_run() else {}

    def show(self, nodes: Iterable[str], text: str, progress: float | None = None, *, is_busy: bool = False) -> None:
        self._follow_the_run()
        server = PromptServer.instance
        client = server.client_id or ""  # with None, every browser would get it
        is_a_page = getattr(server, "sockets_metadata", {}).get(client, {}).get("feature_flags")
        for node in nodes:
            if self._texts.get(node) == text and is_busy:
                continue
            self._texts[node] = text
            if is_a_page:
                message = {"prompt_id": self._run, "node": node, "text": text, "busy": is_busy, "progress": progress}
                server.send_sync(_EVENT, message, client)
            else:
                server.send_progress_text(text, node, client)

    def add(self, wish: Wish, result: Use | Gain) -> None:
        self._follow_the_run()
        for node, remark in wish.nodes.items():
            outcome = self._outcomes[node]
            outcome.remark = remark or outcome.remark
            if isinstance(result, Use):
                outcome.uses.append(result)
            else:
                outcome.gains.append(result)
            self.show([node], outcome.in_words())

    @contextlib.contextmanager
    def unless_stopped(self, wish: Wish) -> Iterator[None]:
        """Work that does not finish leaves no claim."""
        try:
            yield
        except BaseException as error:
            is_cancelled = isinstance(error, model_management.InterruptProcessingException)
            self.show(wish.nodes, "Cancelled." if is_cancelled else "Stopped by an error.")
            raise

    def _follow_the_run(self) -> None:
        """A script that calls the nodes itself has no runs, so there each use stands alone."""
        if (run := _present_run()) != self._run:
            self._run, self._texts = run, {}
            self._outcomes.clear()
        elif run is None:
            self._outcomes.clear()


def _present_run() -> str | None:
    return getattr(PromptServer.instance, "last_prompt_id", None)
