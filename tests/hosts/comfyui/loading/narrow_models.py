"""Seeded copies of ComfyUI's models at any width, loaded in each of the ways in which people load them.

A load joins words with "+":

    plain      float weights that stay on the device
    fp8cast    a checkpoint that is stored in fp8 and widened for each call; fp8fast multiplies in fp8 instead
    fp8        a scaled fp8 checkpoint on a card that cannot multiply in fp8; fp8mm, on one that can
    int8       an int8 checkpoint with rotated channels
    offloaded  half of the weights stay in RAM
    dynamic    dynamic VRAM
    lora       a LoRA on each linear layer of the blocks
"""

import contextlib
import importlib
import json
import math
import sys
from typing import NamedTuple
from unittest.mock import patch

import comfy.sample
import comfy.sd
import torch
from comfy import model_management, model_patcher, ops, supported_models
from inside import ON_A_GPU, PACK

from onediff_sd_webui.engines.registry import ENGINES

TEXT = 64
HAS_DYNAMIC_VRAM = hasattr(model_patcher, "ModelPatcherDynamic")


class Model(NamedTuple):
    kind: str  # in `supported_models`
    config: dict
    latents: list  # their shapes, without the batch
    text: int = TEXT
    pooled: int = 0


def flux(width=256, double=2, single=2, side=16):
    sizes = {"hidden_size": width, "num_heads": width // 128, "depth": double, "depth_single_blocks": single}
    ends = {"in_channels": 16, "out_channels": 16, "vec_in_dim": TEXT, "context_in_dim": TEXT, "patch_size": 2}
    rest = {"mlp_ratio": 4.0, "axes_dim": [16, 56, 56], "theta": 10000, "qkv_bias": True, "guidance_embed": True}
    rest.update({"txt_ids_dims": []} if HAS_DYNAMIC_VRAM else {})  # older versions refuse it
    return Model("Flux", {**sizes, **ends, **rest}, [(16, side, side)], pooled=TEXT)


def sdxl(width=64, factors=(1, 4), depths=(0, 1), res_blocks=1, text=256, side=16):
    levels = {"channel_mult": list(factors), "num_res_blocks": [res_blocks] * len(factors)}
    levels["transformer_depth"] = [depth for depth in depths for _ in range(res_blocks)]
    levels["transformer_depth_output"] = [depth for depth in depths for _ in range(res_blocks + 1)]
    ends = {"image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": width, "context_dim": text}
    rest = {"use_spatial_transformer": True, "use_linear_in_transformer": True, "legacy": False}
    labels = {"num_classes": "sequential", "adm_in_channels": TEXT + 1536, "transformer_depth_middle": depths[-1]}
    return Model("SDXL", {**levels, **ends, **rest, **labels}, [(4, side, side)], text, TEXT)


def _z_image():
    sizes = {"dim": 256, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": TEXT}
    rope = {"axes_dims": [32, 48, 48], "axes_lens": [1536, 512, 512], "rope_theta": 256.0}
    rest = {"in_channels": 16, "qk_norm": True, "z_image_modulation": True, "pad_tokens_multiple": 32}
    return Model("ZImage", {**sizes, **rope, **rest, "ffn_dim_multiplier": 8 / 3, "time_scale": 1e3}, [(16, 16, 16)])


def _wan():
    sizes = {"dim": 256, "ffn_dim": 512, "num_heads": 2, "num_layers": 2, "text_dim": TEXT}
    return Model("WAN22_T2V", {**sizes, "model_type": "t2v", "in_dim": 48, "out_dim": 48}, [(48, 2, 12, 12)])


def _ltx2():
    video = {"cross_attention_dim": 256, "num_attention_heads": 2, "num_layers": 2, "caption_channels": TEXT}
    audio = {"audio_cross_attention_dim": 128, "audio_num_attention_heads": 2}
    text = {"connector_num_attention_heads": 1, "connector_num_layers": 0}
    rope = {"rope_type": "split", "use_middle_indices_grid": True, "causal_temporal_positioning": True}
    return Model("LTXAV", {**video, **audio, **text, **rope}, [(128, 2, 6, 6), (8, 8, 16)], 2 * TEXT)


MODELS = {
    "flux": flux(),
    "zimage": _z_image(),
    "qwen": Model(
        "QwenImage", {"num_layers": 2, "num_attention_heads": 2, "joint_attention_dim": TEXT}, [(16, 1, 16, 16)]
    ),
    "wan": _wan(),
    "ltx2": _ltx2(),
    "sdxl": sdxl(),
    "double": Model("Small", {}, [(16, 256)]),  # the double's own
}


def can_load(name, load):
    """Older versions lack some models and ways."""
    words = set(load.split("+"))
    is_quantised = bool(words & {"fp8", "fp8mm", "int8"})
    has_ways = (hasattr(ops, "QuantizedTensor") or not is_quantised) and (HAS_DYNAMIC_VRAM or "dynamic" not in words)
    return has_ways and hasattr(supported_models, MODELS[name].kind)


@contextlib.contextmanager
def machine(load, card=None, **how):
    """To build and sample in. Gives the stand-in for the card, where there is one."""
    with contextlib.ExitStack() as undo:
        if "dynamic" in load and not ON_A_GPU:
            from card import Card, plugged_in

            card = undo.enter_context(plugged_in(card or Card(**how)))
        undo.callback(model_management.unload_all_models)
        yield card


def seeded(shapes, seed):
    """Weights that keep the activations' size."""
    generator, values = torch.Generator().manual_seed(seed), {}
    for key, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        values[key] = noise * math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else noise / 10 + ("bias" not in key)
    return values


def build(model, load, dtype=torch.float32):
    """Its patcher."""
    words = set(load.split("+"))
    plain = _empty(model, dtype).diffusion_model
    weights = seeded({key: each.shape for key, each in plain.state_dict().items()}, 0)
    weights, layers = {key: each.to(dtype) for key, each in weights.items()}, block_layers(plain)
    operations, stored = None, dtype
    if words & {"fp8", "fp8mm", "int8"}:
        for path in layers:
            weights.update(_quantised(path, weights[f"{path}.weight"], "int8" in words))
        operations = ops.mixed_precision_ops({}, dtype, disabled=[] if "fp8mm" in words else ["float8_e4m3fn"])
    elif words & {"fp8cast", "fp8fast"}:
        operations, stored = ops.fp8_ops if "fp8fast" in words else ops.manual_cast, torch.float8_e4m3fn
        weights = {key: each.to(stored) for key, each in weights.items()}
    is_dynamic = "dynamic" in words
    with patch("comfy.memory_management.aimdo_enabled", True) if is_dynamic else contextlib.nullcontext():
        base = _empty(model, stored, None if stored == dtype else dtype, operations)
        base.diffusion_model.load_state_dict(weights, strict=False)
    kind = _Offloaded if "offloaded" in words else model_patcher.ModelPatcher
    if is_dynamic:
        kind = model_patcher.ModelPatcherDynamic if ON_A_GPU else sys.modules["card"].Patcher
    patcher = kind(base, model_management.get_torch_device(), torch.device("cpu"))
    patcher.lora_layers = {path: (each.out_features, each.in_features) for path, each in layers.items()}
    return with_lora(patcher, patcher.lora_layers) if "lora" in words else patcher


def block_layers(module):
    """The linear layers that a checkpoint would quantise. Rotation needs groups of 256 channels."""
    linear = {path: each for path, each in module.named_modules() if getattr(each, "in_features", 1) % 256 == 0}
    return {path: each for path, each in linear.items() if "blocks." in path or "layers." in path}


def with_lora(patcher, layers, seed=1):
    shapes = {f"diffusion_model.{path}.lora_up.weight": (rows, 4) for path, (rows, _) in layers.items()}
    shapes.update({f"diffusion_model.{path}.lora_down.weight": (4, width) for path, (_, width) in layers.items()})
    patched = comfy.sd.load_lora_for_models(patcher, None, seeded(shapes, seed), 0.7, 0)[0]
    patched.lora_layers, patched.without_lora = layers, patcher
    return patched


def sped_up(patcher, engine="replay", **inputs):
    node = sys.modules[PACK].NODE_CLASS_MAPPINGS["OneDiff"]
    return getattr(node(), node.FUNCTION)(patcher, engine=engine, **inputs)[0]


def finish_builds():
    for build in ENGINES.builds.unfinished():
        build.finished.wait()


def sample(model, patcher, steps=3, around=None, tokens=16):
    """The latents. `around(step, call)` makes each call of the model."""
    parts = [torch.zeros(1, *shape) for shape in model.latents]
    latents = parts[0] if len(parts) == 1 else sys.modules["comfy.nested_tensor"].NestedTensor(parts)
    generator = torch.Generator().manual_seed(2)
    pooled = {"pooled_output": torch.randn(1, model.pooled, generator=generator)} if model.pooled else {}
    prompt = [[torch.randn(1, tokens, model.text, generator=generator), pooled]]
    if around:
        numbers, patcher = iter(range(steps)), patcher.clone()
        patcher.set_model_unet_function_wrapper(
            lambda apply, given: around(next(numbers), lambda: apply(given["input"], given["timestep"], **given["c"]))
        )
    noise = comfy.sample.prepare_noise(latents, 0)
    try:
        result = comfy.sample.sample(
            patcher, noise, steps, 1.0, "euler", "simple", prompt, prompt, latents, disable_pbar=True, seed=0
        )
    finally:
        if HAS_DYNAMIC_VRAM:  # as ComfyUI does after each node
            model_management.reset_cast_buffers()
            importlib.import_module("comfy.model_prefetch").cleanup_prefetch_queues()
    return torch.cat([each.flatten().float().cpu() for each in (result.unbind() if parts[1:] else [result])])


def _empty(model, dtype, computes_in=None, operations=None):
    config = getattr(supported_models, model.kind)(model.config)
    config.set_inference_dtype(dtype, computes_in)
    config.custom_operations = operations
    return config.get_model({})


def _quantised(path, weight, is_int8):
    """Its entries in a checkpoint."""
    if is_int8:
        packed = ops.QuantizedTensor.from_float(weight, "TensorWiseINT8Layout", per_channel=True, convrot=True)
        note = {"format": "int8_tensorwise", "convrot": True}
    else:
        packed = ops.QuantizedTensor.from_float(weight, "TensorCoreFP8E4M3Layout", scale="recalculate")
        note = {"format": "float8_e4m3fn"}
    text = torch.frombuffer(bytearray(json.dumps(note).encode()), dtype=torch.uint8)
    return {**packed.state_dict(f"{path}.weight"), f"{path}.comfy_quant": text}


class _Offloaded(model_patcher.ModelPatcher):
    def load(self, device_to=None, lowvram_model_memory=0, force_patch_weights=False, full_load=False):
        super().load(device_to, self.model_size() // 2, force_patch_weights, False)
