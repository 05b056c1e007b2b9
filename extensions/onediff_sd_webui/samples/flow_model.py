"""A small flow-matching transformer in Flux's layout, trained in minutes on the photographs that scikit-image ships.

It stands in for the trained transformers that are too large to download, when the step cache's quality is measured.
"""

import contextlib
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import diffusers
import numpy
import skimage.data
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

TRAINING_STEPS = 800
_PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket")
_SIDE, _PATCH, _SHRINK = 16, 2, 8  # a picture's side in pixels, a token's, and how far the photographs are shrunk
_BATCH, _PEAK_RATE, _WARM_UP = 32, 3e-3, 50
_SHIFT = 3.0  # of the schedule, as in Flux


class FlowPipeline:
    """Each seed draws a crop in the manner of one of the photographs."""

    def __init__(self, transformer: Any) -> None:
        self.transformer = transformer
        self.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=_SHIFT)

    def set_progress_bar_config(self, **_: object) -> None:
        """It shows none."""

    @torch.no_grad()
    def __call__(self, batch_size: int, num_inference_steps: int, generator: Sequence[torch.Generator]) -> Any:
        device = self.transformer.device
        kinds = torch.tensor([each.initial_seed() % len(_PHOTOGRAPHS) for each in generator], device=device)
        noise = [torch.randn(3, _SIDE, _SIDE, generator=each) for each in generator]
        pixels = torch.stack(noise).to(device)
        self.scheduler.set_timesteps(sigmas=numpy.linspace(1, 1 / num_inference_steps, num_inference_steps).tolist())
        for timestep in self.scheduler.timesteps:
            with getattr(self.transformer, "cache_context", contextlib.nullcontext)("cond"):
                velocity = _velocity(self.transformer, pixels, timestep.expand(batch_size).to(device) / 1000, kinds)
            pixels = self.scheduler.step(velocity, timestep, pixels).prev_sample
        if hasattr(self.transformer, "_reset_stateful_cache"):
            self.transformer._reset_stateful_cache()
        levels = ((pixels.clamp(-1, 1) + 1) * 127.5).round().to("cpu", torch.uint8).permute(0, 2, 3, 1)
        return SimpleNamespace(images=[Image.fromarray(each.numpy()) for each in levels])


def trained_transformer(steps: int) -> Any:
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(0)
        model, photographs = _untrained(), list(map(_photograph, _PHOTOGRAPHS))
        optimiser = torch.optim.AdamW(model.parameters(), _PEAK_RATE, betas=(0.9, 0.95))
        for step in tqdm(range(steps), desc="training", leave=False, disable=None):
            rate = min(1, (step + 1) / _WARM_UP) * (1 + math.cos(math.pi * step / steps)) / 2
            optimiser.param_groups[0]["lr"] = _PEAK_RATE * rate
            kinds, times = torch.randint(len(photographs), (_BATCH,)), torch.randn(_BATCH).sigmoid()
            pictures = torch.stack([_crop(photographs[kind]) for kind in kinds])
            noise = torch.randn_like(pictures)
            noisy = torch.lerp(pictures, noise, times.view(-1, 1, 1, 1))
            optimiser.zero_grad()
            functional.mse_loss(_velocity(model, noisy, times, kinds), noise - pictures).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()
    return model.eval()


def _untrained() -> Any:
    depths = {"num_layers": 3, "num_single_layers": 7}
    heads = {"attention_head_dim": 32, "num_attention_heads": 2, "axes_dims_rope": (4, 14, 14)}
    prompts = dict.fromkeys(("joint_attention_dim", "pooled_projection_dim"), len(_PHOTOGRAPHS))
    return diffusers.FluxTransformer2DModel(in_channels=3 * _PATCH**2, **depths, **heads, **prompts)


def _velocity(model: Any, pixels: Tensor, times: Tensor, kinds: Tensor) -> Tensor:
    side, device = _SIDE // _PATCH, pixels.device
    tokens = functional.pixel_unshuffle(pixels, _PATCH).flatten(2).transpose(1, 2)
    prompt = functional.one_hot(kinds, len(_PHOTOGRAPHS)).float()
    places = torch.cartesian_prod(*(torch.arange(length, device=device).float() for length in (1, side, side)))
    (moved,) = model(tokens, prompt[:, None], prompt, times, places, places[:1] * 0, return_dict=False)
    return functional.pixel_shuffle(moved.transpose(1, 2).unflatten(2, (side, side)), _PATCH)


def _photograph(name: str) -> Tensor:
    pixels = torch.from_numpy(getattr(skimage.data, name)()).permute(2, 0, 1) / 127.5 - 1
    return functional.avg_pool2d(pixels, _SHRINK)


def _crop(photograph: Tensor) -> Tensor:
    top, left = (int(torch.randint(side - _SIDE + 1, ())) for side in photograph.shape[1:])
    return photograph[:, top : top + _SIDE, left : left + _SIDE]
