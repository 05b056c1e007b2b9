"""Speeds up a clone of a model. Clones share their modules, so graphs are attached only while this one samples."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

from comfy.patcher_extension import WrappersMP, copy_nested_dicts
from torch import Tensor, nn

from ...cache.about import Subject
from ...capture.host import Sampling
from ...capture.patches import describe_callable
from ...kernels.cuda import cards
from ...modes.presets import modes_for
from ...modes.registry import beside_other_skipping
from ..parts import CONTROL_MODEL, PIXELS_PER_LATENT, decoder_bytes, name_of_denoiser, size_in_pixels
from ..patchers import options, overrides
from ..patchers.host import with_noise_of
from ..samplers import adds_noise
from ..trials import WARM_UP_STEPS
from .progress import WatchedReport
from .session import SESSION, teller
from .wishes import Wish

_KEY = "onediff"


def sped_up(patcher: Any, wish: Wish) -> Any:
    clone, wish = patcher.clone(), wish.after(wish_of(patcher))
    for kind in (WrappersMP.SAMPLER_SAMPLE, WrappersMP.OUTER_SAMPLE):
        clone.remove_wrappers_with_key(kind, _KEY)
    clone.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, _KEY, functools.partial(_sample, wish))
    if wish.measures:  # outermost, so that other nodes' wrappers begin afresh with each repetition
        others = clone.wrappers.get(WrappersMP.OUTER_SAMPLE, {})
        clone.wrappers[WrappersMP.OUTER_SAMPLE] = {_KEY: [functools.partial(_sample_and_measure, wish)], **others}
    return clone


def wish_of(patcher: Any) -> Wish | None:
    return next((each.args[0] for each in patcher.get_wrappers(WrappersMP.SAMPLER_SAMPLE, _KEY)), None)


def _sample_and_measure(
    wish: Wish, executor: Any, noise: Tensor, latents: Tensor, sampler: Any, sigmas: Tensor, *rest: Any, **more: Any
) -> Any:
    """The result is that of the first sampling, which nothing has been repeated before."""
    guider = executor.class_obj
    conditions, model_options = guider.conds, guider.model_options

    def sample(wished: Wish | None, steps: int = len(sigmas)) -> Any:
        guider.conds = {name: [dict(each) for each in given] for name, given in conditions.items()}
        guider.model_options = copy_nested_dicts(model_options)
        wrappers = guider.model_options[options.NAME]["wrappers"][WrappersMP.SAMPLER_SAMPLE]
        wrappers[_KEY] = [functools.partial(_sample, wished)] if wished else []
        return executor(noise.clone(), latents.clone(), sampler, sigmas[: steps + 1].clone(), *rest, **more)

    with SESSION.graphs.measurements.again():
        result = sample(wish)
    SESSION.measure(
        wish, lambda: sample(wish.shown_on(None)), lambda: sample(None, WARM_UP_STEPS), lambda: sample(None)
    )
    return result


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

        def after_a_step(*args: Any, **kwargs: Any) -> Any:
            report.end_step()
            return callback and callback(*args, **kwargs)

        return executor(guider, sigmas, extra, after_a_step, noise, *rest, **more)


@contextlib.contextmanager
def _attached(
    wish: Wish, guider: Any, latents: Any, steps: int, is_noisy: bool, report: WatchedReport
) -> Iterator[None]:
    host, patcher = SESSION.host, guider.model_patcher
    base, (modes, alternatives) = patcher.model, modes_for(wish.preset, wish.modes, steps)
    modes = beside_other_skipping(modes, options.step_skipper(patcher.model_options), teller(report))
    if override := guider.model_options.get(options.NAME, {}).get(overrides.KEY):
        report.attention_override = describe_callable(host, override)
    host.passes += 1
    host.present = with_noise_of(base.model_sampling, Sampling(host.passes, steps, adds_noise=is_noisy))
    host.weights_stay = not patcher.hook_patches  # those write other weights for each prompt and step
    denoiser = SESSION.compiled(base.diffusion_model, name_of_denoiser(base.diffusion_model), base)
    controls = [SESSION.compiled(each.control_model, CONTROL_MODEL, owner_of(each)) for each in _controls(guider)]
    is_tight = latents.is_cuda and not cards.has_room(latents.device, decoder_bytes(latents[:1].half()))
    stays = host.weights_stay and host.keeps_weights(patcher)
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
                alternatives=alternatives if model is denoiser else (),
                is_denoiser=model is denoiser,
                capture_lasts=steps if is_tight or not stays else math.inf,
                channels_last=stays and model is denoiser and all(map(_has_own_weights, _controls(guider))),
            )
            undo.enter_context(SESSION.job(model, settings, report))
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
