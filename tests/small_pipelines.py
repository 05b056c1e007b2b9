"""Real diffusers and transformers classes in Stable Diffusion's layouts, narrow and with seeded weights."""

import copy
import json
import string
import tempfile
from pathlib import Path

import diffusers
import numpy
import peft
import safetensors.torch
import torch
import transformers
from PIL import Image

import onediff_sd_webui as od
from helpers import counting, error, ldm_unet, seed_parameters

WIDTH = 32
ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]
_LAYOUT = {
    "block_out_channels": (32, 64),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "layers_per_block": 1,
    "cross_attention_dim": WIDTH,
}
_XL = {
    "cross_attention_dim": 2 * WIDTH,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 8,
    "projection_class_embeddings_input_dim": 6 * 8 + WIDTH,
}
_NO_CHECKER = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}


def tokenizer():
    letters = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    tokens = [*letters, "<|startoftext|>", "<|endoftext|>"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "vocab.json").write_text(json.dumps({token: number for number, token in enumerate(tokens)}))
        Path(folder, "merges.txt").write_text("#version: 0.2\n")
        return transformers.CLIPTokenizer.from_pretrained(folder, model_max_length=77)


def text_encoder(kind=transformers.CLIPTextModel):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 64, "projection_dim": WIDTH, "num_attention_heads": 4}
    tokens = {"vocab_size": 54, "bos_token_id": 52, "eos_token_id": 53, "pad_token_id": 53}
    return seed_parameters(kind(transformers.CLIPTextConfig(**sizes, **tokens, num_hidden_layers=2)))


def image_encoder():
    sizes = {"hidden_size": WIDTH, "intermediate_size": 64, "projection_dim": 16, "num_attention_heads": 4}
    config = transformers.CLIPVisionConfig(**sizes, num_hidden_layers=1, image_size=32, patch_size=8)
    return seed_parameters(transformers.CLIPVisionModelWithProjection(config))


def unet(**changes):
    layout = {**_LAYOUT, "sample_size": 16, "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"), **changes}
    return seed_parameters(diffusers.UNet2DConditionModel(**layout))


def controlnet():
    return seed_parameters(diffusers.ControlNetModel(**_LAYOUT, conditioning_embedding_out_channels=(8, 16)))


def _common():
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    vae = seed_parameters(diffusers.AutoencoderKL(**blocks, block_out_channels=(32, 32), sample_size=32))
    scheduler = diffusers.EulerDiscreteScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", steps_offset=1
    )
    return {"vae": vae, "scheduler": scheduler, "text_encoder": text_encoder(), "tokenizer": tokenizer()}


def sd15(kind=diffusers.StableDiffusionPipeline, **parts):
    return _quiet(kind(**{**_common(), "unet": unet(), **_NO_CHECKER, **parts}))


def sdxl(kind=diffusers.StableDiffusionXLPipeline):
    second = {"text_encoder_2": text_encoder(transformers.CLIPTextModelWithProjection), "tokenizer_2": tokenizer()}
    return _quiet(kind(**_common(), **second, unet=unet(**_XL), add_watermarker=False))


def cogvideox():
    transformer = diffusers.CogVideoXTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=16,
        num_layers=2,
        in_channels=4,
        out_channels=4,
        time_embed_dim=8,
        text_embed_dim=WIDTH,
        max_text_seq_length=16,
        sample_width=4,
        sample_height=4,
        sample_frames=9,
    )
    vae = diffusers.AutoencoderKLCogVideoX(
        block_out_channels=(8,) * 4, latent_channels=4, layers_per_block=1, norm_num_groups=2
    )
    t5 = transformers.T5Config(vocab_size=54, d_model=WIDTH, d_kv=8, d_ff=64, num_layers=2, num_heads=4)
    models = {"transformer": transformer, "vae": vae, "text_encoder": transformers.T5EncoderModel(t5)}
    parts = {name: seed_parameters(model) for name, model in models.items()}
    return _quiet(
        diffusers.CogVideoXPipeline(**parts, tokenizer=tokenizer(), scheduler=diffusers.CogVideoXDDIMScheduler())
    )


def _quiet(pipe):
    pipe.set_progress_bar_config(disable=True)
    return pipe


def picture(seed=0):
    return Image.fromarray(numpy.random.default_rng(seed).integers(0, 256, (32, 32, 3), dtype="uint8"))


def draw(pipe, seed=0, **arguments):
    usual = {"prompt": "a cat", "num_inference_steps": 3, "guidance_scale": 3, "output_type": "np"}
    result = pipe(**{**usual, **arguments}, generator=torch.Generator().manual_seed(seed))
    return torch.from_numpy(result[0]) - 0.5


def pair(pipe, how=None, **arguments):
    """The pipeline compiled and used once, and a plain copy."""
    plain = copy.deepcopy(pipe)
    draw(od.compile_pipe(pipe, **how or {}), **arguments)
    draw(pipe, **arguments)  # transformers adds hooks on the first call, which makes that one eager
    return pipe, plain


def matches(compiled, plain, tolerance=2e-4, **arguments):
    """The picture, which only graphs may have made, and how far the counters moved."""
    with counting() as moved:
        actual = draw(compiled, **arguments)
    assert moved.graph_calls > 0 and moved.eager_calls == 0, od.stats().notices[-3:]
    assert error(actual, draw(plain, **arguments)) < tolerance
    return actual, moved


def lora(rank, targets=ATTENTION, text=False, **config):
    """A state dict as `load_lora_weights` takes it."""
    state = {}
    for name, model, layers in [("unet", unet(), targets), *[("text_encoder", text_encoder(), ["q_proj"])] * text]:
        peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=layers, **config), model)
        for key, weight in peft.get_peft_model_state_dict(model).items():
            noise = torch.randn_like(weight)
            state[f"{name}.{key}"] = 0.5 * noise * weight[0].numel() ** -0.5 if "lora_" in key[-14:] else 1 + noise / 9
    return state


def ip_adapter(model):
    """A state dict as `load_ip_adapter` takes it."""
    widths = [model.get_submodule(name.removesuffix(".processor")).to_k.out_features for name in model.attn_processors]
    crossing = [width for name, width in zip(model.attn_processors, widths, strict=True) if "attn2" in name]
    layers = {
        f"{2 * position + 1}.{name}.weight": torch.randn(width, WIDTH) / 6
        for position, width in enumerate(crossing)
        for name in ("to_k_ip", "to_v_ip")
    }
    projection = {"proj.weight": torch.randn(4 * WIDTH, 16) / 4, "proj.bias": torch.zeros(4 * WIDTH)}
    projection.update({"norm.weight": torch.ones(WIDTH), "norm.bias": torch.zeros(WIDTH)})
    return {"image_proj": projection, "ip_adapter": layers}


def single_file(folder):
    """A checkpoint as the WebUI takes it, and the folder with its configs."""
    from ldm.modules.diffusionmodules.model import Decoder, Encoder

    layout = {"ch": 32, "out_ch": 3, "ch_mult": [1, 1], "num_res_blocks": 1, "attn_resolutions": []}
    layout.update(in_channels=3, resolution=32, z_channels=4)
    text = text_encoder()
    parts = {
        "model.diffusion_model": ldm_unet(model_channels=32, context_dim=WIDTH, num_heads=8),
        "first_stage_model.encoder": Encoder(**layout),
        "first_stage_model.decoder": Decoder(**layout),
        "first_stage_model.quant_conv": torch.nn.Conv2d(8, 8, 1),
        "first_stage_model.post_quant_conv": torch.nn.Conv2d(4, 4, 1),
        "cond_stage_model.transformer.text_model": getattr(text, "text_model", text),
    }
    state = {f"{prefix}.{key}": weight for prefix, part in parts.items() for key, weight in part.state_dict().items()}
    safetensors.torch.save_file(state, folder / "model.safetensors")
    sd15().save_pretrained(folder / "config")
    for weights in (folder / "config").glob("*/*.safetensors"):
        weights.unlink()
    return folder / "model.safetensors", folder / "config"
