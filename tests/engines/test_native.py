"""The engine that builds, keeps and runs the C++ kernels."""

import json
import shutil
from unittest import mock

import pytest
import torch

import handicaps
import onediff_sd_webui as od
from helpers import (
    Net,
    by_engine,
    counting,
    diffusers_unet,
    error,
    ldm_unet,
    merge_a_lora,
    net_input,
    report_of,
    restart,
    sdxl_layout,
    unet_inputs,
)
from onediff_sd_webui.cache import machine, measurements
from onediff_sd_webui.cache.store import Store
from onediff_sd_webui.engines.native import cpu_kernels
from onediff_sd_webui.engines.native import engine as native
from onediff_sd_webui.engines.registry import ENGINES
from onediff_sd_webui.kernels.declared.convolution import native_conv
from onediff_sd_webui.kernels.registry import LOADED

pytestmark = pytest.mark.native


@pytest.mark.parametrize("make", [diffusers_unet, ldm_unet, sdxl_layout])
def test_a_unet_matches_eager_and_follows_a_lora_with_no_copy_of_a_weight(make):
    unet = make()
    compiled = od.compile(unet.forward, backend="native")
    latents, timestep, text = unet_inputs(20, 28)
    inputs = (latents, timestep, [text, text], torch.randn(2, 24)) if make is sdxl_layout else (latents, timestep, text)
    results = []
    with counting() as moved:
        for _ in range(3):
            actual, expected = (
                getattr(x, "sample", x) for x in (by_engine("native", compiled, *inputs), unet(*inputs))
            )
            assert error(actual, expected) < 2e-5
            results.append(actual)
            merge_a_lora(unet)
    assert error(results[1], results[2]) > 0.01
    assert (moved.recordings, moved.compiles) == (1, 1)
    assert all(each.inputs for each in compiled.executables[0].runner.program.derived)


@pytest.fixture
def new_process(monkeypatch):
    def forget():
        restart()
        monkeypatch.setattr(ENGINES, "loaded", {})
        LOADED.clear()

    with mock.patch.dict(LOADED):
        yield forget


def kernels_entry(cache_dir):
    return next(entry for entry in Store(cache_dir).entries() if entry.about.subject.part == "Kernels")


def test_after_a_restart_it_needs_no_compiler_and_gives_the_same_bits(new_process, request):
    net, x = Net(), net_input()
    cold = by_engine("native", od.compile(net.forward, backend="native"), x)
    new_process()
    request.getfixturevalue("no_compiler")
    with counting() as moved:
        assert torch.equal(by_engine("native", od.compile(net.forward, backend="native"), x), cold)
    assert (moved.compiles, moved.cache_hits) == (0, 1)


def test_a_library_that_does_not_load_is_built_again(new_process, cache_dir):
    net, x = Net(), net_input()
    by_engine("native", od.compile(net.forward, backend="native"), x)
    entry, broken = kernels_entry(cache_dir), json.dumps({"library": "AAAA", "verdicts": {}})
    Store(cache_dir).write(entry.key, broken, entry.about)
    new_process()
    by_engine("native", od.compile(net.forward, backend="native"), x)
    assert Store(cache_dir).read(entry.key) != broken


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [
        ("no-such-compiler", "no C++ compiler was found"),
        pytest.param("false", "compiler failed", marks=pytest.mark.skipif(not shutil.which("false"), reason="Windows")),
    ],
)
def test_without_a_working_compiler_replay_answers_and_says_why(
    compiler, cause, new_process, no_compiler, monkeypatch, caplog
):
    new_process()
    monkeypatch.setenv("CXX", compiler)
    net, x = Net(), net_input()
    assert error(by_engine("replay", od.compile(net.forward, backend="native"), x), net(x)) < 1e-4
    assert cause in caplog.text


def test_a_kernel_that_gives_another_result_is_not_used(monkeypatch, caplog):
    monkeypatch.setattr(native_conv, "function", lambda *args, real=native_conv.function: 1.01 * real(*args))
    net, x = Net(), net_input()
    assert error(by_engine("replay", od.compile(net.forward, backend="native"), x), net(x)) < 1e-4
    assert "differed from eager's" in caplog.text


@pytest.mark.parametrize(
    ("smallest_model", "dtype", "instructions", "engine"),
    [
        (0, torch.float32, "", "native"),
        (0, torch.bfloat16, "_bf16", "replay"),
        (0, torch.bfloat16, "_fp16", "native"),
        (native.SMALLEST_MODEL_FOR_AUTO, torch.float32, "", "replay"),
    ],
)
def test_auto_takes_the_kernels_by_fixed_rules(smallest_model, dtype, instructions, engine, monkeypatch):
    features = [each for each in machine.cpu_features().split() if not each.endswith("16")]
    monkeypatch.setattr(machine, "cpu_features", lambda: " ".join([*features, f"avx512{instructions}"]))
    monkeypatch.setattr(measurements, "timed", timed := mock.Mock(return_value=(None, 1.0)))
    monkeypatch.setattr(native, "SMALLEST_MODEL_FOR_AUTO", smallest_model)
    net, x = Net().to(dtype), net_input().to(dtype)
    for compiles in (1, 0):
        with counting() as moved:
            assert error(by_engine(engine, od.compile(net.forward), x), net(x)) < (1e-4 if dtype.itemsize > 2 else 0.05)
        assert (moved.compiles, timed.call_count) == (compiles, 0)


def test_the_comparison_on_the_kernels_draws_none_of_the_hosts_random_numbers(cache_dir):
    net, x = Net(), net_input()
    before = torch.get_rng_state()
    with handicaps.at_any_size(), handicaps.losing():
        compiled = od.compile(net, options={"wait": True})
        compiled(x)
    assert report_of(compiled).engines == {"native"}
    assert torch.equal(torch.get_rng_state(), before)
    assert "auto" in {entry.about.engine for entry in Store(cache_dir).entries()}


@pytest.mark.parametrize("fault", [MemoryError(), OSError("failed to map segment from shared object")])
def test_a_passing_fault_while_the_kernels_load_costs_no_entry(fault, new_process, cache_dir, monkeypatch, request):
    net, x = Net(), net_input()
    by_engine("native", od.compile(net.forward, backend="native"), x)
    new_process()
    request.getfixturevalue("no_compiler")
    with monkeypatch.context() as patch:
        patch.setattr(cpu_kernels, "open_library", mock.Mock(side_effect=fault))
        assert error(od.compile(net.forward, backend="native")(x), net(x)) < 1e-4
    by_engine("native", od.compile(net.forward, backend="native"), x)
