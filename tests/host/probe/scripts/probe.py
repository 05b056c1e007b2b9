"""A test extension: shows the latents and the UNet's state, and stands in for a GPU's precision or for a patch."""

import contextlib
import uuid

import gradio
import torch
from modules import devices, script_callbacks, scripts, shared

LOAD = uuid.uuid4().hex
latest = {}


def unet():
    return shared.sd_model.model.diffusion_model


@contextlib.contextmanager
def half_precision(dtype):
    """As on a GPU: half weights and inputs under autocast. A CPU's autocast cannot widen a norm's weights."""
    layers = [layer for layer in unet().modules() if isinstance(layer, (torch.nn.Linear, torch.nn.Conv2d))]
    saved = devices.autocast, devices.dtype_unet
    devices.autocast, devices.dtype_unet = lambda disable=False: torch.autocast("cpu", dtype), dtype
    for layer in layers:
        layer.to(dtype)
    try:
        yield
    finally:
        devices.autocast, devices.dtype_unet = saved
        for layer in layers:
            layer.float()


@contextlib.contextmanager
def replaced(owner, name, make):
    own = vars(owner).get(name)
    setattr(owner, name, make(getattr(owner, name)))
    try:
        yield
    finally:
        delattr(owner, name) if own is None else setattr(owner, name, own)


def from_the_second_call(original):
    calls = []

    def late_patch(*args, **kwargs):
        calls.append(None)
        return original(*args, **kwargs) * (1 if len(calls) < 2 else 0.5)

    return late_patch


def failing(original):
    def fail(*args, **kwargs):
        raise RuntimeError("the probe fails on purpose")

    return fail


def changes_for(wish):
    if wish in ("float16", "bfloat16"):
        return half_precision(getattr(torch, wish))
    if wish == "late patch":
        return replaced(unet().output_blocks[-1][1].transformer_blocks[0], "_forward", from_the_second_call)
    if wish == "wrapped unet":
        return replaced(unet(), "forward", from_the_second_call)
    if wish == "failure":
        return replaced(unet().out, "forward", failing)
    return contextlib.nullcontext()


class Probe(scripts.Script):
    def title(self):
        return "probe"

    def show(self, is_img2img):
        return scripts.AlwaysVisible

    def ui(self, is_img2img):
        return [gradio.Textbox(visible=False)]

    def process(self, p, wish):
        torch.manual_seed(0)  # on a CPU, the VAE's encoder draws from wherever the last job left this generator
        sample = p.sample

        def sample_with_changes(*args, **kwargs):
            with changes_for(wish):
                samples = sample(*args, **kwargs)
            latest["latents"] = torch.stack(list(samples)).float()  # hires fix returns them decoded
            latest["comments"] = "\n".join(p.comments)
            return samples

        p.sample = sample_with_changes


def has_fp16():
    try:
        with torch.autocast("cpu", torch.float16):
            return torch.nn.functional.conv2d(torch.ones(1, 1, 1, 1), torch.ones(1, 1, 1, 1)).dtype == torch.float16
    except RuntimeError:
        return False


def state():
    modules = list(shared.sd_model.modules())
    return {
        "latents": latest["latents"].flatten().tolist(),
        "comments": latest["comments"],
        "unet": id(unet()),
        "left_behind": sum("Region" in type(vars(each).get("forward")).__name__ for each in modules)
        + sum(len(each._forward_pre_hooks) for each in shared.sd_model.first_stage_model.modules()),
    }


def add_routes(_demo, app):
    app.add_api_route("/probe", state)
    app.add_api_route("/probe/fp16", has_fp16)
    app.add_api_route("/probe/load", lambda: LOAD)
    app.add_api_route("/probe/reload-ui", shared.state.request_restart, methods=["POST"])


script_callbacks.on_app_started(add_routes)
