"""How the CUDA kernels are tried, kept and chosen, with the emulator for a card."""

import json
import os
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch

import cuda_emulator
import onediff_sd_webui as od
from helpers import diffusers_unet, error, op_names, recorded_unet, run_graph
from onediff_sd_webui.cache import machine
from onediff_sd_webui.cache.graphs import Graphs
from onediff_sd_webui.engines.base import Standing, Task
from onediff_sd_webui.engines.native import engine, gpu_kernels
from onediff_sd_webui.engines.program import Program
from onediff_sd_webui.graph import serialise
from onediff_sd_webui.kernels.cuda import cards, driver
from onediff_sd_webui.kernels.registry import KERNELS, LOADED

pytestmark = pytest.mark.native
CARD = torch.device("meta")  # for the engine; what is tried and loaded is on the CPU
CPU = torch.device("cpu")


@pytest.fixture
def card(emulator, monkeypatch):
    def set_faults(**faults):
        monkeypatch.setenv("FAULTS", json.dumps({name.replace("_in_", " "): how for name, how in faults.items()}))

    cuda_emulator.install(emulator, monkeypatch.setattr)
    monkeypatch.setattr(driver, "Module", cuda_emulator.Module)
    monkeypatch.setattr(cards, "is_nvidia", lambda _: True)
    monkeypatch.setattr(cards, "chip_of", lambda _: 86)
    monkeypatch.setattr(cards, "has_room", lambda *_: True)
    monkeypatch.setattr(machine, "identity", str)
    monkeypatch.setattr(gpu_kernels, "WORKER", "emulated_card")
    monkeypatch.setattr(gpu_kernels, "build", lambda _, build=gpu_kernels.build: build(CPU))
    monkeypatch.setenv(
        "PYTHONPATH",
        os.pathsep.join(
            [str(Path(cuda_emulator.__file__).parent), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        ),
    )
    monkeypatch.setenv("EMULATOR", str(emulator))
    set_faults()
    with mock.patch.dict(LOADED, clear=True):
        yield set_faults


def standing(cache_dir, native=None):
    task = Task("", CARD, False, {}, "", Graphs(cache_dir), None, model_bytes=1, offloads_weights=False)
    return (native or engine.Native("native")).standing(task)


def left_out():
    return {str(dtype)[6:]: set(LOADED[CARD, dtype].left_out) for _, dtype in LOADED}


def test_a_kernel_that_is_wrong_crashes_or_is_slower_is_left_out_alone(card, cache_dir, monkeypatch, caplog):
    card(
        joined_terms_in_float16="is wrong",
        biased_group_norm_in_bfloat16="crashes",
        summed_layer_norm_in_float32="is slow",
        biased_sum_in_float32="is level",
    )
    expected = {"float16": {"joined_terms"}, "bfloat16": {"biased_group_norm"}, "float32": {"summed_layer_norm"}}
    assert standing(cache_dir) is Standing.FAVOURITE and left_out() == expected
    assert "joined_terms in float16 (it did not give torch's result)" in caplog.text and "SIGABRT" in caplog.text

    LOADED.clear()
    monkeypatch.setattr(subprocess, "Popen", None)  # after a restart, nothing is compiled or tried
    assert standing(cache_dir) is Standing.FAVOURITE and left_out() == expected


def test_where_channels_last_loses_images_stay_in_the_hosts_layout_and_the_other_kernels_stay(card, cache_dir):
    def built(dtype, **how):
        graph, inputs, weights, eager, exact = recorded[dtype]
        text = serialise.dumps(graph).replace('"cpu"', '"cuda:0"')
        task = Task(text, gpu, False, {}, "", Graphs(cache_dir), None, 1, False, **how)
        graph = serialise.loads(native.build(task, None).replace('"cuda:0"', '"cpu"'))
        assert error(run_graph(graph, inputs, weights), exact) < max(1e-5, 1.5 * error(eager, exact))
        ours = {name for name in op_names(graph) if name in KERNELS or "channels_last" in name}
        return ours, bool(Program(graph).channels_last_weights), native.key(task)

    recorded = {dtype: recorded_unet(diffusers_unet, dtype, size=8) for dtype in (torch.float32, torch.bfloat16)}
    native, gpu = engine.Native("native"), torch.device("cuda", 0)
    *_, key_where_it_wins = built(torch.float32)
    card(channels_last_in_float32="is slow", channels_last_in_bfloat16="is level")
    assert native.load_kernels(Graphs(cache_dir), gpu) is None

    on_tokens = {"summed_layer_norm", "joined_terms"}
    ours, turns_weights, key = built(torch.float32)
    assert ours == on_tokens and not turns_weights and key != key_where_it_wins
    ours, turns_weights, key = built(torch.bfloat16)
    assert ours > {*on_tokens, "biased_group_norm", "to_channels_last"} and turns_weights
    ours, turns_weights, key_once_dropped = built(torch.bfloat16, channels_last=False)
    assert ours == on_tokens and not turns_weights and key_once_dropped != key


@pytest.mark.parametrize("when", ["before", "during"])
def test_without_vram_to_spare_no_verdict_is_kept(card, cache_dir, monkeypatch, when):
    native = engine.Native("native")
    with monkeypatch.context() as patch:
        if when == "before":
            patch.setattr(cards, "has_room", lambda *_: False)
            patch.setattr(subprocess, "Popen", None)
        card(biased_group_norm_in_float16="has no memory")
        assert standing(cache_dir, native) is Standing.NEVER
    assert not LOADED and any("1 GiB of free VRAM" in notice for notice in od.stats().notices)
    card()
    assert standing(cache_dir, native) is Standing.FAVOURITE and not any(left_out().values())


@pytest.mark.parametrize(("name", "answer"), [("is_nvidia", False), ("chip_of", 61)])
def test_another_makers_card_or_an_old_one_is_left_to_replay(card, cache_dir, monkeypatch, name, answer):
    monkeypatch.setattr(cards, name, lambda _: answer)
    assert standing(cache_dir) is Standing.NEVER and not LOADED


@pytest.mark.parametrize(
    ("name", "hip", "is_nvidia"),
    [
        ("NVIDIA GeForce RTX 3060", None, True),
        ("AMD Radeon RX 6800 [ZLUDA]", None, False),
        ("AMD Radeon", "6.2", False),
    ],
)
def test_only_real_cuda_counts_and_its_driver_is_part_of_the_key(name, hip, is_nvidia, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(driver, "version", iter([12010, 12080]).__next__)
    gpu = torch.device("cuda", 0)
    monkeypatch.setattr(machine, "gpu_facts", machine.gpu_facts.__wrapped__)  # as if each call were a new process
    assert cards.is_nvidia(gpu) is is_nvidia and (machine.identity(gpu) != machine.identity(gpu)) is is_nvidia
