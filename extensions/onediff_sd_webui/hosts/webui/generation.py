"""One call of `process_images` with OneDiff on: attaches the graphs while they are needed, and reports what ran."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ...cache.about import Subject
from ...engines.registry import AUTO, ENGINES, REPLAY
from ...graph.nodes import Ineligible
from ...kernels.cuda import cards
from ...modes import presets
from ...modes.registry import beside_other_skipping
from ...reporting import notify, stats
from ...runtime.job import Job, Report, Settings
from ...runtime.model import CompiledModel
from ..parts import (
    CONTROL_MODEL,
    PIXELS_PER_LATENT,
    TRANSFORMER,
    UNET,
    VAE_DECODER,
    VAE_ENCODER,
    decoder_bytes,
    name_of_denoiser,
    size_in_pixels,
)
from ..patching import wrapped
from ..samplers import adds_noise
from . import infotext, settings
from .forks.adapter import Adapter
from .parts import WebUIParts
from .request import Request


class Generation:
    def __init__(self, p: Any, request: Request, host: Adapter, parts: WebUIParts, outer: Generation | None) -> None:
        self.request = request
        self.began_at: float = outer.began_at if outer else time.perf_counter()
        self.report = Report()
        self.notices: list[str] = []
        self._p = p
        self._host = host
        self._parts = parts
        self._thread = threading.get_ident()
        self._counted_at_start = stats()
        self._undo = contextlib.ExitStack()
        self._unet: nn.Module | None = None
        self._used: weakref.WeakSet[CompiledModel] = weakref.WeakSet()  # the host may drop one at any moment
        self.engine = self._chosen_engine()

    def begin(self) -> None:
        # For params.txt, which the host writes before any step.
        self._p.extra_generation_params[infotext.KEY] = REPLAY if self.engine == AUTO else self.engine
        self._p.extra_generation_params.update(
            infotext.describe_choices(self.request, self.request.backend and self.engine)
        )
        self._explain_request()
        self.resume()

    def suspend(self) -> None:
        """Leave the host's models as they were."""
        self._undo.close()
        self._unet = None

    def resume(self) -> None:
        """The UNet waits for the next step, when other extensions have made their own changes to it."""
        self.suspend()
        try:
            self._host.unet()
        except Ineligible:
            return
        vae = self._host.vae()
        for method, attribute, name in (("encode", "encoder", VAE_ENCODER), ("decode", "decoder", VAE_DECODER)):
            half = getattr(vae, attribute, None)
            if isinstance(half, nn.Module):
                self._undo.enter_context(wrapped(vae, method, functools.partial(self._run_vae, half, name)))

    def end(self) -> None:
        self.suspend()
        graphs = self._parts.graphs()
        for key in self.report.keys:
            graphs.note_use(key, self.request.label_to_save)

    def before_step(self, latents: Tensor, steps: int, starts_a_pass: bool) -> None:
        try:
            unet = self._host.unet()  # on each step, because the refiner can arrive between any two without a callback
        except Ineligible as reason:
            self.suspend()
            self._tell(f"this model runs untouched because {reason}")
            return
        if starts_a_pass or unet is not self._unet:
            self.resume()
            self._unet, self._host.steps, sampler = unet, steps, getattr(self._p, "sampler", None)
            self._host.adds_noise = adds_noise(getattr(sampler, "func", None), getattr(sampler, "eta", None))
            self._host.weights_may_have_changed()
            denoisers = [
                (unet, name_of_denoiser(unet)),
                *((each, CONTROL_MODEL) for each in self._host.control_models(self._p)),
            ]
            size = size_in_pixels(latents, PIXELS_PER_LATENT)
            in_use = [self._model(module, name) for module, name in denoisers]
            lasts = self._life_of_a_capture(latents, steps)
            for model in in_use:
                self._host.settle_weights(model.module)
                chosen = self._settings(model.name, size, self._p.batch_size)
                chosen = chosen._replace(
                    capture_lasts=lasts,
                    channels_last=self._parts.stay_put,
                    times=self.request.times,
                    wants_a_figure=self.request.times,
                )
                self._undo.enter_context(model.job(chosen, self.report))
            self._parts.free_idle_denoisers(in_use)

    def publish(self) -> None:
        """Bring the infotext and the comments under the image up to date."""
        for job in filter(None, [model.latest for model in self._used]):
            job.tell_of_idle_modes()  # under --lowvram, no region sees a whole step
        self.add_notices(list(self.report.notices.values()))
        eager_calls = stats().eager_calls - self._counted_at_start.eager_calls
        self._p.extra_generation_params[infotext.KEY] = infotext.describe(
            self.report.engines, eager_calls + len(self.report.breaks)
        )
        self._p.extra_generation_params.update(infotext.describe_modes(self.report.modes))

    def include(self, nested: Generation) -> None:
        self.add_notices(nested.notices)
        self.report.include(nested.report)

    def add_notices(self, messages: list[str]) -> None:
        for message in messages:
            if message not in self.notices:
                self.notices.append(message)
                self._p.comment(f"OneDiff: {message}")

    def _model(self, module: nn.Module, name: str) -> CompiledModel:
        model = self._parts.compiled(module, name)
        if self.request.always_recompile and model not in self._used:
            model.forget()
        self._used.add(model)
        return model

    def _settings(self, name: str, size: str, batch: int) -> Settings:
        """Those of a VAE, which runs too seldom to repay the memory of a capture or a race of engines."""
        levels, alternatives = self._modes() if name in (UNET, TRANSFORMER) else ({}, ())
        return Settings(
            self._parts.graphs(),
            self.engine,
            modes=levels,
            alternatives=alternatives,
            wait=settings.wait() if self.request.wait is None else self.request.wait,
            capture_lasts=0,
            is_denoiser=name in (UNET, TRANSFORMER),
            subject=Subject(self._host.family(), name, size, batch),
            began_at=self.began_at,
            verifies_again=self.request.always_recompile,
        )

    def _modes(self) -> presets.Chosen:
        chosen = presets.modes_for(self.request.preset, self.request.modes, self._host.steps)
        return chosen._replace(levels=beside_other_skipping(chosen.levels, self._host.skips_steps(), self._tell))

    def _life_of_a_capture(self, latents: Tensor, steps: int) -> float:
        """In calls. It ends with this pass if the UNet or the capture has to make way for the VAE."""
        if not self._parts.stay_put:
            return 0
        is_tight = latents.is_cuda and not cards.has_room(latents.device, decoder_bytes(latents[:1].half()))
        return steps if is_tight or self._host.offloads_weights() else math.inf

    def _run_vae(self, half: nn.Module, name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = next(iter((*args, *kwargs.values())), None)
        # Live previews decode on a thread of their own, in the middle of steps.
        if threading.get_ident() != self._thread or not isinstance(given, Tensor) or given.dim() not in (4, 5):
            return original(*args, **kwargs)
        self._parts.restore_weight_layouts()  # since the host may now move the UNet, or make copies of its weights
        offloads = self._host.offloads_weights()
        if offloads:
            self._parts.free_memory()
        elif name == VAE_DECODER:
            ENGINES.free_memory(unless_free_bytes=decoder_bytes(given))
        self._host.weights_may_have_changed()
        with contextlib.ExitStack() as undo:
            if offloads:
                undo.callback(self._parts.free_memory)
            size = size_in_pixels(given, PIXELS_PER_LATENT if name == VAE_DECODER else 1)
            model, chosen = self._model(half, name), self._settings(name, size, len(given))
            if cause := model.why_left_alone(half):  # its blocks too, since Tiled VAE is there to save memory
                Job(self._host, model.memory, chosen, self.report).count_eager_call(name, Ineligible(cause))
            else:
                undo.enter_context(model.job(chosen, self.report))
            result = original(*args, **kwargs)
        self.publish()
        return result

    def _chosen_engine(self) -> str:
        name = self.request.backend or settings.engine()
        try:
            return ENGINES.name_for(name)
        except ValueError:
            self._tell(f"there is no engine {name!r}, so auto is used; choose another in Settings to end this notice")
            return AUTO

    def _explain_request(self) -> None:
        request = self.request
        if request.label_to_load:
            entries = self._parts.graphs().store.entries()
            if not any(request.label_to_load in entry.about.labels for entry in entries):
                self._tell(f"no graphs were saved as {request.label_to_load!r}; those that fit are found or built")

    def _tell(self, message: str) -> None:
        if message not in self.notices:
            self.add_notices([message])
            notify(message)
