"""Speeds up a copy of a VAE or of a ControlNet. ComfyUI has no wrappers for those, so the copy gets a subclass."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable
from typing import Any

from comfy.patcher_extension import CallbacksMP
from torch import Tensor, nn

from ...cache.about import Subject
from ...engines.registry import ENGINES
from ..parts import CONTROL_MODEL, PIXELS_PER_LATENT, VAE_DECODER, VAE_ENCODER, decoder_bytes, size_in_pixels
from .models import owner_of
from .session import SESSION, teller
from .wishes import Wish

_KEY = "onediff_control"


def sped_up_vae(vae: Any, wish: Wish) -> Any:
    return _with(_Vae, copy.copy(vae), wish.after(wish_of(vae)))


def sped_up_control(control: Any, wish: Wish) -> Any:
    duplicate = control.copy()
    duplicate.previous_controlnet = control.previous_controlnet
    return _with(_Control, duplicate, wish.after(wish_of(control)))


def wish_of(thing: Any) -> Wish | None:
    return getattr(thing, "onediff_wish", None)


def _with(methods: type, thing: Any, wish: Wish) -> Any:
    if not isinstance(thing, methods):
        kind: type = type(thing)
        thing.__class__ = _subclass(methods, kind)
    thing.onediff_wish = wish
    return thing


@functools.cache
def _subclass(methods: type, kind: type) -> type:
    return type(kind.__name__, (methods, kind), {})


def _vae_method(method: str, attribute: str, name: str) -> Callable[..., Any]:
    def compiled(self: Any, wish: Wish, work: Callable[[], Any], given: Tensor) -> Any:
        half = getattr(self.first_stage_model, attribute, None)
        if name == VAE_DECODER:
            ENGINES.free_memory(unless_free_bytes=decoder_bytes(given))
        size = size_in_pixels(given, PIXELS_PER_LATENT) if name == VAE_DECODER else size_in_pixels(given[..., 0], 1)
        SESSION.host.passes += 1
        with SESSION.reporting(wish) as report, contextlib.ExitStack() as undo:
            if isinstance(half, nn.Module):
                settings = SESSION.settings(
                    wish, Subject("", name, size, len(given)), capture_lasts=0, is_denoiser=False
                )
                undo.enter_context(SESSION.job(SESSION.compiled(half, name, self.first_stage_model), settings, report))
            else:
                teller(report)(f"this VAE runs untouched because it has no {attribute} of the usual kind")
            return work()

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = next(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
        wish, work = self.onediff_wish, functools.partial(getattr(super(_Vae, self), method), *args, **kwargs)
        if not wish.measures:
            return compiled(self, wish, work, given)
        with SESSION.graphs.measurements.again():
            result = compiled(self, wish, work, given)
        SESSION.measure(wish, lambda: compiled(self, wish.shown_on(None), work, given), work, work)
        return result

    return run


class _Vae:
    encode = _vae_method("encode", "encoder", VAE_ENCODER)
    encode_tiled = _vae_method("encode_tiled", "encoder", VAE_ENCODER)
    decode = _vae_method("decode", "decoder", VAE_DECODER)
    decode_tiled = _vae_method("decode_tiled", "decoder", VAE_DECODER)


class _Control:
    onediff_wish: Wish

    def copy(self) -> Any:
        return _with(_Control, super().copy(), self.onediff_wish)  # type: ignore[misc]

    def pre_run(self, base: Any, *args: Any, **kwargs: Any) -> None:
        """Its own `cleanup` is skipped after an error, but that of the model that samples never is."""
        super().pre_run(base, *args, **kwargs)  # type: ignore[misc]
        module, patcher = getattr(self, "control_model", None), base.current_patcher
        if not isinstance(module, nn.Module) or patcher is None:
            return
        SESSION.host.passes += 1
        model, undo = SESSION.compiled(module, CONTROL_MODEL, owner_of(self)), contextlib.ExitStack()
        settings = SESSION.settings(
            self.onediff_wish, Subject(type(base.model_config).__name__, CONTROL_MODEL), is_denoiser=False
        )
        report = undo.enter_context(SESSION.reporting(self.onediff_wish))
        undo.enter_context(SESSION.job(model, settings, report))
        # The model's own node may have taken the job over by then.
        undo.callback(lambda: report.include(model.latest.report) if model.latest else None)
        undo.callback(patcher.remove_callbacks_with_key, CallbacksMP.ON_CLEANUP, _KEY)
        # It is called in a `finally`, where Cancel or an error shows as the exception in flight.
        patcher.add_callback_with_key(CallbacksMP.ON_CLEANUP, _KEY, lambda _: undo.__exit__(*sys.exc_info()))
