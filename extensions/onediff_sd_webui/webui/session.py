"""Keeps the UNet compiled while a OneDiff job samples, and untouched at all other times."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..engines import replay
from ..engines.cuda_graphs import release_captures
from ..runtime.model import CompiledModel
from ..runtime.options import BACKENDS
from ..runtime.programs import programs_in
from ..runtime.reporting import Stats, notify, stats
from ..runtime.shared import Shared
from . import settings
from .a1111 import A1111
from .request import Request

INFOTEXT_KEY = "OneDiff"
_DECODER_VALUES_PER_LATENT_PIXEL = 64 * 2048  # a generous guess at the VAE decoder's peak


@dataclass
class _Job:
    p: Any
    request: Request
    counted_at_start: Stats = field(default_factory=stats)
    model: CompiledModel | None = None
    undo: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


class Session:
    def __init__(self, host: A1111) -> None:
        self._host = host
        self._models: dict[nn.Module, CompiledModel] = {}
        self._job: _Job | None = None

    @contextlib.contextmanager
    def job(self, p: Any, request: Request) -> Iterator[None]:
        """Attaching waits for the first step, when overrides, checkpoints and other extensions have settled."""
        outer, self._job = self._job, _Job(p, request)
        try:
            yield
        finally:
            self._job.undo.close()
            self._job = outer

    def before_step(self, params: Any) -> None:
        job = self._job
        if job is None:
            self._free_memory()
            return
        if params.denoiser.step == 0:
            self._host.weights_may_have_changed()
        # Asked on each step, because the refiner can arrive between any two without a callback.
        unet = self._host.current_unet()
        if unet is None:
            self._tell_once(job, "this model has no UNet that can be compiled, so it runs untouched")
        elif job.model is None or job.model.module is not unet:
            self._attach(job, unet)

    def after_step(self, _params: Any) -> None:
        job = self._job
        if job is None:
            return
        now, before = stats(), job.counted_at_start
        if now.graph_calls == before.graph_calls:
            engine = "eager"
        else:
            engine = replay.NAME if now.eager_calls == before.eager_calls else f"{replay.NAME} (partly eager)"
        job.p.extra_generation_params[INFOTEXT_KEY] = engine
        for message in job.model.shared.told if job.model else ():
            job.p.comment(f"OneDiff: {message}")

    def on_model_loaded(self, _sd_model: Any) -> None:
        self._host.weights_may_have_changed()
        if self._job is not None:
            self._job.undo.close()
            self._job.model = None
        self._free_memory()
        for unet in self._models.keys() - set(self._host.loaded_unets()):
            self._models.pop(unet).release()

    def close(self) -> None:
        while self._models:
            self._models.popitem()[1].release()
        release_captures()

    def _attach(self, job: _Job, unet: nn.Module) -> None:
        job.undo.close()
        if job.request.backend is None and settings.backend() not in BACKENDS:
            self._tell_once(job, f"the engine {settings.backend()!r} named in Settings does not exist; auto is used")
        programs = programs_in(settings.folder())
        for other in self._models.values():
            if other.module is not unet:
                other.shared.derived.release()
        if unet not in self._models or self._models[unet].shared.programs is not programs:
            self._models[unet] = CompiledModel(unet, Shared(self._host, programs))
        job.model = model = self._models[unet]
        model.shared.tell_again()
        job.undo.callback(model.detach)
        model.attach()
        decoder = self._host.first_decoder_layer()
        if decoder is not None:
            job.undo.callback(decoder.register_forward_pre_hook(_make_room_to_decode).remove)

    def _free_memory(self) -> None:
        """Recordings stay, since they hold no tensors to speak of."""
        if self._models:
            for model in self._models.values():
                model.shared.derived.release()
            release_captures()

    def _tell_once(self, job: _Job, message: str) -> None:
        if f"OneDiff: {message}" not in job.p.comments:
            job.p.comment(f"OneDiff: {message}")
            notify(message)


def _make_room_to_decode(_layer: nn.Module, args: tuple[Any, ...]) -> None:
    latents = args[0]
    pixels = latents.numel() // latents.shape[1]
    release_captures(unless_free_bytes=pixels * _DECODER_VALUES_PER_LATENT_PIXEL * latents.element_size())
