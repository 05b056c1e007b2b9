"""Forge's own transformers and layers, narrow, to stand in the UNet's place. A real checkpoint would take 40 GB."""

import contextlib
import functools
import importlib
import inspect
from types import SimpleNamespace

import torch
from modules import shared

_FLUX = {"in_channels": 4, "context_in_dim": 768, "hidden_size": 128, "mlp_ratio": 4.0, "num_heads": 2, "depth": 2}
_FLUX.update(depth_single_blocks=2, axes_dim=[16, 24, 24], theta=10000, qkv_bias=True, guidance_embed=False)
_FLUX.update(out_channels=4, patch_size=2, vec_in_dim=768, in_dim=64, out_dim=128, hidden_dim=64, n_layers=1)
_WAN = {"in_dim": 4, "out_dim": 4, "dim": 128, "ffn_dim": 256, "text_dim": 768, "num_heads": 2, "num_layers": 4}
_QWEN = {"in_channels": 16, "out_channels": 4, "num_layers": 4, "attention_head_dim": 64, "num_attention_heads": 2}
_QWEN.update(joint_attention_dim=768, axes_dims_rope=(16, 24, 24))
_LUMINA = {"dim": 128, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 2, "qk_norm": True, "cap_feat_dim": 768}
LAYOUTS = {  # by the name of the file. Each class takes the arguments that it knows.
    "flux": ("IntegratedFluxTransformer2DModel", _FLUX),
    "chroma": ("IntegratedChromaTransformer2DModel", {**_FLUX, "in_channels": 16, "out_channels": 16}),
    "wan": ("WanModel", _WAN),
    "qwen": ("QwenImageTransformer2DModel", _QWEN),
    "lumina": ("NextDiT", {**_LUMINA, "axes_dims": (16, 24, 24)}),
}


@contextlib.contextmanager
def in_the_unets_place(wish, replaced):
    """A wish is the name, and then perhaps "in fp8", "in gguf", or "with reference" and a seed."""
    from backend.args import dynamic_args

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
    from backend import operations

    name = wish.partition(" ")[0]
    kind = getattr(importlib.import_module(f"backend.nn.{name}"), LAYOUTS[name][0])
    layout = {key: value for key, value in LAYOUTS[name][1].items() if key in inspect.signature(kind).parameters}
    generator = torch.Generator().manual_seed(0)
    shapes = {key: each.shape for key, each in kind(**layout).state_dict().items()}
    weights = {key: torch.randn(shape, generator=generator) * shape[-1] ** -0.5 for key, shape in shapes.items()}
    how = {"dtype": torch.float8_e4m3fn if "fp8" in wish else torch.float32, "manual_cast_enabled": wish != name}
    if "gguf" in wish:
        how["bnb_dtype"] = "gguf"
        weights.update({key: _packed(each) for key, each in weights.items() if each.dim() == 2 and "blocks" in key})
    with operations.using_forge_operations(device="cpu", **how):
        model = kind(**layout)
    model.load_state_dict(weights)
    model.to("cpu").eval().requires_grad_(False)
    for weight in model.parameters():
        if getattr(weight, "gguf_cls", None):
            weight.gguf_cls.bake(weight)
    _fit_to_the_unets_call(model, name)
    return model


def _packed(weight):
    import gguf
    from backend import operations_gguf

    blocks = weight.reshape(-1, 32)
    scales = (blocks.abs().amax(1, keepdim=True) / 127).half()
    data = torch.cat([scales.view(torch.uint8), (blocks / scales).round().to(torch.int8).view(torch.uint8)], 1)
    stored = {"data": data.reshape(len(weight), -1).numpy(), "shape": weight.shape[::-1]}
    return operations_gguf.ParameterGGUF(SimpleNamespace(**stored, tensor_type=gguf.GGMLQuantizationType.Q8_0))


def _fit_to_the_unets_call(model, name):
    def before(_model, args, kwargs):
        pooled = {"y": kwargs["context"][:, 0].clone()} if name == "flux" else {}
        return (args[0][:, :, None] if name in ("wan", "qwen") else args[0], *args[1:]), {**kwargs, **pooled}

    model.register_forward_pre_hook(before, with_kwargs=True)
    model.register_forward_hook(lambda _model, _args, result: result.squeeze(2))
