"""Forge's own models and layers, narrow. A real transformer's checkpoint would take 40 GB."""

import contextlib
import copy
import functools
import importlib
import inspect
from types import SimpleNamespace

import torch

_FLUX = {"in_channels": 4, "context_in_dim": 768, "hidden_size": 128, "mlp_ratio": 4.0, "num_heads": 2, "depth": 2}
_FLUX.update(depth_single_blocks=2, axes_dim=[16, 24, 24], theta=10000, qkv_bias=True, guidance_embed=False)
_FLUX.update(out_channels=4, patch_size=2, vec_in_dim=768, in_dim=64, out_dim=128, hidden_dim=64, n_layers=1)
_WAN = {"in_dim": 4, "out_dim": 4, "dim": 128, "ffn_dim": 256, "text_dim": 768, "num_heads": 2, "num_layers": 4}
_QWEN = {"in_channels": 16, "out_channels": 4, "num_layers": 4, "attention_head_dim": 64, "num_attention_heads": 2}
_QWEN.update(joint_attention_dim=768, axes_dims_rope=(16, 24, 24))
_LUMINA = {"dim": 128, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 2, "qk_norm": True, "cap_feat_dim": 768}
_LUMINA.update(axes_dims=(16, 24, 24))
_Z_IMAGE = {**_LUMINA, "dim": 256, "n_heads": 4, "z_image_modulation": True, "pad_tokens_multiple": 32}
UNET = {"in_channels": 4, "out_channels": 4, "model_channels": 32, "channel_mult": [1, 2], "num_res_blocks": [1, 1]}
UNET.update(num_heads=2, use_spatial_transformer=True, context_dim=768, transformer_depth=[0, 1])
UNET.update(transformer_depth_middle=1, transformer_depth_output=[0, 0, 1, 1])
LAYOUTS = {  # Each class takes the arguments that it knows.
    "flux": ("flux.IntegratedFluxTransformer2DModel", _FLUX),
    "chroma": ("chroma.IntegratedChromaTransformer2DModel", {**_FLUX, "in_channels": 16, "out_channels": 16}),
    "wan": ("wan.WanModel", _WAN),
    "qwen": ("qwen.QwenImageTransformer2DModel", _QWEN),
    "lumina": ("lumina.NextDiT", _LUMINA),
    "z-image": ("lumina.NextDiT", _Z_IMAGE),
    "unet": ("unet.IntegratedUNet2DConditionModel", UNET),
}


@contextlib.contextmanager
def in_the_unets_place(wish, replaced):
    """A wish is the name, and then perhaps a storage, or "with reference" and a seed."""
    from backend.args import dynamic_args
    from modules import shared

    name, _, seed = wish.partition(" with reference ")
    if seed:  # how Forge Neo hands an image to Kontext
        dynamic_args["ref_latents"] = [3 * torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(int(seed)))]
    try:
        with replaced(shared.sd_model.forge_objects.unet.model, "diffusion_model", lambda _: _model(name)):
            yield
    finally:
        if seed:
            dynamic_args["ref_latents"] = None


@functools.cache
def _model(wish):
    model = build(wish)
    _fit_to_the_unets_call(model, wish.partition(" ")[0])
    return model


def build(wish, dtype=torch.float32):
    """A wish is the name, and then perhaps "in fp8", "in scaled fp8" or "in gguf"."""
    from backend import operations

    name, _, storage = wish.partition(" in ")
    file, _, title = LAYOUTS[name][0].partition(".")
    kind = getattr(importlib.import_module(f"backend.nn.{file}"), title)
    known = inspect.signature(kind.__init__).parameters
    layout = {key: value for key, value in LAYOUTS[name][1].items() if key in known}
    weights = seeded({key: each.shape for key, each in kind(**copy.deepcopy(layout)).state_dict().items()})
    matrices = [key for key, each in weights.items() if each.dim() == 2 and is_in_a_block(key)]
    how = {"dtype": torch.float8_e4m3fn if "fp8" in storage else dtype, "manual_cast_enabled": "fp8" in storage}
    if storage == "gguf":
        how["bnb_dtype"] = "gguf"
        weights = {key: _in_gguf(each, key in matrices) for key, each in weights.items()}
    if storage == "scaled fp8":
        weights.update({key: weights[key] * 64 for key in matrices})
        weights.update({key.replace(".weight", ".scale_weight"): torch.tensor(1 / 64) for key in matrices})
    with operations.using_forge_operations(device="cpu", **how):
        model = kind(**copy.deepcopy(layout))
    if storage != "gguf":
        model.to(how["dtype"])
    model.load_state_dict(weights)
    model.computation_dtype = dtype
    model.to("cpu").eval().requires_grad_(False)
    for weight in model.parameters():
        if getattr(weight, "gguf_cls", None):
            weight.gguf_cls.bake(weight)
    return model


def seeded(shapes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    weights = {key: torch.randn(shape, generator=generator) for key, shape in shapes.items()}
    for key, each in weights.items():
        each.mul_(each[0].numel() ** -0.5 if each.dim() > 1 else 0.1).add_(each.dim() == 1 and "bias" not in key)
    return {key: each.bfloat16().float() for key, each in weights.items()}  # as models are published


def is_in_a_block(path):
    return path.endswith(".weight") and ("block" in path or path.startswith("layers."))


def _in_gguf(weight, is_packed):
    """In such a file, even the tensors that are not quantised are of Forge's own class."""
    import gguf
    from backend import operations_gguf

    if not is_packed:
        stored = {"data": weight.numpy(), "shape": weight.shape[::-1], "tensor_type": gguf.GGMLQuantizationType.F32}
        return operations_gguf.ParameterGGUF(SimpleNamespace(**stored))
    blocks = weight.reshape(-1, 32)
    scales = (blocks.abs().amax(1, keepdim=True) / 127).half()
    data = torch.cat([scales.view(torch.uint8), (blocks / scales).round().to(torch.int8).view(torch.uint8)], 1)
    stored = {"data": data.reshape(len(weight), -1).numpy(), "shape": weight.shape[::-1]}
    return operations_gguf.ParameterGGUF(SimpleNamespace(**stored, tensor_type=gguf.GGMLQuantizationType.Q8_0))


def arguments_for(name, args, kwargs):
    """From those of a UNet's call."""
    pooled = {"y": kwargs["context"][:, 0].clone()} if name == "flux" else {}
    return (args[0][:, :, None] if name in ("wan", "qwen") else args[0], *args[1:]), {**kwargs, **pooled}


def _fit_to_the_unets_call(model, name):
    model.register_forward_pre_hook(lambda _model, *given: arguments_for(name, *given), with_kwargs=True)
    model.register_forward_hook(lambda _model, _args, result: result.squeeze(2))
