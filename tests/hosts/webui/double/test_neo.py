"""Forge Neo's quantised and offloaded layers, and a transformer that calls the real comfy-kitchen."""

import importlib
import itertools
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from helpers import counting, error, seed_parameters
from onediff_sd_webui.cache.graphs import Graphs
from onediff_sd_webui.graph.nodes import Ineligible
from onediff_sd_webui.runtime.job import Settings
from onediff_sd_webui.runtime.model import CompiledModel

pytestmark = pytest.mark.skipif(not hasattr(torch.library, "custom_op"), reason="comfy-kitchen needs torch 2.4")
STEPS = 2
QUANTISED = ("qkv", "up", "down")  # `out` stays as it is, in a layer of the checkpoint's own class
WIDENED = ("plain", "fp8 storage", "mixed fp8")  # the host multiplies the others in 8 bits


def neo(name):
    return importlib.import_module(f"backend.{name}")


@pytest.fixture
def adapter(webui, monkeypatch):
    pytest.importorskip("comfy_kitchen")
    monkeypatch.syspath_prepend(Path(__file__).with_name("neo"))
    neo("memory_management")
    with torch.inference_mode():
        yield importlib.import_module("onediff_sd_webui.hosts.webui.forks.registry").running_fork()
    for name in [name for name in sys.modules if name.partition(".")[0] == "backend"]:
        del sys.modules[name]


def load(storage, offloaded):
    model, mixed = neo("nn.transformer").Transformer().requires_grad_(False), neo("operations_mixed_precision")
    seed_parameters(model)
    for block in model.blocks:
        for name, layer in list(block.named_children()):
            if storage == "fp8 storage":
                layer.to(torch.float8_e4m3fn).parameters_manual_cast = True
            elif storage == "early int8" and name in QUANTISED:
                setattr(block, name, neo("operations_int8").Linear(layer))
            elif storage.startswith("mixed") and isinstance(layer, nn.Linear):
                layout = (mixed.INT8 if "int8" in storage else mixed.FP8) if name in QUANTISED else None
                setattr(block, name, mixed.Linear(layer, layout, full_precision_mm=storage == "mixed fp8"))
    for layer in model.blocks[1:].modules() if offloaded else ():
        if hasattr(layer, "parameters_manual_cast"):
            layer.prev_parameters_manual_cast, layer.parameters_manual_cast = layer.parameters_manual_cast, True
    return model


def set_lora(model, strength):
    generator = torch.Generator().manual_seed(1)
    for layer in (getattr(block, name) for block in model.blocks for name in (*QUANTISED, "out")):
        outputs, inputs = layer.weight.shape
        down, up = torch.randn(4, inputs, generator=generator) / 8, torch.randn(outputs, 4, generator=generator)
        if hasattr(layer, "lora_patches"):
            layer.lora_patches = [(down, up * strength)] if strength else []
        else:
            layer.weight_function = [lambda weight, change=strength * up @ down: weight + change] if strength else []


def sample(model, before_step=lambda step: None):
    """The results, and the host's fetches and releases in the last step."""
    events, results = neo("memory_management").events, []
    for step in range(STEPS):
        before_step(step)
        events.clear()
        latents = torch.randn(1, 24, 8, generator=torch.Generator().manual_seed(step))
        results.append(model(latents, torch.tensor([1 - step / STEPS]), {"sigmas": torch.tensor([step])}))
    return torch.cat(results), list(events)


def compare(compiled, settings, tolerance=1e-5, **how):
    """One job against the host's own. Gives the host's result, the job's report and the counters."""
    compiled.host.weights_may_have_changed()
    with counting() as moved, compiled.job(settings) as report:
        actual, our_events = sample(compiled.module, **how)
    expected, events = sample(compiled.module, **how)
    assert error(actual, expected) < tolerance
    assert our_events == events
    assert (moved.eager_calls, report.left_out) == (0, {}), report.notices
    assert report.sped_up >= {f"Model.blocks.{index}" for index in range(len(compiled.module.blocks))}
    assert report.breaks == report.patched.keys()
    return expected, report, moved


@pytest.fixture
def settings(cache_dir):
    return Settings(Graphs(cache_dir), "replay")


@pytest.mark.parametrize("offloaded", [False, True], ids=["resident", "offloaded"])
@pytest.mark.parametrize("storage", [*WIDENED, "mixed fp8 matmul", "mixed int8", "early int8"])
def test_each_block_is_one_graph_and_no_lora_is_lost(storage, offloaded, adapter, settings):
    compiled, earlier = CompiledModel(load(storage, offloaded), adapter, "Model"), None
    tolerance = 1e-5 if storage in WIDENED else 1e-2  # rounding to 8 bits magnifies a difference in the last bit
    for strength in (0, 0.1, 0.2, 0):
        set_lora(compiled.module, strength)
        expected, report, moved = compare(compiled, settings, tolerance)
        assert earlier is None or error(earlier, expected) > 10 * tolerance
        assert {name.rpartition(".")[2] for name in report.patched} == set(() if storage in WIDENED else QUANTISED)
        assert strength != 0.2 or moved.compiles == 0
        assert bool(neo("memory_management").events) == offloaded
        earlier = expected


def test_a_lora_whose_strength_follows_a_schedule_is_recorded_once(adapter, settings):
    compiled = CompiledModel(model := load("mixed fp8", offloaded=False), adapter, "Model")
    steady, _, first = compare(compiled, settings, before_step=lambda _: set_lora(model, 0.1))
    rising, _, second = compare(compiled, settings, before_step=lambda step: set_lora(model, 0.1 + step))
    assert (first.recordings > 0, second.recordings, error(rising, steady) > 0.1) == (True, 0, True)


def test_each_new_reference_image_is_followed(adapter, settings):
    compiled, results = CompiledModel(load("plain", offloaded=False), adapter, "Model"), []
    for count in (0, 1, 1, 2, 0):
        neo("args").dynamic_args.ref_latents = [torch.randn(1, 24, 128) for _ in range(count)]
        results.append(compare(compiled, settings)[0])
    assert min(error(*pair) for pair in itertools.pairwise(results)) > 0.01


class Norm(nn.Module):
    """As the norms of Forge's Flux, which convert their parameter on their first call."""

    def __init__(self, scale):
        super().__init__()
        self.scale = nn.Parameter(scale, False)

    def forward(self, x):
        self.scale = tensor2parameter(self.scale.to(x.dtype))
        return x * self.scale


def tensor2parameter(tensor):
    return nn.Parameter(tensor, False)


def test_only_exact_conversions_are_made_before_the_first_step(adapter):
    in_fp8, finer = torch.tensor([0.3, 5]).to(torch.float8_e4m3fn), torch.tensor([0.3, 5])
    model = nn.Sequential(Norm(in_fp8), Norm(finer), nn.Linear(2, 2).to(torch.float8_e4m3fn))
    model.computation_dtype = torch.bfloat16
    adapter.settle_weights(model)
    assert [each.dtype for each in model.parameters()][:3] == [torch.bfloat16, torch.float32, torch.float8_e4m3fn]
    assert torch.equal(model[0].scale.float(), in_fp8.float())


@pytest.mark.parametrize(
    ("file", "kept", "words"),
    [
        ("backend.nn.svdq", {}, "Nunchaku"),
        ("backend.nn.flux", {"_torch_compile_config": ("dynamic",)}, "torch.compile is on"),
        ("backend.nn.flux", {"_orig_apply_model": print}, "torch.compile is on"),
        ("an_extension.model", {}, "not one of the WebUI's own"),
    ],
)
def test_a_model_that_others_run_is_left_untouched(file, kept, words, adapter, webui):
    wrapper = SimpleNamespace(diffusion_model=type("Model", (nn.Module,), {"__module__": file})(), **kept)
    patchers = SimpleNamespace(unet=SimpleNamespace(model=wrapper))
    webui.modules.sd_models.model_data.sd_model = SimpleNamespace(forge_objects=patchers)
    with pytest.raises(Ineligible, match=words):
        adapter.unet()


def test_the_host_is_told_of_our_memory_only_through_the_function_that_we_know(adapter):
    manager = neo("memory_management")
    manager.get_free_memory = lambda dev=None, torch_free_too=False: (9, 5) if torch_free_too else 9
    with adapter.told_of_memory(lambda: 2):
        assert (manager.get_free_memory("cuda"), manager.get_free_memory("cpu")) == (7, 9)
    manager.get_free_memory = lambda dev=None, use_cache=False: "a fork's own answer"
    with adapter.told_of_memory(lambda: 2):
        assert manager.get_free_memory("cuda", use_cache=True) == "a fork's own answer"
