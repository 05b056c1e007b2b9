"""A double of the A1111 interfaces that the adapter uses. Where it and the real WebUI disagree, mend this."""

import collections
import importlib.util
import runpy
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import gradio
import torch
from ldm.modules.attention import CrossAttention

from helpers import ldm_unet

HERE = Path(__file__).parent
ADAPTER = "onediff_sd_webui.webui"


class OptionInfo:
    def __init__(self, default, *_args, **_kwargs):
        self.default = default

    def info(self, _text):
        return self


class Callbacks:
    def __init__(self):
        self.registered = collections.defaultdict(list)

    def __getattr__(self, name):
        return self.registered[name.removeprefix("on_")].append

    def fire(self, name, *args):
        for callback in self.registered[name]:
            callback(*args)


def module_from(name, file):
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, HERE / file))
    module.__spec__.loader.exec_module(module)
    return module


class FakeWebUI:
    def __init__(self, patch, folder):
        self.callbacks = Callbacks()
        self.networks = module_from("networks", "fake_networks.py")
        self.attention = module_from("modules.sd_hijack_optimizations", "fake_attention.py")
        self.opts = SimpleNamespace(data={}, restricted_opts=set(), upcast_attn=False)
        self.opts.add_option = lambda key, option: self.opts.data.setdefault(key, option.default)
        self.cmd_opts = SimpleNamespace(api=True, nowebui=False, api_auth=None, lowvram=False)
        self.model_data = SimpleNamespace(sd_model=None, loaded_sd_models=[])
        self.sd_unet = SimpleNamespace(current_unet=None)
        modules = SimpleNamespace(
            devices=SimpleNamespace(dtype_unet=None, dtype_inference=None, unet_needs_upcast=False, force_fp16=False),
            paths=SimpleNamespace(data_path=str(folder), script_path=str(folder)),
            processing=SimpleNamespace(process_images=self.process_images),
            script_callbacks=self.callbacks,
            scripts=SimpleNamespace(Script=object),
            sd_hijack_optimizations=self.attention,
            sd_models=SimpleNamespace(model_data=self.model_data),
            sd_unet=self.sd_unet,
            shared=SimpleNamespace(
                opts=self.opts, cmd_opts=self.cmd_opts, loaded_hypernetworks=[], OptionInfo=OptionInfo, hide_dirs={}
            ),
        )
        patch.setitem(sys.modules, "modules", modules)
        patch.setitem(sys.modules, "modules.hypernetworks", SimpleNamespace(hypernetwork=ModuleType("hypernetwork")))
        patch.setitem(sys.modules, "networks", self.networks)
        patch.setattr(torch.nn.Linear, "forward", self.networks.network_Linear_forward)
        patch.setattr(torch.nn.Conv2d, "forward", self.networks.network_Conv2d_forward)
        patch.setattr(CrossAttention, "forward", self.attention.split_cross_attention_forward)
        patch.setattr(sys, "path", list(sys.path))
        for name in [name for name in sys.modules if name.startswith(ADAPTER)]:
            del sys.modules[name]  # they hold the previous double

        self.script = runpy.run_path(str(HERE.parent.parent / "scripts/onediff.py"))["OneDiffScript"]()
        with gradio.Blocks():
            self.script.args_from, self.script.args_to = 2, 2 + len(self.script.ui(False))
        self.callbacks.fire("ui_settings")
        self.load_checkpoint()

    @property
    def unet(self):
        return self.model_data.sd_model.model.diffusion_model

    def load_checkpoint(self, callback=True):
        self.model_data.sd_model = SimpleNamespace(model=SimpleNamespace(diffusion_model=ldm_unet()))
        for name, module in self.unet.named_modules():
            module.network_layer_name = name
        if callback:
            self.callbacks.fire("model_loaded", self.model_data.sd_model)

    def process_images(self, p):
        self.networks.loaded_networks[:] = [
            SimpleNamespace(name=name, te_multiplier=strength, unet_multiplier=strength, dyn_dim=None)
            for name, strength in p.loras.items()
        ]
        generator = torch.Generator().manual_seed(0)
        latents, text = torch.randn(2, 4, 32, 32, generator=generator), torch.randn(2, 77, 48, generator=generator)
        for step in range(3):
            p.before_step(step)
            self.callbacks.fire("cfg_denoiser", SimpleNamespace(denoiser=SimpleNamespace(step=step)))
            latents = latents - 0.3 * self.unet(latents, torch.full((2,), 900.0 - 300 * step), context=text)
            self.callbacks.fire("cfg_after_cfg", SimpleNamespace())
        return SimpleNamespace(latents=latents, infotext=p.extra_generation_params, comments=list(p.comments))

    def generate(self, onediff, script_args=(), loras=None, before_step=lambda step: None):
        p = SimpleNamespace(is_api=True, extra_generation_params={}, comments={}, loras=loras or {})
        p.comment, p.before_step = lambda text: p.comments.update({text: 1}), before_step
        if not onediff:
            return self.process_images(p)
        script = self.script
        p.script_args = [1, "an earlier script's", *[None] * (script.args_to - script.args_from), {"enabled": False}]
        p.scripts = SimpleNamespace(scripts=[script, SimpleNamespace(args_to=len(p.script_args))])
        p.script_args[script.args_from : script.args_to] = script_args
        return script.run(p, *p.script_args[script.args_from : script.args_to])
