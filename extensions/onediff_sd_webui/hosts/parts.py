"""The parts of a host's models that have been compiled: denoisers, VAEs and control models."""

import dataclasses
import weakref
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn

from ..capture.host import Host
from ..engines.registry import ENGINES
from ..reporting import stats
from ..runtime.model import CompiledModel

UNET, TRANSFORMER, CONTROL_MODEL = "UNet", "Transformer", "ControlNet"
VAE_ENCODER, VAE_DECODER = "VAE encoder", "VAE decoder"
PIXELS_PER_LATENT = 8
_DECODER_VALUES_PER_LATENT_PIXEL = 64 * 2048  # a generous guess at the VAE decoder's peak


def name_of_denoiser(model: nn.Module) -> str:
    return UNET if any(isinstance(each, nn.GroupNorm) for each in model.modules()) else TRANSFORMER


def decoder_bytes(latents: Tensor) -> int:
    return latents[:, 0].nbytes * _DECODER_VALUES_PER_LATENT_PIXEL


def size_in_pixels(images: Tensor, scale: int) -> str:
    return f"{images.shape[-1] * scale}x{images.shape[-2] * scale}"


class Parts:
    """Holds them weakly, so a model that the host drops is freed."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._known: list[weakref.ref[CompiledModel]] = []  # replaced and never changed, since status reads it

    def all(self) -> list[CompiledModel]:
        models = [known() for known in self._known]
        return [model for model in models if model is not None and CompiledModel.of(model.module) is model]

    def compiled(self, module: nn.Module, name: str) -> CompiledModel:
        model = CompiledModel.of(module)
        if model is None or model.host is not self._host:
            model = CompiledModel(module, self._host, name, whole=self._takes_whole(name))
            self._known = [weakref.ref(each) for each in (*self.all(), model)]
        return model

    def _takes_whole(self, name: str) -> bool:
        return True

    def status(self) -> dict[str, Any]:
        """It takes no lock, so it answers in the middle of a job."""
        models = self.all()
        return {
            **dataclasses.asdict(stats()),
            "compiling": next(filter(None, (model.latest.report.compiling for model in models if model.latest)), None),
            "building": [
                {**build.subject._asdict(), "engine": build.engine, "progress": build.share_done}
                for build in ENGINES.builds.unfinished()
            ],
            "compiled": [row for model in models for row in _compiled_in(model)],
            "held_bytes": self.bytes_held,
            "int8_bytes": 0,  # no copy is held, but clients read the key
        }

    @property
    def bytes_held(self) -> int:
        return ENGINES.bytes_held + sum(model.memory.derived.bytes_held for model in self.all())

    def free_memory(self) -> None:
        """Recordings stay, since they hold no tensors to speak of."""
        for model in self.all():
            model.memory.free()
        ENGINES.free_memory()

    def restore_weight_layouts(self) -> None:
        for model in self.all():
            model.memory.channels_last.restore()

    def free_idle_denoisers(self, in_use: Collection[CompiledModel]) -> None:
        for model in self.all():
            if (
                model.name in (UNET, TRANSFORMER, CONTROL_MODEL)
                and model not in in_use
                and model.memory.derived.bytes_held
            ):
                model.memory.free()

    def release(self) -> None:
        for model in self.all():
            model.release()
        ENGINES.free_memory()
        ENGINES.release()


def _compiled_in(model: CompiledModel) -> Iterator[dict[str, Any]]:
    for whole in (True, False):
        rows = {(each.subject, each.engine): each.measured for each in model.executables(whole=whole)}
        for (subject, engine), measured in rows.items():
            yield {**subject._asdict(), "engine": engine, "whole": whole, "speedup": measured and measured.speedup}
