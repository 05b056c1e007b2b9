"""Finds the program for a recording: in memory, on disk, or by rewriting it. Only a verified one is kept."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TypeVar

from torch import fx

from .. import passes
from ..cache.about import About, Subject
from ..cache.store import DamagedEntry, Store, make_key
from ..engines import replay
from ..engines.program import Program
from ..graph import serialise
from .reporting import count, notify

MAX_IN_MEMORY = 128
Result = TypeVar("Result")


class Programs:
    def __init__(self, folder: Path) -> None:
        self.store = Store(folder)
        self._in_memory: collections.OrderedDict[str, Program] = collections.OrderedDict()
        self._lock = threading.Lock()
        self._warned = False

    def use(self, graph: fx.Graph, subject: Subject, try_out: Callable[[Program, str], Result]) -> Result:
        """What `try_out` returns for the graph's program and key; it raises to reject one. The graph is consumed."""
        key = make_key(serialise.content_hash(graph), replay.NAME, passes.identity())
        with self._lock:
            program = self._in_memory.get(key)
        if program is not None:
            return self._keep(key, program, try_out(program, key))

        damage = None
        try:
            text = self.store.read(key)
            if text is not None:
                program = Program(serialise.loads(text))
                result = try_out(program, key)
                count("cache_hits")
                self.store.touch(key)
                return self._keep(key, program, result)
        except (DamagedEntry, serialise.MalformedGraph) as error:
            damage = str(error)
        except Exception as error:  # a fresh build shows whether the entry is to blame
            damage = f"it was rejected: {error}"

        passes.rewrite(graph)
        count("compiles")
        # Built from the text, so that this start and every later one run the very same program.
        text = serialise.dumps(graph)
        program = Program(serialise.loads(text))
        result = try_out(program, key)
        if damage:
            notify(f"a damaged cache entry was rebuilt ({damage})")
        with self._writing():
            self.store.write(key, text, About(subject, replay.NAME))
        return self._keep(key, program, result)

    def note_use(self, key: str, label: str = "") -> None:
        self.store.touch(key)
        if label:
            with self._writing(), contextlib.suppress(DamagedEntry):
                self.store.label(key, label)

    def forget(self, keys: Collection[str]) -> None:
        with self._lock:
            for key in keys:
                self._in_memory.pop(key, None)

    def _keep(self, key: str, program: Program, result: Result) -> Result:
        with self._lock:
            self._in_memory[key] = program
            self._in_memory.move_to_end(key)
            if len(self._in_memory) > MAX_IN_MEMORY:
                self._in_memory.popitem(last=False)
        return result

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            if not self._warned:
                self._warned = True
                notify(
                    f"the cache folder {self.store.folder} cannot be written ({getattr(error, 'strerror', error)}). "
                    "Images are not affected, but graphs will be built again after a restart."
                )


@functools.cache
def programs_in(folder: Path) -> Programs:
    return Programs(folder)
