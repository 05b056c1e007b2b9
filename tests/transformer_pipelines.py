"""diffusers' real transformer pipelines, narrow, with seeded weights, and with embeddings in place of a prompt."""

import inspect

import diffusers
import pytest
import torch

from helpers import seed_parameters

TEXT = 48
FAMILIES = {}


def family(function):
    FAMILIES[function.__name__] = function
    return function


def named(name):
    if not hasattr(diffusers, name):
        pytest.skip(f"diffusers {diffusers.__version__} has no {name}")
    return getattr(diffusers, name)


def model(name, **config):
    return seed_parameters(named(name)(**config))


def pipeline(name, transformer, vae, scheduler=None, **others):
    kind = named(name)
    missing = {key: None for key, each in inspect.signature(kind).parameters.items() if each.default is each.empty}
    scheduler = scheduler or diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = kind(**{**missing, "transformer": transformer, "vae": vae, "scheduler": scheduler, **others})
    pipe.set_progress_bar_config(disable=True)
    return pipe


def text(length, seed=0, width=TEXT):
    return torch.randn(1, length, width, generator=torch.Generator().manual_seed(seed))


def mask(length, used):
    return (torch.arange(length) < used).long()[None]


def image_vae(name="AutoencoderKL", **config):
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return model(name, **blocks, block_out_channels=(32, 32), layers_per_block=1, latent_channels=4, **config)


def causal_vae(name):
    sizes = {"base_dim": 16, "z_dim": 4, "dim_mult": [1, 1, 2, 2], "num_res_blocks": 1}
    return model(name, **sizes, latents_mean=[0.0] * 4, latents_std=[1.0] * 4)


def flux_transformer(double=1, single=2, head=32, heads=2):
    sizes = {"attention_head_dim": head, "num_attention_heads": heads, "joint_attention_dim": TEXT}
    axes = (head // 4, head * 3 // 8, head * 3 // 8)
    depths = {"num_layers": double, "num_single_layers": single}
    return model(
        "FluxTransformer2DModel", **sizes, **depths, in_channels=16, pooled_projection_dim=32, axes_dims_rope=axes
    )


def wan_transformer(depth=2):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "text_dim": TEXT, "freq_dim": 32, "ffn_dim": 96}
    return model("WanTransformer3DModel", **sizes, in_channels=4, out_channels=4, num_layers=depth, rope_max_seq_len=32)


# Each gives the pipeline, and its arguments for a prompt of a given length.


@family
def flux(transformer=None):
    named("FluxControlPipeline")  # the older Flux takes other position ids
    pipe = pipeline("FluxPipeline", transformer or flux_transformer(), image_vae(shift_factor=0.1))
    return pipe, lambda n: {"prompt_embeds": text(n), "pooled_prompt_embeds": text(1, width=32)[0]}


@family
def flux2():
    sizes = {"attention_head_dim": 32, "num_attention_heads": 2, "joint_attention_dim": TEXT, "in_channels": 16}
    transformer = model("Flux2Transformer2DModel", **sizes, num_layers=1, num_single_layers=2, axes_dims_rope=(8,) * 4)
    return pipeline("Flux2Pipeline", transformer, image_vae("AutoencoderKLFlux2")), lambda n: {"prompt_embeds": text(n)}


@family
def wan(**others):
    pipe = pipeline("WanPipeline", wan_transformer(), causal_vae("AutoencoderKLWan"), **others)
    return pipe, lambda n: {"prompt_embeds": text(n), "negative_prompt_embeds": text(n, 1), "num_frames": 13}


@family
def qwen_image():
    sizes = {"attention_head_dim": 32, "num_attention_heads": 2, "joint_attention_dim": TEXT, "num_layers": 2}
    transformer = model(
        "QwenImageTransformer2DModel", **sizes, in_channels=16, out_channels=4, axes_dims_rope=(8, 12, 12)
    )
    return pipeline("QwenImagePipeline", transformer, causal_vae("AutoencoderKLQwenImage")), lambda n: {
        "prompt_embeds": text(n),
        "prompt_embeds_mask": mask(n, n - 2),
        "negative_prompt_embeds": text(5, 1),
        "negative_prompt_embeds_mask": mask(5, 5),
    }


@family
def z_image():
    sizes = {"dim": 64, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": TEXT, "axes_dims": [8, 12, 12]}
    transformer = model("ZImageTransformer2DModel", **sizes, in_channels=4, n_layers=2, n_refiner_layers=1)
    pipe = pipeline("ZImagePipeline", transformer, image_vae(shift_factor=0.1))
    return pipe, lambda n: {"prompt_embeds": [text(n)[0]], "negative_prompt_embeds": [text(40, 1)[0]]}


def _masked(n, length=24):
    return {
        "prompt_embeds": text(length),
        "prompt_attention_mask": mask(length, n),
        "negative_prompt_embeds": text(length, 1),
        "negative_prompt_attention_mask": mask(length, 3),
        "negative_prompt": None,
    }


@family
def lumina2():
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_kv_heads": 1, "cap_feat_dim": TEXT, "multiple_of": 32}
    depths = {"num_layers": 2, "num_refiner_layers": 1}
    transformer = model("Lumina2Transformer2DModel", **sizes, **depths, in_channels=4, axes_dim_rope=(8, 12, 12))
    pipe = pipeline("Lumina2Pipeline", transformer, image_vae(shift_factor=0.1))
    return pipe, _masked


@family
def sd3():
    sizes = {"attention_head_dim": 32, "num_attention_heads": 2, "joint_attention_dim": TEXT, "num_layers": 2}
    sizes.update(caption_projection_dim=64, pooled_projection_dim=32, sample_size=16, pos_embed_max_size=32)
    transformer = model("SD3Transformer2DModel", **sizes, in_channels=4, out_channels=4)
    return pipeline("StableDiffusion3Pipeline", transformer, image_vae(shift_factor=0.1)), lambda n: {
        **{f"{side}prompt_embeds": text(n, len(side)) for side in ("", "negative_")},
        **{f"{side}pooled_prompt_embeds": text(1, len(side), 32)[0] for side in ("", "negative_")},
    }


@family
def pixart():
    sizes = {"attention_head_dim": 32, "num_attention_heads": 2, "cross_attention_dim": 64, "caption_channels": TEXT}
    transformer = model("PixArtTransformer2DModel", **sizes, num_layers=2, sample_size=16)
    pipe = pipeline("PixArtSigmaPipeline", transformer, image_vae(), diffusers.DDIMScheduler())
    return pipe, lambda n: {**_masked(n), "use_resolution_binning": False}


@family
def sana():
    sizes = {"attention_head_dim": 32, "num_attention_heads": 2, "cross_attention_dim": 64, "caption_channels": TEXT}
    sizes.update(num_cross_attention_heads=2, cross_attention_head_dim=32, num_layers=2, in_channels=4, out_channels=4)
    halves = {
        f"{half}_{name}": value
        for half in ("encoder", "decoder")
        for name, value in {
            "block_types": ("ResBlock", "EfficientViTBlock"),
            "block_out_channels": (16, 16),
            "layers_per_block": (1, 1),
            "qkv_multiscales": ((), (5,)),
        }.items()
    }
    vae = model("AutoencoderDC", **halves, latent_channels=4, attention_head_dim=8)
    pipe = pipeline("SanaPipeline", model("SanaTransformer2DModel", **sizes), vae)
    return pipe, lambda n: {**_masked(n), "use_resolution_binning": False}


@family
def cogvideox():
    named("CogVideoXFunControlPipeline")  # before it, position tables come from NumPy
    sizes = {"attention_head_dim": 32, "num_attention_heads": 2, "text_embed_dim": TEXT, "time_embed_dim": 8}
    sizes.update(num_layers=2, in_channels=4, out_channels=4, max_text_seq_length=16, sample_frames=9)
    transformer = model("CogVideoXTransformer3DModel", **sizes, sample_width=8, sample_height=8)
    layout = {"block_out_channels": (8,) * 4, "latent_channels": 4, "layers_per_block": 1, "norm_num_groups": 2}
    vae = model("AutoencoderKLCogVideoX", **layout)
    pipe = pipeline("CogVideoXPipeline", transformer, vae, diffusers.CogVideoXDDIMScheduler())
    return pipe, lambda n: {"prompt_embeds": text(16, n), "negative_prompt_embeds": text(16, 1), "num_frames": 17}


def draw(pipe, arguments, seed=0, **changes):
    usual = {"num_inference_steps": 2, "height": 32, "width": 32, "output_type": "pt"}
    return pipe(**{**usual, **arguments, **changes}, generator=torch.Generator().manual_seed(seed))[0].float() - 0.5
