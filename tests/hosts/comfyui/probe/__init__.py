"""Test nodes: seeded conditioning, a model that is only partly loaded, and a look at what is left on the models."""

import gc
import uuid

import torch
from aiohttp import web
from comfy import model_management
from comfy.model_patcher import ModelPatcher
from server import PromptServer

NUMBER = ("INT", {"max": 2**62})


def node(inputs, output, run):
    members = {"INPUT_TYPES": classmethod(lambda _: {"required": inputs}), "run": lambda _, **given: (run(**given),)}
    return type("Probe", (), {**members, "RETURN_TYPES": (output,), "FUNCTION": "run"})


def conditioning(seed, width):
    generator = torch.Generator().manual_seed(seed)
    tokens, pooled = (torch.randn(shape, generator=generator) for shape in ((1, 77, width), (1, 768)))
    return [[tokens, {"pooled_output": pooled}]]


class PartlyLoaded(ModelPatcher):
    """As under --lowvram, which has no effect on a CPU."""

    def load(self, device_to=None, **how):
        return super().load(device_to, **{**how, "lowvram_model_memory": self.model_size() // 2, "full_load": False})


def partly_loaded(model):
    clone = model.clone()
    clone.__class__, clone.patches_uuid = PartlyLoaded, uuid.uuid4()
    return clone


def with_an_override(model):
    clone = model.clone()
    override = lambda attend, q, *args, **kwargs: attend(2 * q, *args, **kwargs)  # noqa: E731
    clone.model_options["transformer_options"].update(optimized_attention_override=override)
    return clone


def with_a_stranger(model):
    clone = model.clone()
    clone.model_options["transformer_options"]["another pack's state"] = object()
    return clone


@PromptServer.instance.routes.get("/probe")
async def state(_request):
    modules = [each for loaded in model_management.loaded_models() for each in loaded.model.modules()]
    left = sum("onediff" in type(vars(each).get("forward")).__module__ for each in modules)
    turned = sum(not weight.is_contiguous() for each in modules for weight in each.parameters(recurse=False))
    return web.json_response({"left_behind": left + turned})


@PromptServer.instance.routes.get("/probe/models")
async def compiled_models(_request):
    gc.collect()
    return web.json_response(sum(type(each).__name__ == "CompiledModel" for each in gc.get_objects()))


NODE_CLASS_MAPPINGS = {
    "Afresh": node({"latent": ("LATENT",), "run": NUMBER}, "LATENT", lambda latent, run: latent),
    "SeededConditioning": node({"seed": NUMBER, "width": NUMBER}, "CONDITIONING", conditioning),
    "PartlyLoaded": node({"model": ("MODEL",)}, "MODEL", partly_loaded),
    "AttentionOverride": node({"model": ("MODEL",)}, "MODEL", with_an_override),
    "Stranger": node({"model": ("MODEL",)}, "MODEL", with_a_stranger),
}
