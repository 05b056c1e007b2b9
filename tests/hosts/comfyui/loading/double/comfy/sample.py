import itertools
import uuid
from types import SimpleNamespace

import torch

from . import model_management
from .patcher_extension import WrapperExecutor, WrappersMP, copy_nested_dicts


def prepare_noise(latent_image, seed):
    return torch.randn(latent_image.shape, generator=torch.Generator().manual_seed(seed))


def sample(model, noise, steps, cfg, sampler_name, scheduler, positive, negative, latent_image, callback=None, **_):
    options = copy_nested_dicts(model.model_options)
    options["transformer_options"]["wrappers"] = copy_nested_dicts(model.wrappers)
    guider = SimpleNamespace(model_patcher=model, model_options=options, conds={"positive": [{"text": positive[0][0]}]})

    def outer_sample(noise, latent_image, sampler, sigmas, denoise_mask, callback):
        model_management.load_model_gpu(model)
        model.model.current_patcher, extra_args = model, {"model_options": guider.model_options}
        run = _wrapped(sample_euler, sampler, guider, WrappersMP.SAMPLER_SAMPLE)
        return run(guider, sigmas, extra_args, callback, noise, latent_image, denoise_mask, True)

    sampler = SimpleNamespace(sampler_function=sample_euler, extra_options={})
    run = _wrapped(outer_sample, guider, guider, WrappersMP.OUTER_SAMPLE)
    return run(noise, latent_image, sampler, torch.linspace(1, 0, steps + 1), None, callback)


def sample_euler(guider, sigmas, extra_args, callback, x, *_):
    options, apply = extra_args["model_options"], guider.model_patcher.model.apply_model
    around = options.get(
        "model_function_wrapper", lambda _, given: apply(given["input"], given["timestep"], **given["c"])
    )
    for step, (sigma, following) in enumerate(itertools.pairwise(sigmas)):
        notes = {**options["transformer_options"], "sigmas": sigma[None], "uuids": [uuid.uuid4()]}
        conditions = {"c_crossattn": guider.conds["positive"][0]["text"], "transformer_options": notes}
        x = x + (following - sigma) * around(apply, {"input": x, "timestep": sigma[None], "c": conditions})
        if callback:
            callback(step, x, x, len(sigmas) - 1)
    return x


def _wrapped(function, owner, guider, kind):
    by_key = guider.model_options["transformer_options"]["wrappers"].get(kind, {})
    return WrapperExecutor(function, owner, [each for wrappers in by_key.values() for each in wrappers])
