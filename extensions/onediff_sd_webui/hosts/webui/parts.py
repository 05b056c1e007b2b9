"""The compiled parts of the WebUI's models, and the cache that its settings name."""

from pathlib import Path

from ...cache.graphs import Graphs
from .. import parts
from . import settings
from .forks.adapter import Adapter, Offloading


class WebUIParts(parts.Parts):
    _host: Adapter

    def __init__(self, host: Adapter) -> None:
        super().__init__(host)
        self._graphs: dict[Path, Graphs] = {}

    def graphs(self) -> Graphs:
        """As the settings are now: a job may override the folder and its limit."""
        graphs = self._graphs.setdefault(folder := settings.folder(), Graphs(folder))
        graphs.limit_mb = settings.cache_limit_mb()
        return graphs

    def _takes_whole(self, name: str) -> bool:
        """The code around a control model's blocks is another extension's."""
        return self.stay_put if name == parts.UNET else name != parts.CONTROL_MODEL

    @property
    def stay_put(self) -> bool:
        return self._host.offloading() is not Offloading.WITHIN_A_STEP

    def release_discarded(self) -> None:
        """A1111 discards a model by moving it to the meta device."""
        for model in self.all():
            if all(weight.is_meta for weight in model.module.parameters()):
                model.release()
