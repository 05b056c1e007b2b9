"""All that OneDiff holds in one ComfyUI, and the jobs that it opens on that ComfyUI's models."""

import contextlib
import functools
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import folder_paths
import torch
from comfy import model_management
from torch import nn

from ...cache.about import Subject
from ...cache.folder import IN_WEBUI_DATA, cache_folder
from ...cache.graphs import Graphs
from ...engines.registry import ENGINES, REPLAY
from ...reporting import notify
from ...runtime.job import Report, Settings
from ...runtime.model import CompiledModel
from ..parts import Parts
from ..patching import wrapped
from .display import Display
from .host import ComfyUI
from .measuring import Work, measure
from .outcome import Use
from .progress import RUNNING, WatchedReport
from .wishes import Wish


class ComfySession:
    def __init__(self) -> None:
        self.host = ComfyUI()
        self.parts = Parts(self.host)
        self.graphs = Graphs(cache_folder(None, Path(folder_paths.base_path, IN_WEBUI_DATA)))
        self.display = Display()
        self.notices: list[str] = []  # of the latest sampling
        self._watched: weakref.WeakSet[CompiledModel] = weakref.WeakSet()

    def settings(self, wish: Wish, subject: Subject, **changes: Any) -> Settings:
        return Settings(self.graphs, wish.engine, subject=subject, began_at=time.perf_counter(), **changes)

    def compiled(self, module: nn.Module, name: str, owner: object) -> CompiledModel:
        """It is released with `owner`. Left to the garbage collector, it would keep the weights for a while longer."""
        _ = self._patches
        model = self.parts.compiled(module, name)
        if model not in self._watched:
            self._watched.add(model)
            weakref.finalize(owner, _release, weakref.ref(model)).atexit = False
        return model

    @contextlib.contextmanager
    def reporting(self, wish: Wish) -> Iterator[WatchedReport]:
        show = functools.partial(self.display.show, wish.nodes, is_busy=True)
        report = WatchedReport(show)
        show(RUNNING)
        wish.keys.clear()
        try:
            with self.display.unless_stopped(wish):
                yield report
            use = Use.of(report)
        except BaseException:
            self.parts.free_memory()
            raise
        finally:
            report.models.clear()  # each model keeps its latest report, and must not keep the others alive
            for key in report.keys:
                self.graphs.note_use(key)
        wish.keys.update(report.keys if report.sped_up else ())
        self.display.add(wish, use)

    @contextlib.contextmanager
    def job(self, model: CompiledModel, settings: Settings, report: WatchedReport) -> Iterator[None]:
        report.models.append((model.name, model.module))
        with self.host.without_its_compiler(), model.job(settings, report):
            yield

    def measure(self, wish: Wish, fast: Work, short: Work, plain: Work) -> None:
        """After a use of `wish`. `short` is a little of the work without OneDiff, and `plain` is all of it."""

        def warm_up() -> torch.Tensor:
            self.parts.free_memory()
            return short()

        if wish.keys:  # or nothing was compiled, as the node says
            show = functools.partial(self.display.show, wish.nodes, is_busy=True)
            with self.display.unless_stopped(wish):
                gain = measure(fast, warm_up, plain, torch.device(self.host.device()), show)
            self.display.add(wish, gain)

    def status(self) -> dict[str, Any]:
        return {**self.parts.status(), "job_notices": list(self.notices), "nodes": self.display.texts}

    @functools.cached_property
    def _patches(self) -> contextlib.ExitStack:
        """Made at the first use of a node. A callback would miss a model that another branch has loaded."""
        patches = contextlib.ExitStack()
        patches.enter_context(wrapped(model_management.LoadedModel, "model_unload", self._around_unloading))
        patches.enter_context(self.host.less_our_memory(model_management, lambda: ENGINES[REPLAY].bytes_held))
        return patches

    def _around_unloading(self, unload: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.parts.free_memory()
        if ENGINES.bytes_held:  # in a worker
            ENGINES.release()
        return unload(*args, **kwargs)


def teller(report: Report) -> Callable[[str], None]:
    def tell(message: str) -> None:
        report.notices[0, message] = message
        notify(message)

    return tell


def _release(reference: weakref.ref[CompiledModel]) -> None:
    if model := reference():
        model.release()
        ENGINES.free_memory()


SESSION = ComfySession()
