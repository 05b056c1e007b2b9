"""Test nodes: seeded conditioning, a model that is only partly loaded, and a look at what is left on the models."""

import gc
import importlib
import itertools
import threading
import uuid

import torch
from aiohttp import web
from comfy import model_management
from comfy.model_patcher import ModelPatcher
from server import PromptServer

from . import narrow

NUMBER = ("INT", {"max": 2**62})
GATE = threading.Semaphore(0)
narrow.load_empty_checkpoints_as_narrow_models()


def node(inputs, output, run):
    members = {"INPUT_TYPES": classmethod(lambda _: {"required": inputs}), "run": lambda _, **given: (run(**given),)}
    return type("Probe", (), {**members, "RETURN_TYPES": (output,), "FUNCTION": "run"})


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


def gated(model, call):
    """That call of the model waits for /probe/open, so a test can act in the middle of a run."""
    clone, calls = model.clone(), itertools.count(1)

    def around(apply, given):
        if next(calls) == call:
            assert GATE.acquire(timeout=300)
            model_management.throw_exception_if_processing_interrupted()
        return apply(given["input"], given["timestep"], **given["c"])

    clone.set_model_unet_function_wrapper(around)
    return clone


def with_a_counter(model):
    """A patch whose effect grows with each call, so any repetition before the real sampling would show."""
    clone, calls = model.clone(), itertools.count()
    clone.set_model_input_block_patch(lambda hidden, _: hidden * (1 + next(calls) / 100))
    return clone


def with_a_hook(model):
    """One for all modules, under which no graph can run."""

    def around(apply, given):
        with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
            return apply(given["input"], given["timestep"], **given["c"])

    (clone := model.clone()).set_model_unet_function_wrapper(around)
    return clone


@PromptServer.instance.routes.post("/probe/open")
async def open_the_gate(_request):
    GATE.release()
    return web.json_response({})


@PromptServer.instance.routes.get("/probe")
async def state(_request):
    if None in (patchers := model_management.loaded_models()):
        return web.json_response({"left_behind": "a model that ComfyUI has dropped"})
    modules = [each for loaded in patchers for each in loaded.model.modules()]
    left = sum("onediff" in type(vars(each).get("forward")).__module__ for each in modules)
    turned = sum(not weight.is_contiguous() for each in modules for weight in each.parameters(recurse=False))
    return web.json_response({"left_behind": left + turned})


@PromptServer.instance.routes.get("/probe/models")
async def compiled_models(_request):
    gc.collect()
    return web.json_response(sum(type(each).__name__ == "CompiledModel" for each in gc.get_objects()))


def afresh(latent, run):
    importlib.import_module(".handicaps", __name__).let_onediff_win()  # late, since packs load in any order
    return latent


NODE_CLASS_MAPPINGS = {
    "Afresh": node({"latent": ("LATENT",), "run": NUMBER}, "LATENT", afresh),
    "SeededConditioning": node({"seed": NUMBER, "width": NUMBER}, "CONDITIONING", narrow.conditioning),
    "PartlyLoaded": node({"model": ("MODEL",)}, "MODEL", partly_loaded),
    "AttentionOverride": node({"model": ("MODEL",)}, "MODEL", with_an_override),
    "Gated": node(
        {"model": ("MODEL",), "call": NUMBER, "run": NUMBER}, "MODEL", lambda model, call, run: gated(model, call)
    ),
    "Counter": node({"model": ("MODEL",), "run": NUMBER}, "MODEL", lambda model, run: with_a_counter(model)),
    "Hooked": node({"model": ("MODEL",)}, "MODEL", with_a_hook),
    "Stranger": node({"model": ("MODEL",)}, "MODEL", with_a_stranger),
}
