"""The models that the demo runs."""

import warnings

import diffusers
import torch
from torch import Tensor, nn

from . import TRAINED_MODEL as TRAINED_MODEL

diffusers.utils.logging.set_verbosity_error()


def trained_unet(local_files_only: bool = False) -> nn.Module:
    """Raises OSError when the model is neither downloaded nor within reach."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="huggingface_hub")  # of arguments that diffusers gives it
        unet: nn.Module = diffusers.UNet2DModel.from_pretrained(
            TRAINED_MODEL, use_safetensors=True, local_files_only=local_files_only
        )
    return unet.eval()


def seeded_unet() -> nn.Module:
    """A narrower, untrained stand-in for the trained model."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        unet: nn.Module = diffusers.UNet2DModel(
            sample_size=32,
            block_out_channels=(64, 128, 128),
            down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
            attention_head_dim=None,
        )
    return unet.eval()


def sample(unet: nn.Module, pictures: int, steps: int) -> Tensor:
    """Pictures with values from -1 to 1, by DDIM from a fixed seed."""
    scheduler = diffusers.DDIMScheduler()
    scheduler.set_timesteps(steps)
    images = torch.randn(pictures, 3, 32, 32, generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        for timestep in scheduler.timesteps:
            images = scheduler.step(unet(images, timestep).sample, timestep, images).prev_sample
    return images
