"""Speeds up a clone of a model. Clones share their modules, so graphs are attached only while this one samples."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

from comfy.patcher_extension import WrappersMP
from torch import Tensor, nn

from ...cache.about import Subject
from ...capture.host import Sampling
from ...kernels.cuda import cards
from ...modes.registry import beside_other_skipping
from ...runtime.job import Report
from ..parts import CONTROL_MODEL, PIXELS_PER_LATENT, decoder_bytes, name_of_denoiser, size_in_pixels
from ..patchers import options
from ..patchers.host import with_noise_of
from ..samplers import adds_noise
from .session import SESSION, Wish, teller

_KEY = "onediff"


def sped_up(patcher: Any, wish: Wish) -> Any:
    clone = patcher.clone()
    clone.remove_wrappers_with_key(WrappersMP.SAMPLER_SAMPLE, _KEY)
    clone.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, _KEY, functools.partial(_sample, wish))
    return clone


def is_sped_up(patcher: Any) -> bool:
    return bool(patcher.get_wrappers(WrappersMP.SAMPLER_SAMPLE, _KEY))


def _sample(
    wish: Wish,
    executor: Any,
    guider: Any,
    sigmas: Tensor,
    extra: Any,
    callback: Any,
    noise: Any,
    *rest: Any,
    **more: Any,
) -> Any:
    """The models are loaded and patched by now."""
    with SESSION.reporting(wish) as report, contextlib.ExitStack() as undo:
        undo.callback(lambda: setattr(SESSION, "notices", list(report.notices.values())))
        if "torch_compile_kwargs" in guider.model_patcher.model_options:
            teller(report)("this model runs untouched because TorchCompileModel is on; remove one of the two nodes")
        else:
            sampler = executor.class_obj
            eta = getattr(sampler, "extra_options", {}).get("eta", 1)
            is_noisy = adds_noise(getattr(sampler, "sampler_function", None), eta)
            undo.enter_context(_attached(wish, guider, noise, len(sigmas) - 1, is_noisy, report))
        return executor(guider, sigmas, extra, callback, noise, *rest, **more)


@contextlib.contextmanager
def _attached(wish: Wish, guider: Any, latents: Any, steps: int, is_noisy: bool, report: Report) -> Iterator[None]:
    host, patcher = SESSION.host, guider.model_patcher
    base, modes = (
        patcher.model,
        beside_other_skipping(wish.modes, options.step_skipper(patcher.model_options), teller(report)),
    )
    host.passes += 1
    host.present = with_noise_of(base.model_sampling, Sampling(host.passes, steps, adds_noise=is_noisy))
    host.weights_stay = not patcher.hook_patches  # those write other weights for each prompt and step
    denoiser = SESSION.compiled(base.diffusion_model, name_of_denoiser(base.diffusion_model), base)
    controls = [SESSION.compiled(each.control_model, CONTROL_MODEL, owner_of(each)) for each in _controls(guider)]
    is_tight = latents.is_cuda and not cards.has_room(latents.device, decoder_bytes(latents[:1].half()))
    stays = host.weights_stay and not base.model_lowvram
    subject = Subject(
        type(base.model_config).__name__, "", size_in_pixels(latents, PIXELS_PER_LATENT), latents.shape[0]
    )
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, host, "weights_stay", True)
        for model in dict.fromkeys([denoiser, *controls]):
            settings = SESSION.settings(
                wish,
                subject._replace(part=model.name),
                modes=modes if model is denoiser else {},
                capture_lasts=steps if is_tight or not stays else math.inf,
                channels_last=stays and model is denoiser and all(map(_has_own_weights, _controls(guider))),
            )
            undo.enter_context(model.job(settings, report))
        SESSION.parts.free_idle_denoisers([denoiser, *controls])
        yield


def owner_of(control: Any) -> object:
    return getattr(control, "control_model_wrapped", None) or control


def _has_own_weights(control: Any) -> bool:
    """A Control-LoRA borrows the UNet's."""
    return not hasattr(control, "control_weights")


def _controls(guider: Any) -> Iterator[Any]:
    for condition in (each for conditions in guider.conds.values() for each in conditions or ()):
        control = condition.get("control")
        while control is not None:
            if isinstance(getattr(control, "control_model", None), nn.Module):
                yield control
            control = control.previous_controlnet
