"""int8: which layers it takes, how near it stays, and when it stays off."""

import copy

import peft
import pytest
import torch
from torch import nn
from torch.nn import functional

import onediff_sd_webui as od
from helpers import (
    by_engine,
    by_graph,
    counting,
    error,
    ldm_unet,
    merge_a_lora,
    python,
    record,
    report_of,
    restart,
)
from onediff_sd_webui.cache.graphs import Graphs
from onediff_sd_webui.graph.nodes import Ineligible, spec
from onediff_sd_webui.hosts.python.host import PythonHost
from onediff_sd_webui.kernels import int8_matmul as matmul
from onediff_sd_webui.kernels.cuda import cards
from onediff_sd_webui.modes import presets
from onediff_sd_webui.modes.fast_math import trial as fast_trial
from onediff_sd_webui.modes.int8 import layers, mode
from onediff_sd_webui.modes.int8 import trial as int8_trial
from onediff_sd_webui.runtime.job import Settings
from onediff_sd_webui.runtime.model import CompiledModel

INT8 = {"int8": True}
on_both_engines = pytest.mark.parametrize("backend", ["replay", pytest.param("native", marks=pytest.mark.native)])


@pytest.fixture(autouse=True)
def any_gain_will_do(monkeypatch):
    """Or a busy machine would decide."""
    monkeypatch.setattr(int8_trial, "LEAST_GAIN", 0)
    monkeypatch.setattr(int8_trial, "_ON_A_CPU", (64, 256, 256))
    monkeypatch.setattr(layers, "ON_ONEDNN", layers.IN_CPP)


def wide_unet():
    return ldm_unet(model_channels=32, channel_mult=[1, 8], context_dim=256)


def inputs():
    return torch.randn(1, 4, 16, 16).repeat(2, 1, 1, 1), torch.full((2,), 500.0), torch.randn(2, 77, 256)


def derived_from_weights(model):
    programs = (each.runner.program for each in model._onediff.executables(whole=True))
    return [each.op.name for program in programs for each in program.derived if not each.inputs]


@on_both_engines
def test_it_is_near_eager_and_follows_a_lora_with_no_compile_and_no_copy(backend):
    plain, given = wide_unet(), inputs()
    unet = od.compile(copy.deepcopy(plain), backend=backend, options=INT8)
    before = by_engine(backend, unet, *given)
    assert 1e-4 < error(before, plain(*given)) < 0.03 and torch.equal(by_graph(unet, *given), before)
    assert report_of(unet).modes == INT8 and not any("int8" in each for each in derived_from_weights(unet))
    for each in (unet, plain):
        torch.manual_seed(1)
        merge_a_lora(each.middle_block[1].transformer_blocks[0].ff)
    with counting() as moved:
        after = by_engine(backend, unet, *given)
    assert (moved.recordings, moved.compiles) == (0, 0)
    assert error(after, plain(*given)) < error(before, plain(*given)) / 2
    assert error(by_graph(od.compile(unet, backend=backend), *given), plain(*given)) < 1e-5  # not int8's cache entry


@on_both_engines
@pytest.mark.parametrize("stored", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_narrow_weight_gives_the_bits_of_its_wide_copy(backend, stored):
    x, weight = torch.randn(64, 320), torch.randn(256, 320).to(stored)
    narrow, wide = (
        od.compile(lambda x, each=each: functional.linear(x, each.float()), backend=backend, options=INT8)
        for each in (weight, weight.float())
    )
    assert torch.equal(by_graph(narrow, x), by_graph(wide, x)) and report_of(narrow).modes == INT8
    assert "cast" not in {op.name for op in narrow.executables[0].runner.program.body.ops}


def test_it_reaches_a_layer_under_a_peft_lora():
    net, x = od.compile(nn.Sequential(nn.Linear(256, 512)), options=INT8), torch.randn(1, 64, 256)
    before = by_graph(net, x)
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0"], init_lora_weights=False), net)
    after = by_graph(net.eval(), x)
    assert 1e-3 < error(after, od.restore(net)(x)) < 0.03 < error(after, before)


def test_the_layers_of_the_text_and_the_timestep_stay_in_floating_point():
    unet = ldm_unet(model_channels=64, channel_mult=[1, 4], context_dim=256)
    given = torch.randn(64, 4, 4, 4), torch.rand(64), torch.randn(64, 7, 256)
    graph, _, _ = record(unet, given, list(unet.parameters()))
    chosen = layers.layers_for_int8(graph, "linear", layers.IN_CPP)
    assert {spec(layer).shape[:2] for layer in chosen} == {(64, 4)}
    assert len(chosen) == 4 * 8  # transformers, and the layers of each that read the image


@on_both_engines
@pytest.mark.parametrize(("tokens", "width"), [(63, 256), (64, 192), (64, 288)])
def test_a_layer_that_does_not_suit_stays_exact_and_it_says_so(backend, tokens, width, caplog):
    net, x = nn.Sequential(nn.Linear(width, 512)), torch.randn(tokens, width)
    expected = net(x)
    assert error(by_graph(od.compile(net, backend=backend, options=INT8), x), expected) < 1e-5
    assert report_of(net).modes == {} and caplog.text.count("int8 is off because no layer suits it") == 1


def test_it_is_not_named_where_this_engine_left_it_nothing(monkeypatch, caplog):
    monkeypatch.setattr(layers, "ON_ONEDNN", layers.Limits(65, 256))
    net = od.compile(nn.Sequential(nn.Linear(256, 256)), backend="replay", options=INT8)
    by_graph(net, torch.randn(64, 256))
    assert report_of(net).modes == {} and "int8 is off because no layer suits it" in caplog.text


def test_with_the_step_cache():
    unet = od.compile(wide_unet(), options={**INT8, "step_cache": "light"})
    latents, timestep, text = inputs()
    full, shallow = (by_graph(unet, latents, timestep - step, text) for step in range(2))
    assert 0 < error(shallow, full) < 0.1 and report_of(unet).modes == {**INT8, "step_cache": "light"}


def test_without_vnni_no_sum_overflows_on_onednn():
    code = """
        import torch
        from onediff_sd_webui.kernels import int8_matmul as matmul
        largest = matmul.largest_weight(torch.device("cpu"))
        sums = matmul.int8_matmul(*(torch.full((64, 512), each, dtype=torch.int8) for each in (127, largest)))
        print(largest, *(sums / 127 / largest).unique().tolist())
    """
    assert python(code, env={"ONEDNN_MAX_CPU_ISA": "AVX2"}).communicate()[0].split() == ["63", "512.0"]


@pytest.mark.parametrize(
    ("is_nvidia", "engine", "cause"),
    [
        (False, "native", "only on a CPU or an NVIDIA card"),
        *((True, x, "needs the kernels") for x in ("replay", "native")),
    ],
)
def test_on_a_card_it_needs_its_kernels(is_nvidia, engine, cause, monkeypatch):
    monkeypatch.setattr(cards, "is_nvidia", lambda _: is_nvidia)
    monkeypatch.setattr(int8_trial.machine, "identity", str)
    with pytest.raises(Ineligible, match=cause):
        int8_trial.refuse_without_gain(torch.device("cuda", 7), torch.float16, None, engine)


def no_kernels(*_):
    raise RuntimeError("no such kernel\nand a long explanation")


@pytest.mark.parametrize(
    ("backend", "owner", "name", "value", "cause"),
    [
        ("replay", int8_trial, "LEAST_GAIN", 1e9, "it would gain nothing on this device"),
        pytest.param("native", int8_trial, "LEAST_GAIN", 1e9, "it would gain nothing", marks=pytest.mark.native),
        ("replay", matmul, "_on_onednn", no_kernels, "its kernels do not work on this processor (no such kernel)"),
        ("replay", mode, "TOLERANCE", 1e-5, "its graph's result differed from eager's"),
    ],
)
def test_it_stays_off_and_says_why_once(backend, owner, name, value, cause, monkeypatch):
    monkeypatch.setattr(owner, name, value)
    unet, given = wide_unet(), inputs()
    expected = unet(*given)
    assert error(by_engine(backend, od.compile(unet, backend=backend, options=INT8), *given), expected) < 1e-5
    (notice,) = report_of(unet).notices.values()
    assert notice.startswith(f"int8 is off because {cause}") and report_of(unet).modes == {}


@pytest.mark.native
def test_a_wrong_result_on_the_only_engine_that_can_run_it_is_named_as_the_cause(monkeypatch):
    def as_on_a_card(_device, _dtype, _measurements, engine, rival):
        if engine == "replay":
            raise Ineligible("it needs native")

    monkeypatch.setattr(int8_trial, "refuse_without_gain", as_on_a_card)
    monkeypatch.setattr(mode, "TOLERANCE", 1e-5)
    net = od.compile(nn.Sequential(nn.Linear(256, 256)), backend="native", options=INT8)
    by_engine("native", net, torch.randn(64, 256))
    (notice,) = report_of(net).notices.values()
    assert notice.startswith("int8 is off because its graph's result differed from eager's")


def test_a_restart_times_nothing_and_gives_the_same_bits(monkeypatch, caplog):
    unet, given = wide_unet(), inputs()
    first = by_graph(od.compile(unet, options=INT8), *given)
    restart()
    monkeypatch.setattr(int8_trial, "_ways_on_a_cpu", no_kernels)
    with counting() as moved:
        assert torch.equal(by_graph(od.compile(unet, backend="inductor", options=INT8), *given), first)
    assert moved.compiles == 0 and "int8 runs only on replay and native" in caplog.text


@pytest.mark.parametrize(
    ("preset", "given", "steps", "levels", "alternatives"),
    [
        ("same", {"step_cache": "balanced"}, 4, "step_cache", ""),
        ("faster", {}, 10, "step_cache", ""),
        ("faster", {}, None, "step_cache", ""),
        ("faster", {}, 9, "step_cache fast_math int8", "fast_math int8"),
        ("faster", {"fast_math": False}, 4, "step_cache int8", "int8"),
        ("faster", {"int8": True}, 4, "step_cache int8", ""),
        ("fastest", {}, 4, "step_cache int8 fast_math", ""),
        ("fastest", {"step_cache": "off", "int8": False}, 20, "fast_math", ""),
    ],
)
def test_what_each_preset_turns_on(preset, given, steps, levels, alternatives):
    chosen = presets.modes_for(preset, given, steps)
    assert (" ".join(chosen.levels), " ".join(chosen.alternatives)) == (levels, alternatives)


@pytest.mark.parametrize(
    ("gaining", "ran", "notices"),
    [
        ({"fast_math", "int8"}, ["fast_math"], []),
        ({"int8"}, ["int8"], []),
        (set(), [], ["int8 is off because it would gain nothing"]),
    ],
)
def test_of_alternatives_only_the_gentlest_that_gains_runs(gaining, ran, notices, monkeypatch, cache_dir):
    def kinds_that_gain(*_):
        if "fast_math" not in gaining:
            raise Ineligible("it would gain nothing")
        return ("products",)

    monkeypatch.setattr(fast_trial, "kinds_that_gain", kinds_that_gain)
    monkeypatch.setattr(int8_trial, "LEAST_GAIN", 0 if "int8" in gaining else 1e9)
    net, x, both = nn.Sequential(nn.Linear(256, 256)), torch.randn(64, 256), ("fast_math", "int8")
    settings = Settings(Graphs(cache_dir), modes=dict.fromkeys(both, True), alternatives=both)
    with CompiledModel(net, PythonHost()).job(settings) as report:
        result = by_graph(net, x)
    assert (error(result, net(x)) > 1e-4, list(report.modes)) == (bool(ran), ran)
    assert [each.partition(" on this")[0] for each in report.notices.values()] == notices


def test_fast_math_is_not_named_where_int8_took_every_layer(monkeypatch, caplog):
    monkeypatch.setattr(fast_trial, "kinds_that_gain", lambda *_: ("products",))
    net = od.compile(nn.Sequential(nn.Linear(256, 256)), options={"fast_math": True, **INT8})
    by_graph(net, torch.randn(64, 256))
    assert report_of(net).modes == INT8 and "fast math is off because no layer suits it" in caplog.text
