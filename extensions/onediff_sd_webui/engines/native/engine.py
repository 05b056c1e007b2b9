"""Gets the kernels into this process, from the cache or by a build of a few seconds, and puts them into graphs."""

import functools
import threading
from collections.abc import Hashable, Sequence
from types import ModuleType

import torch

from ...cache import machine
from ...cache.about import About, Subject
from ...cache.graphs import Graphs
from ...cache.store import make_key
from ...kernels import registry
from ...kernels.cuda.libraries import NvidiaError
from ...kernels.registry import DTYPES
from ...passes import Pass
from ...reporting import notify, stats
from .. import toolchain
from ..base import Engine, Standing, Task
from ..diagnosis import Finding, finding_for, is_out_of_memory, is_the_machines_fault
from ..trials import NoRoom
from . import cpu_kernels, gpu_kernels
from .cpu_pass import use_cpp_kernels
from .gpu_pass import use_cuda_kernels

SMALLEST_MODEL_FOR_AUTO = 100 << 20  # bytes; on a CPU, a smaller one would not repay the seconds of the build
_PATIENCE = 300  # seconds
_SUBJECT = Subject(part="Kernels")


class Native(Engine):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._bodies: dict[str, str] = {}  # for other cache folders
        self._loaded: set[tuple[str, torch.device]] = set()
        self._failures: dict[Hashable, Finding] = {}  # so that no call waits for a second one
        self._lock = threading.Lock()

    def why_not(self, task: Task) -> Finding | None:
        return self.load_kernels(task.graphs, task.device)

    def obstacle_on(self, device: torch.device) -> Finding | None:
        if unsuited := _kernels_for(device).why_unsuited(device):
            return Finding(*unsuited)
        key = self._kernels_key(device)
        needs_a_compiler = device.type == "cpu" and key not in self._bodies
        return self._failures.get(_attempt(key)) or (toolchain.why_no_kernel_compiler() if needs_a_compiler else None)

    def own_passes(self, task: Task) -> Sequence[Pass]:
        if task.device.type != "cuda":
            return [functools.partial(use_cpp_kernels, widened=machine.halves_without_instructions())]
        return [functools.partial(use_cuda_kernels, in_hosts_layout=_in_hosts_layout(task))]

    def key(self, task: Task) -> str:
        return make_key(super().key(task), registry.identity(), str(_in_hosts_layout(task)))

    def standing(self, task: Task) -> Standing:
        if _kernels_for(task.device).why_unsuited(task.device):
            return Standing.NEVER
        if task.device.type == "cpu" and not self._suits_a_cpu(task):
            return Standing.NEVER
        if obstacle := self.why_not(task):  # otherwise, on a GPU, each kernel has been timed in its trial
            if (notice := f"auto does without {self.name}, because {obstacle}") not in stats().notices:
                notify(notice)
            return Standing.NEVER
        return Standing.FAVOURITE

    def load_kernels(self, graphs: Graphs, device: torch.device) -> Finding | None:
        """Returns why they cannot run."""
        obstacle: Finding | None = _kernels_for(device).why_unsuited(device)
        if obstacle:
            return obstacle
        key = self._kernels_key(device)
        with self._lock:
            if (key, device) in self._loaded and graphs.in_memory(key):  # each region asks, and the entry is large
                graphs.note_use(key)
                return None
            attempt = _attempt(key)
            try:
                while attempt not in self._failures and not self._load(key, graphs, device):
                    pass
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                if is_the_machines_fault(error) or isinstance(error, NoRoom):  # which may have passed by the next time
                    return finding_for(error)
                self._failures[attempt] = finding_for(error)
            return self._failures.get(attempt)

    def _load(self, key: str, graphs: Graphs, device: torch.device) -> bool:
        """False for an entry that has to be built again."""
        kernels, known, about = _kernels_for(device), self._bodies.get(key), About(_SUBJECT, self.name)
        body, is_new = graphs.read_or_build(key, about, lambda: known or kernels.build(device), _PATIENCE)
        try:
            if (key, device) not in self._loaded:
                kernels.load(body, device)
        except (OSError, ValueError, TypeError, KeyError, NvidiaError) as error:
            if is_new or is_the_machines_fault(error):
                raise
            graphs.discard(key, str(error))
            return False
        self._loaded.add((key, device))
        graphs.keep(key, self._bodies.setdefault(key, body))
        return True

    def _suits_a_cpu(self, task: Task) -> bool:
        on_torch = {torch.bfloat16, torch.float16}.difference(machine.halves_without_instructions())
        is_ours = not any(str(dtype) in task.text for dtype in on_torch)
        return is_ours and task.model_bytes >= SMALLEST_MODEL_FOR_AUTO

    def _kernels_key(self, device: torch.device) -> str:
        return make_key(self.name, registry.identity(), toolchain.identity(), machine.identity(device))


def _attempt(key: str) -> Hashable:
    """A build that failed is tried again after `install compiler`."""
    return key, toolchain.private_install_in_use()


def _in_hosts_layout(task: Task) -> list[torch.dtype]:
    return gpu_kernels.where_channels_last_loses(task.device) if task.channels_last else [*DTYPES.values()]


def _kernels_for(device: torch.device) -> ModuleType:
    return cpu_kernels if device.type == "cpu" else gpu_kernels
