"""The cache as one compiled model, or one WebUI, uses it: what was loaded, the folder behind that, and its limit."""

import collections
import contextlib
import threading
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from ..reporting import notify, stats
from .about import MEMO, About, Subject
from .measurements import Measurements
from .memos import Memo
from .store import DEFAULT_LIMIT_MB, DamagedEntry, Store

MAX_IN_MEMORY = 256


class Graphs:
    def __init__(self, folder: Path, limit_mb: float = DEFAULT_LIMIT_MB) -> None:
        self.store = Store(folder)
        self.limit_mb = limit_mb
        self.is_writable = True
        self.keys_asked_for: set[str] = set()  # all that a later start would look for, whether or not they exist
        self.measurements = Measurements(self.read, self.save)
        self._in_memory: collections.OrderedDict[str, Any] = collections.OrderedDict()
        self._damage: dict[str, str] = {}  # these keys read as missing, since their files may be impossible to delete
        self._lock = threading.Lock()

    def read(self, key: str) -> str | None:
        self.keys_asked_for.add(key)
        try:
            body = None if key in self._damage else self.store.read(key)
        except DamagedEntry as error:
            self._damage[key], body = str(error), None
        self.store.touch(key)
        return body

    def read_or_build(self, key: str, about: About, build: Callable[[], str], patience: float) -> tuple[str, bool]:
        """The body, and whether it is new. Waits for up to `patience` seconds if another process is building it."""
        if (body := self.read(key)) is None:
            with self.store.locked(key, patience):
                if (body := self.read(key)) is None:
                    self.save(key, body := build(), about)  # not yet verified, so that the others need not wait
                    return body, True
        return body, False

    def save(self, key: str, body: str, about: About) -> None:
        with self._writing():
            self.store.write(key, body, about)
            self.store.evict(self.limit_mb * 1e6, key)

    def note_use(self, key: str, label: str = "") -> None:
        self.store.touch(key)
        if label:
            with self._writing(), contextlib.suppress(DamagedEntry):
                self.store.label(key, label)

    def in_memory(self, key: str) -> Any:
        with self._lock:
            if key in self._in_memory:
                self._in_memory.move_to_end(key)
            return self._in_memory.get(key)

    def keep(self, key: str, verified: Any) -> None:
        self._hold(key, verified)
        if damage := self._damage.pop(key, None):
            notify(f"a damaged cache entry was rebuilt ({damage})")

    def memo(self, key: str) -> Memo:
        self.keys_asked_for.add(key)
        found: Memo | None = self.in_memory(key)
        if found is None:
            self._hold(key, found := Memo(self.read(key)))
        return found

    def keep_memo(self, key: str, memo: Memo, subject: Subject, graph_key: str) -> None:
        """Where the limit leaves room for only one of the two, the graph stays."""
        if body := memo.body_if_changed():
            with self._writing():
                self.store.write(key, body, About(subject, MEMO))
                self.store.evict(self.limit_mb * 1e6, key, spared=graph_key)
        self.keep(key, memo)

    def discard(self, key: str, damage: str = "") -> None:
        """The user is told of `damage` only once a new build is kept, which shows that the entry was to blame."""
        self._damage[key] = damage
        self.store.discard(key)

    def forget(self, keys: Collection[str]) -> None:
        with self._lock:
            for key in keys:
                self._in_memory.pop(key, None)
                self.measurements.kept.pop(key, None)

    def _hold(self, key: str, value: Any) -> None:
        with self._lock:
            self._in_memory[key] = value
            if len(self._in_memory) > MAX_IN_MEMORY:
                self._in_memory.popitem(last=False)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            warning = (
                f"the cache folder {self.store.folder} cannot be written ({getattr(error, 'strerror', error)}). "
                "Images are not affected, but graphs will be built again after a restart."
            )
            if self.is_writable and warning not in stats().notices:  # a pipeline's parts share the folder
                notify(warning)
            self.is_writable = False
