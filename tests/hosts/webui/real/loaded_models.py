"""Runs narrow models as Forge, Forge Neo or reForge loads them, in that host's own Python and without its WebUI.

    python loaded_models.py <the host's folder> <a cache folder> <a file for the results> <case> ...

A case is a model as `narrow_models.build` takes it, and then how it is loaded: "flux in fp8, offloaded, online lora".
"""

import contextlib
import dataclasses
import functools
import importlib
import json
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

FOLDER, CACHE, RESULTS = map(Path, sys.argv[1:4])
CASES, HERE = sys.argv[4:], Path(__file__).resolve().parent
IS_REFORGE = (FOLDER / "ldm_patched/modules").is_dir()
sys.argv[1:] = ["--always-cpu", "--all-in-fp32", "--attention-pytorch"]
sys.path[:1] = map(str, [HERE / "probe", HERE.parents[3] / "extensions", FOLDER])
sys.path += [str(FOLDER / "packages_3rdparty"), str(FOLDER / "modules_forge/packages")]
# The adapter imports these, and they would start the whole WebUI.
state = SimpleNamespace(interrupted=False, skipped=False)
paths = SimpleNamespace(data_path=FOLDER, script_path=FOLDER)
stand_ins = {"devices": SimpleNamespace(device="cpu"), "shared": SimpleNamespace(state=state), "paths": paths}
for name, stand_in in {**stand_ins, "sd_models": SimpleNamespace()}.items():
    sys.modules[f"modules.{name}"] = stand_in

import narrow_models  # noqa: E402
import torch  # noqa: E402

from onediff_sd_webui import stats  # noqa: E402
from onediff_sd_webui.cache.graphs import Graphs  # noqa: E402
from onediff_sd_webui.capture.vouched import PACKED  # noqa: E402
from onediff_sd_webui.hosts.webui.forks.registry import running_fork  # noqa: E402
from onediff_sd_webui.runtime.job import Settings  # noqa: E402
from onediff_sd_webui.runtime.model import CompiledModel  # noqa: E402

CPU = torch.device("cpu")


class Forge:
    """Forge Neo too."""

    build = staticmethod(narrow_models.build)

    def __init__(self):
        self.memory = importlib.import_module("backend.memory_management")
        self.lora = importlib.import_module("backend.patcher.lora")
        self.patcher = importlib.import_module("backend.patcher.base").ModelPatcher

    @contextlib.contextmanager
    def loaded(self, holder, lora, strength, how):
        patcher = self.patcher(holder, CPU, CPU)
        if strength:
            patches, _ = self.lora.load_lora(lora, keys_in(lora))
            is_online = "online lora" in how
            patcher.add_patches(filename="lora", patches=patches, strength_patch=strength, online_mode=is_online)
        loaded = self.memory.LoadedModel(patcher)
        loaded.model_load(patcher.model_size() // 2 if "offloaded" in how else -1)
        yield
        loaded.model_unload()


class ReForge:
    def __init__(self):
        importlib.import_module("ldm_patched.modules.options").enable_args_parsing()
        self.patcher = importlib.import_module("ldm_patched.modules.model_patcher").ModelPatcher

    def build(self, wish, dtype):
        from ldm_patched.ldm.modules.diffusionmodules.openaimodel import UNetModel
        from ldm_patched.modules import ops

        storage = wish.partition(" in ")[2]
        layers = {"": ops.disable_weight_init, "fp8": ops.manual_cast}.get(storage)
        layers = layers or ops.scaled_fp8_ops(override_dtype=torch.float8_e4m3fn)
        dtype = torch.float8_e4m3fn if storage == "fp8" else dtype
        model = UNetModel(32, **narrow_models.UNET, legacy=False, dtype=dtype, operations=layers)
        shapes = {key: each.shape for key, each in model.state_dict().items() if each.dim()}
        scales = {key: torch.tensor(0.75) for key in model.state_dict().keys() - shapes.keys()}
        model.load_state_dict({**narrow_models.seeded(shapes), **scales})
        return model.eval()

    @contextlib.contextmanager
    def loaded(self, holder, lora, strength, how):
        from ldm_patched.modules.lora import load_lora

        patcher = self.patcher(holder, CPU, CPU)
        if strength:
            patcher.add_patches(load_lora(lora, keys_in(lora)), strength)
        patcher.patch_model(CPU, patcher.model_size() // 2 if "offloaded" in how else 0)
        yield
        patcher.unpatch_model(CPU)


def lora_for(holder):
    shapes = {}
    for key, weight in holder.named_parameters():
        if len(weight.shape) == 2 and narrow_models.is_in_a_block(key.removeprefix("diffusion_model.")):
            layer, (outputs, inputs) = key.removesuffix(".weight"), weight.shape
            shapes.update({f"{layer}.lora_up.weight": (outputs, 4), f"{layer}.lora_down.weight": (4, inputs)})
    return narrow_models.seeded(shapes, 1)


def keys_in(lora):
    return {layer: f"{layer}.weight" for layer in {key.partition(".lora_")[0] for key in lora}}


def sample(model, name, dtype):
    """Three steps, each on new inputs."""
    results = []
    for step in range(3):
        generator = torch.Generator().manual_seed(step)
        latents, context = (torch.randn(size, generator=generator).to(dtype) for size in ((2, 4, 8, 8), (2, 8, 768)))
        options = {"cond_or_uncond": [0, 1], "sigmas": torch.tensor([3.0 - step])}
        args, kwargs = (latents, torch.full([2], 0.9 - step / 4)), {"context": context, "transformer_options": options}
        args, kwargs = narrow_models.arguments_for(name, args, kwargs)
        results.append(model(*args, **kwargs).flatten().float())
    return torch.cat(results)


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def outcome(compiled, settings, call):
    """The host's own result, and what happened in a job."""
    compiled.host.weights_may_have_changed()
    compiled.host.settle_weights(compiled.module)
    before = dataclasses.asdict(stats())
    with compiled.job(settings) as report:  # first, so that it meets the layers as the host has left them
        actual = call()
    counted = {key: each - before[key] for key, each in vars(stats()).items() if isinstance(each, int)}
    expected, called = call(), {layer for layer, cause in report.patched.items() if cause == PACKED}
    outside = {"called": sorted(called), "breaks": sorted({*report.breaks, *report.left_out} - called)}
    return expected, {**counted, **outside, "error": error(actual, expected), "notices": [*report.notices.values()]}


def decode_videos():
    """Forge Neo's video VAE, on ever more frames."""
    vae = importlib.import_module("backend.nn.wan_vae").WanVAE(base_dim=16, temporal_downsample=[False, True, True])
    vae.load_state_dict(narrow_models.seeded({key: each.shape for key, each in vae.state_dict().items()}))
    compiled, settings = CompiledModel(vae.eval().decoder, running_fork(), "VAE"), Settings(Graphs(CACHE), "replay")
    videos = (torch.randn(1, 4, frames, 8, 8) for frames in (4, 8))
    return [outcome(compiled, settings, functools.partial(vae.decode, latents))[1] for latents in videos]


def run(host, case):
    """What happened in each job. A case with a LoRA has four: with it, at another strength, without it, and with it."""
    wish, *how = case.split(", ")
    name, holder = wish.partition(" ")[0], torch.nn.Module()
    dtype = torch.bfloat16 if "bf16" in how else torch.float32
    model = holder.diffusion_model = host.build(wish, dtype)
    lora, compiled = lora_for(holder), CompiledModel(model, running_fork(), "Model")
    settings = Settings(Graphs(CACHE), "native" if "native" in how else "replay")
    jobs, earlier = [], None
    for strength in (0.5, 0.25, 0, 0.5) if "lora" in case else (0, 0):
        with host.loaded(holder, lora, strength, how):
            expected, job = outcome(compiled, settings, functools.partial(sample, model, name, dtype))
        jobs.append({**job, "change": None if earlier is None else error(earlier, expected)})
        earlier = expected
    return jobs


def main():
    host, results = ReForge() if IS_REFORGE else Forge(), {}
    for case in CASES:
        try:
            with torch.inference_mode():
                results[case] = decode_videos() if case == "video vae" else run(host, case)
        except Exception:
            results[case] = traceback.format_exc()
    RESULTS.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
