"""The `inductor` engine, with the real compiler."""

import copy
import json
import random
import shutil
import signal
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch

import onediff_sd_webui as od
from helpers import (
    OUT_OF_MEMORY,
    Net,
    by_engine,
    counting,
    error,
    eventually,
    finish_builds,
    graph_entries,
    ldm_unet,
    merge_a_lora,
    net_input,
    restart,
    unet_inputs,
    workers,
)
from onediff_sd_webui.cache import machine
from onediff_sd_webui.cache.store import Store
from onediff_sd_webui.engines.builds import ATTEMPTS
from onediff_sd_webui.engines.inductor import engine as inductor
from onediff_sd_webui.engines.inductor import fused
from onediff_sd_webui.engines.registry import ENGINES

pytestmark = pytest.mark.inductor
WAIT = {"backend": "inductor", "options": {"wait": True}}


@pytest.fixture
def kernels(monkeypatch):
    """Every fused call that is made from now on."""
    made, original = [], fused.Fused.__init__
    monkeypatch.setattr(fused.Fused, "__init__", lambda self, *args: (made.append(self), original(self, *args))[1])
    return made


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    with torch.no_grad():
        by_engine(
            "inductor", od.compile(Net(), backend="inductor", options={"wait": True, "cache_dir": folder}), net_input()
        )
    return folder


@pytest.fixture
def warm(built, cache_dir):
    restart()
    shutil.copytree(built, cache_dir)
    (entry,) = [each for each in Store(cache_dir).entries() if each.about.engine == "inductor"]
    return entry


def check(engine, **how):
    net, x = Net(), net_input()
    expected = net(x)
    with counting() as moved:
        assert error(by_engine(engine, od.compile(net, **how), x), expected) < 1e-4
    return moved


def test_a_unet_follows_a_lora_and_a_restart_needs_no_compiler(kernels, monkeypatch):
    unet, inputs = ldm_unet(), unet_inputs()
    compiled = od.compile(unet.forward, **WAIT)
    plain = by_engine("inductor", compiled, *inputs)
    assert error(plain, unet(*inputs)) < 1e-4
    merge_a_lora(unet)
    with counting() as moved:
        swapped = by_engine("inductor", compiled, *inputs)
    assert error(swapped, unet(*inputs)) < 1e-4 < 1e-2 < error(swapped, plain)
    assert (moved.recordings, moved.compiles) == (0, 0)
    assert len(kernels) > 5
    assert all(each.kernel_calls and not each.plain_calls for each in kernels)

    restart()
    monkeypatch.setenv("CXX", "no-such-compiler")
    with counting() as moved:
        again = by_engine("inductor", od.compile(copy.deepcopy(unet), backend="nexfort"), *inputs)
    assert (torch.equal(again, swapped), moved.compiles, moved.cache_hits) == (True, 0, 1)


def test_replay_answers_until_the_build_is_done(monkeypatch, capsys):
    may_build, build = threading.Event(), inductor.Inductor.build
    monkeypatch.setattr(inductor.Inductor, "build", lambda *args: may_build.wait() and build(*args))
    net, x = Net(), net_input()
    expected, compiled = net(x), od.compile(net.forward, backend="inductor")
    try:
        for _ in range(3):
            assert error(by_engine("replay", compiled, x), expected) < 1e-4
    finally:
        may_build.set()
    finish_builds()
    assert error(by_engine("inductor", compiled, x), expected) < 1e-4
    assert "OneDiff: inductor, a graph: built in" in capsys.readouterr().err
    (worker,) = workers("inductor.compiler")
    session = Path(f"/proc/{worker.pid}/autogroup")
    assert worker.nice() > 0
    assert not session.exists() or "nice 10" in session.read_text()


def test_equal_blocks_share_a_kernel_and_an_entry_holds_no_weights(warm, kernels):
    check("inductor", backend="inductor")
    assert max(each.kernel_calls for each in kernels) > 1
    assert "gain" not in warm.path.read_text()
    assert len(json.loads(Store(warm.path.parent).read(warm.key))["graph"]) < 10_000


def test_a_weight_in_another_layout_is_not_misread(warm, kernels):
    net, x = Net(), net_input()
    compiled = od.compile(net.forward, backend="inductor")
    by_engine("inductor", compiled, x)
    net.blocks[1].norm.weight.data = torch.randn(64, 2)[:, 0]
    assert error(by_engine("inductor", compiled, x), net(x)) < 1e-4
    assert sum(each.plain_calls for each in kernels) == 1


@pytest.mark.parametrize("fact", ["cpu_features", "torch"])
def test_kernels_for_another_machine_are_skipped_and_stay(fact, warm, monkeypatch):
    if fact == "torch":
        monkeypatch.setattr(torch, "__version__", "9.9")
    else:
        monkeypatch.setattr(machine, "cpu_features", lambda: "sse2")
    monkeypatch.setenv("CXX", "no-such-compiler")
    check("replay", **WAIT)
    assert warm.path.exists()


def test_every_file_truncated_or_flipped_in_turn_is_built_again(warm, cache_dir, monkeypatch):
    body, chance = Store(cache_dir).read(warm.key), random.Random(0)
    monkeypatch.setattr(inductor.Inductor, "build", lambda *_: body)  # the same build, without the wait
    for path in sorted(entry.path for entry in graph_entries(cache_dir)):
        whole = path.read_bytes()
        for at in (20, *(chance.randrange(20, len(whole)) for _ in range(3)), len(whole) - 1):
            for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1 << chance.randrange(8)]) + whole[at + 1 :]):
                restart()
                path.write_bytes(damaged)
                engine = "inductor" if path == warm.path else "replay"
                assert check(engine, backend=engine, options={"wait": True}).compiles == 1
                assert path.read_bytes() == whole


def test_a_well_formed_entry_with_a_wrong_result_is_built_again(warm, cache_dir, caplog):
    store = Store(cache_dir)
    packed = json.loads(store.read(warm.key))
    for wrapper in packed["wrappers"].values():
        wrapper["glue"] += "\nright = call\ncall = lambda args: [2 * each for each in right(args)]"
    store.write(warm.key, json.dumps(packed), warm.about)
    assert check("inductor", **WAIT).compiles == 1
    assert "damaged cache entry" in caplog.text


@pytest.mark.parametrize("fault", [*OUT_OF_MEMORY, OSError(28, "No space left on device")], ids=repr)
@pytest.mark.parametrize(("owner", "name"), [(inductor.Inductor, "load"), (fused.Fused, "__call__")])
def test_a_passing_fault_while_a_build_loads_costs_no_entry(fault, owner, name, warm, monkeypatch, caplog):
    net, x = Net(), net_input()
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, mock.Mock(side_effect=fault))
        assert error(od.compile(net.forward, **WAIT)(x), net(x)) < 1e-4
    assert warm.path.exists() and "damaged" not in caplog.text
    assert check("inductor", **WAIT).compiles == 0


def test_without_a_compiler_the_cure_is_named_and_the_call_is_answered(monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    check("replay", **WAIT)
    assert "auto is used instead of inductor, because no C++ compiler was found. Install g++" in caplog.text


def test_a_worker_that_keeps_dying_is_tried_a_few_times_and_costs_no_call(cache_dir, caplog):
    ENGINES["inductor"].rest()
    net, x, killed = Net(), net_input(), []
    compiled = od.compile(net.forward, backend="inductor")
    for _ in range(ATTEMPTS):
        assert error(by_engine("replay", compiled, x), net(x)) < 1e-4
        killed.extend(eventually(lambda: [each for each in workers("inductor.compiler") if each not in killed]))
        killed[-1].send_signal(signal.SIGKILL)
    finish_builds()
    assert error(by_engine("replay", compiled, x), net(x)) < 1e-4
    assert "its worker was killed" in caplog.text
    assert (workers("inductor.compiler"), len(graph_entries(cache_dir))) == ([], 1)


def test_the_form_that_a_gpu_keeps_its_kernels_in(monkeypatch, kernels):
    monkeypatch.setattr(inductor, "keeps_modules", lambda _device: True)
    model, x = torch.nn.Sequential(torch.nn.LayerNorm(32), torch.nn.SiLU()), torch.randn(4, 32)
    for compiles in (2, 0):
        restart()
        with counting() as moved:
            assert error(by_engine("inductor", od.compile(model.forward, **WAIT), x), model(x)) < 1e-4
        assert (moved.compiles, kernels[-1].kernel_calls) == (compiles, 1)
    torch.set_flush_denormal(False)  # Inductor itself has loaded C++ here, which on a GPU it never does
