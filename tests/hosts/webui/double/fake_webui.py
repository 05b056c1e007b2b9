"""A double of the A1111 interfaces that the adapter uses. Where it and the real WebUI disagree, mend this."""

import collections
import contextlib
import importlib.util
import inspect
import json
import re
import runpy
import sys
import threading
from pathlib import Path
from types import ModuleType, SimpleNamespace

import gradio
import torch
from fastapi import FastAPI
from fastapi.testclient import TestClient
from ldm.modules.attention import CrossAttention
from ldm.modules.diffusionmodules.model import Decoder
from PIL import Image

from helpers import ldm_unet, seed_parameters

HERE = Path(__file__).parent
ADAPTER = "onediff_sd_webui.hosts.webui"


def written(engine):
    """The infotext of a job that chose no engine by name."""
    return {"OneDiff": engine, "OneDiff engine": "as in Settings"}


class OptionInfo:
    def __init__(self, default, *_args, onchange=None, **_kwargs):
        self.default, self.onchange = default, onchange

    def info(self, _text):
        return self


class Options:
    def __init__(self):
        vars(self).update(data={"upcast_attn": False}, restricted_opts=set(), data_labels={})

    def __getattr__(self, name):
        try:
            return self.data[name]
        except KeyError:
            raise AttributeError(name) from None

    def __setattr__(self, name, value):
        self.data[name] = value

    def add_option(self, key, option):
        self.data.setdefault(key, option.default)
        self.data_labels[key] = option

    def set(self, key, value):
        before, self.data[key] = self.data[key], value
        try:
            self.data_labels[key].onchange()
        except Exception:
            self.data[key] = before

    def save(self, file):
        file.write_text(json.dumps(self.data))


class Shared(SimpleNamespace):
    is_loading = False

    @property
    def sd_model(self):
        """Waits for the load that the WebUI starts on a thread of its own."""
        self.is_loading = False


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


class Script:
    @property
    def name(self):
        return self.title().lower()


@contextlib.contextmanager
def input_accordion(value, label, elem_id):
    tick = gradio.Checkbox(value, label=label)
    with gradio.Accordion(label, elem_id=elem_id):
        yield tick


class EmptyRunner:
    scripts = alwayson_scripts = selectable_scripts = ()


class Processing(SimpleNamespace):
    def __init__(self, **fields):
        usual = {"prompt": "", "width": 256, "height": 256, "batch_size": 1, "scripts": None, "script_args": None}
        usual.update(before_step=lambda step: None, afterwards=lambda: None, override_settings={})
        usual.update(steps=3, sampler_name="Euler", denoising_strength=None)
        super().__init__(**{**usual, **fields}, extra_generation_params={}, comments={})

    def comment(self, text):
        self.comments[text] = 1

    def close(self):
        pass


class Vae(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layout = {"ch": 32, "out_ch": 3, "ch_mult": [1], "num_res_blocks": 1, "attn_resolutions": []}
        self.decoder = seed_parameters(Decoder(**layout, in_channels=3, resolution=32, z_channels=4))

    def decode(self, latents):
        return self.decoder(latents)


class FakeWebUI:
    def __init__(self, patch, folder):
        patch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
        self.callbacks = Callbacks()
        self.networks = module_from("networks", "fake_networks.py")
        self.attention = module_from("modules.sd_hijack_optimizations", "fake_attention.py")
        self.opts = Options()
        self.cmd_opts = SimpleNamespace(api=True, nowebui=False, api_auth=None, lowvram=False)
        vars(self.cmd_opts).update(hide_ui_dir_config=False, no_prompt_history=False)
        self.model_data = SimpleNamespace(sd_model=None)
        self.sd_unet = SimpleNamespace(current_unet=None)
        shared = Shared(opts=self.opts, cmd_opts=self.cmd_opts, OptionInfo=OptionInfo, hide_dirs={})
        vars(shared).update(loaded_hypernetworks=[], config_filename=folder / "config.json", total_tqdm=[])
        shared.state = SimpleNamespace(interrupted=False, skipped=False, begin=lambda job: None, end=lambda: None)
        devices = SimpleNamespace(dtype_unet=None, dtype_inference=None, unet_needs_upcast=False, force_fp16=False)
        devices.device = "cpu"
        self.modules = SimpleNamespace(
            call_queue=SimpleNamespace(queue_lock=threading.Lock()),
            devices=devices,
            extra_networks=SimpleNamespace(activate=self.networks.load_networks),
            paths=SimpleNamespace(data_path=str(folder), script_path=str(folder)),
            processing=SimpleNamespace(
                process_images=lambda p: self.modules.processing.process_images_inner(p),
                process_images_inner=self.process_images_inner,
                program_version=lambda: "v1.10.1",
                fix_seed=lambda p: None,
                StableDiffusionProcessingTxt2Img=Processing,
            ),
            script_callbacks=self.callbacks,
            scripts=SimpleNamespace(Script=Script, ScriptRunner=EmptyRunner, scripts_data=[]),
            sd_hijack_optimizations=self.attention,
            sd_models=SimpleNamespace(model_data=self.model_data, unload_model_weights=lambda: None),
            sd_unet=self.sd_unet,
            shared=shared,
            ui_components=SimpleNamespace(InputAccordion=input_accordion),
        )
        patch.setitem(sys.modules, "modules", self.modules)
        patch.setitem(sys.modules, "modules.hypernetworks", SimpleNamespace(hypernetwork=ModuleType("hypernetwork")))
        patch.setitem(sys.modules, "networks", self.networks)
        patch.setattr(torch.nn.Linear, "forward", self.networks.network_Linear_forward)
        patch.setattr(torch.nn.Conv2d, "forward", self.networks.network_Conv2d_forward)
        patch.setattr(CrossAttention, "forward", self.attention.split_cross_attention_forward)
        patch.setattr(sys, "path", list(sys.path))
        for name in [name for name in sys.modules if name.startswith(ADAPTER)]:
            del sys.modules[name]  # they hold the previous double

        classes = runpy.run_path(str(HERE.parents[3] / "scripts/onediff.py"))
        self.scripts = {name: classes[name]() for name in ("AlwaysOn", "OneDiff", "Positional")}
        self.session = inspect.getclosurevars(classes["Positional"].run).nonlocals["session"]
        self.default_args = [0]
        with gradio.Blocks():
            for script in self.scripts.values():
                script.args_from = len(self.default_args)
                self.default_args += [control.value for control in script.ui(False)]
                script.args_to = len(self.default_args)
        self.default_args += [True, "a later script's"]
        self.callbacks.fire("ui_settings")
        self.load_checkpoint()

    @property
    def unet(self):
        return self.model_data.sd_model.model.diffusion_model

    def load_checkpoint(self, callback=True):
        model = SimpleNamespace(diffusion_model=ldm_unet())
        self.model_data.sd_model = SimpleNamespace(model=model, first_stage_model=Vae(), is_sd1=True)
        for name, module in self.unet.named_modules():
            module.network_layer_name = name
        if callback:
            self.callbacks.fire("model_loaded", self.model_data.sd_model)

    def api(self):
        self.callbacks.fire("app_started", None, app := FastAPI())
        return TestClient(app, base_url="http://testserver/onediff/v1")

    def announce_step(self, latents, step, steps):
        params = SimpleNamespace(x=latents, total_sampling_steps=steps, denoiser=SimpleNamespace(step=step))
        self.callbacks.fire("cfg_denoiser", params)

    @torch.no_grad()
    def process_images_inner(self, p):
        assert not self.modules.shared.is_loading, "two loads would run at once"
        self.modules.extra_networks.activate(
            re.findall("<lora:(.):(.*?)>", p.prompt[0] if isinstance(p.prompt, list) else p.prompt)
        )
        generator = torch.Generator().manual_seed(0)
        latents = torch.randn(2, 4, p.height // 8, p.width // 8, generator=generator)
        text = torch.randn(2, 77, 48, generator=generator)
        for step in range(3):
            p.before_step(step)
            self.announce_step(latents, step, 20)  # as if it were stopped early
            latents = latents - 0.3 * self.unet(latents, torch.full((2,), 900.0 - 300 * step), context=text)
            self.callbacks.fire("cfg_after_cfg", SimpleNamespace())
        image = self.model_data.sd_model.first_stage_model.decode(latents[:1])
        p.afterwards()
        written = dict(p.extra_generation_params)
        result = SimpleNamespace(image=image, infotext=written, comments=list(p.comments), infotexts=[written])
        result.images = [Image.fromarray((image[0].sigmoid() * 255).byte().permute(1, 2, 0).numpy())]
        result.extra_generation_params, result.all_prompts, result.all_negative_prompts = written, [p.prompt], [""]
        result.all_seeds, result.all_subseeds = [0], [0]
        return result

    def press_generate(self, ticked=True, token="", controls=(), **fields):
        """On the page, with no script chosen. `controls` are the first ones of the panel."""
        values = [0, None, ticked, token, *controls, *self.default_args[4 + len(controls) :]]
        return self.modules.processing.process_images(self._processing(values, is_api=False, **fields))

    def _processing(self, values, **fields):
        scripts = [*self.scripts.values(), SimpleNamespace(args_to=len(self.default_args))]
        runner = SimpleNamespace(scripts=scripts, alwayson_scripts=scripts[:1], selectable_scripts=scripts[1:3])
        return Processing(scripts=runner, script_args=values, **fields)

    def generate(self, script=None, script_args=(), always_on=None, is_api=True, **fields):
        """As the API does, this splices `script_args` into the list for all scripts, whatever its length."""
        p = self._processing([0, always_on, *self.default_args[2:]], is_api=is_api, **fields)
        if script is None:
            return self.modules.processing.process_images(p)
        share = slice(self.scripts[script].args_from, self.scripts[script].args_to)
        p.script_args[share] = script_args
        return self.scripts[script].run(p, *p.script_args[share])
