"""Narrow, seeded models in the place of checkpoint files that are empty."""

import os
import zlib

import comfy.sd
import torch
from comfy import model_management, supported_models
from comfy.ldm.models.autoencoder import AutoencoderKL
from comfy.model_patcher import ModelPatcher

TEXT_WIDTH = 768
_UNET = {"image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 64, "channel_mult": [1, 2]}
_UNET.update(num_res_blocks=[1, 1], transformer_depth=[0, 1], transformer_depth_output=[0, 0, 1, 1])
_UNET.update(transformer_depth_middle=1, context_dim=TEXT_WIDTH, use_spatial_transformer=True, legacy=False)
_FLUX = {"in_channels": 16, "out_channels": 16, "vec_in_dim": TEXT_WIDTH, "context_in_dim": TEXT_WIDTH}
_FLUX.update(hidden_size=256, mlp_ratio=4.0, num_heads=2, depth=2, depth_single_blocks=2, axes_dim=[16, 56, 56])
_FLUX.update(theta=10000, patch_size=2, qkv_bias=True, guidance_embed=False)
_VAE = {"double_z": True, "resolution": 256, "in_channels": 3, "out_ch": 3, "ch": 32, "ch_mult": [1] * 4}
_VAE.update(num_res_blocks=1, attn_resolutions=[])


class TextEncoder:
    def tokenize(self, text):
        return zlib.crc32(text.encode())

    def encode_from_tokens_scheduled(self, seed):
        return conditioning(seed, TEXT_WIDTH)


def conditioning(seed, width):
    generator = torch.Generator().manual_seed(seed)
    tokens, pooled = (torch.randn(shape, generator=generator) for shape in ((1, 77, width), (1, 768)))
    return [[tokens, {"pooled_output": pooled}]]


def _seeded(module):
    generator, weights = torch.Generator().manual_seed(0), {}
    for name, each in module.state_dict().items():
        values = torch.randn(each.shape, generator=generator)
        weights[name] = values / values[0].numel() ** 0.5 if each.dim() > 1 else values / 10 + ("bias" not in name)
    return weights


def _checkpoint(is_flux):
    if is_flux:
        from comfy.ldm.flux.model import FluxParams

        newer = {"txt_ids_dims": []} if "txt_ids_dims" in FluxParams.__annotations__ else {}
        config = supported_models.FluxSchnell({**_FLUX, **newer})
    else:
        config = supported_models.SD15(_UNET)
    config.set_inference_dtype(torch.float32, None)
    model = config.get_model({})
    model.diffusion_model.load_state_dict(_seeded(model.diffusion_model))
    channels = 16 if is_flux else 4
    params = {"embed_dim": channels, "ddconfig": {**_VAE, "z_channels": channels}}
    vae = comfy.sd.VAE(sd=_seeded(AutoencoderKL(**params)), config={"params": params})
    return ModelPatcher(model, model_management.get_torch_device(), torch.device("cpu")), TextEncoder(), vae, None


def load_empty_checkpoints_as_narrow_models():
    load = comfy.sd.load_checkpoint_guess_config

    def load_or_make(path, *args, **kwargs):
        return load(path, *args, **kwargs) if os.path.getsize(path) else _checkpoint("flux" in os.path.basename(path))

    comfy.sd.load_checkpoint_guess_config = load_or_make
