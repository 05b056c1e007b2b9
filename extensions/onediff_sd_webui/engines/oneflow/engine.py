"""Keeps one worker for each graph. OneFlow 0.9.0 cannot save a graph, so a build lasts as long as its worker."""

import collections
import functools
import threading
from collections.abc import Collection

import torch

from ... import passes
from ...passes.attention_ways import ANY_SHAPE
from ...reporting import count, notify
from ..base import Engine, Task
from ..builds import ATTEMPTS, Build
from ..diagnosis import Finding
from ..registry import ENGINES
from .remote import Remote, why_unavailable

MAX_WORKERS = 4  # a UNet at two sizes, and a VAE's halves
_CALLS_THAT_EXCUSE_A_CRASH = 200


class OneFlow(Engine):
    is_slow = True
    takes_blocks = False  # a worker has one copy of the weights, which equal blocks would overwrite on every call
    takes_mode_passes = False

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._remotes: dict[str, Remote] = {}
        self._wanted: set[str] = set()  # a build that ends after its model was released must leave no worker
        self._crashes: collections.Counter[str] = collections.Counter()
        self._lock = threading.Lock()

    def why_not(self, task: Task) -> Finding | None:
        if task.offloads_weights:
            return Finding("it would keep a copy of the weights that the host offloads", "Choose replay or inductor")
        if ANY_SHAPE in task.attention:
            return Finding("it cannot call the host's attention function", "Choose replay or native")
        return self.obstacle_on(task.device)

    def obstacle_on(self, device: torch.device) -> Finding | None:
        return why_unavailable(device)

    def alive(self, task: Task) -> Remote | None:
        remote = self._remotes.get(self.key(task))
        return None if remote is None or remote.worker.is_closed or task.offloads_weights else remote

    def start(self, task: Task) -> Build:
        self._wanted.add(key := self.key(task))
        return ENGINES.builds.submit(key, self.name, task.subject, lambda _: self._start_worker(key, task))

    @property
    def bytes_held(self) -> int:
        return sum(remote.bytes_held for remote in list(self._remotes.values()))

    def release(self, keys: Collection[str] | None) -> None:
        with self._lock:
            self._wanted.difference_update(list(self._wanted) if keys is None else keys)
            for key in self._remotes.keys() - self._wanted:
                self._remotes.pop(key).worker.close()

    def _start_worker(self, key: str, task: Task) -> None:
        if key not in self._wanted:
            return
        with self._lock:
            by_age = sorted(self._remotes, key=lambda each: self._remotes[each].last_used)
            for oldest in by_age[: max(0, len(by_age) + 1 - MAX_WORKERS)]:
                self._remotes.pop(oldest).worker.close()
        remote = Remote(task.after(passes.simplify), functools.partial(self._note_loss, key))
        count("compiles")
        with self._lock:
            if key in self._wanted:
                self._remotes[key] = remote
            else:
                remote.worker.close()

    def _note_loss(self, key: str, remote: Remote, finding: Finding) -> None:
        """It is built again, unless it keeps dying."""
        with self._lock:
            if self._remotes.get(key) is remote:  # unless we ended it ourselves
                del self._remotes[key]
                self._crashes[key] = 1 if remote.calls >= _CALLS_THAT_EXCUSE_A_CRASH else self._crashes[key] + 1
                notify(f"oneflow stopped because {finding}. The image is not affected")
                if self._crashes[key] >= ATTEMPTS and (build := ENGINES.builds.find(key)):
                    build.failure = finding._replace(cause=f"it stopped {ATTEMPTS} times, last because {finding.cause}")
