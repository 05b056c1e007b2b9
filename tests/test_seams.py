"""An engine, a mode and a host that live outside the package, and are used with no edit to it."""

import pytest
import torch
from fake_webui import FakeWebUI
from torch import nn

import onediff_sd_webui as od
from helpers import Net, by_engine, by_graph, counting, error, finish_builds, graph_entries, net_input, report_of
from onediff_sd_webui.cache.graphs import Graphs
from onediff_sd_webui.capture.host import Host
from onediff_sd_webui.cli.main import _parser
from onediff_sd_webui.engines.base import Engine, Standing
from onediff_sd_webui.engines.diagnosis import Finding
from onediff_sd_webui.engines.registry import ENGINES
from onediff_sd_webui.graph.nodes import LATENTS, TIMESTEP, Ineligible, calls, input_for, replace, spec
from onediff_sd_webui.graph.ops import Kind, define
from onediff_sd_webui.modes.base import Mode, Plan
from onediff_sd_webui.modes.registry import MODES
from onediff_sd_webui.runtime.job import Settings
from onediff_sd_webui.runtime.model import CompiledModel

kernel_calls = []


@define(Kind.POINTWISE)
def toy_silu(x):
    kernel_calls.append(x.shape)
    return x * x.sigmoid()


@define(Kind.POINTWISE)
def rough_silu(x):
    return x * x.sigmoid().half().float()


def in_place_of_silu(op):
    return lambda graph: [replace(node, op, *node.args) for node in calls(graph, "silu")]


class ToyEngine(Engine):
    def own_passes(self, task):
        return [in_place_of_silu(toy_silu)]


class ToyMode(Mode):
    title, noun, infotext_key = "Rough", "rough arithmetic", "OneDiff rough"

    def plan(self, graph, level, is_block, measurements):
        self.timestep = input_for(graph, TIMESTEP)
        if not any(calls(graph, "silu")):
            raise Ineligible("the model has no SiLU")
        return Plan(in_place_of_silu(rough_silu), tolerance=1e-2)


class ToyHost(Host):
    gain_version = 0

    def __init__(self):
        self.parameters = {LATENTS: ["canvas"], TIMESTEP: ["tick"]}

    def token(self):
        return self.gain_version


@pytest.fixture(autouse=True)
def toys(monkeypatch):
    for registry, name, kind in ((ENGINES, "toy", ToyEngine), (MODES, "rough", ToyMode)):
        for table in ("_homes", "loaded"):
            monkeypatch.setattr(registry, table, dict(getattr(registry, table)))
        registry.add(name, f"{__name__}:{kind.__name__}")
    kernel_calls.clear()


def test_an_engine_is_verified_cached_and_run(cache_dir):
    net, x = Net(), net_input()
    for expected in [(1, 0), (0, 1)]:
        with counting() as moved:
            assert error(by_engine("toy", od.compile(net.forward, backend="toy"), x), net(x)) < 1e-4
        assert (moved.compiles, moved.cache_hits) == expected
    assert (len(kernel_calls), [entry.about.engine for entry in graph_entries(cache_dir)]) == (6, ["toy"])


@pytest.mark.parametrize(("standing", "engine"), [(Standing.NEVER, "replay"), (Standing.FAVOURITE, "toy")])
def test_auto_uses_an_engine_only_as_far_as_it_allows(standing, engine, monkeypatch):
    monkeypatch.setattr(ToyEngine, "standing", lambda *_: standing)
    by_engine(engine, od.compile(Net()), net_input())


def test_a_slow_engine_builds_in_the_background(monkeypatch):
    monkeypatch.setattr(ToyEngine, "is_slow", True)
    compiled = od.compile(Net(), backend="toy")
    by_graph(compiled, net_input())
    finish_builds()
    by_engine("toy", compiled, net_input())


def test_an_engine_that_cannot_run_says_why(monkeypatch, caplog):
    monkeypatch.setattr(ToyEngine, "why_not", lambda *_: Finding("it is asleep", "Wake it"))
    by_engine("replay", od.compile(Net(), backend="toy"), net_input())
    assert "auto is used instead of toy, because it is asleep. Wake it" in caplog.text


def test_a_mode_is_an_option_and_a_flag(caplog):
    net, x = Net(), net_input()
    compiled = od.compile(net.forward, options={"rough": True})
    assert 1e-5 < error(by_graph(compiled, x), net(x)) < 1e-2 and report_of(compiled).modes == {"rough": True}
    assert error(by_graph(od.compile(net.forward), x), net(x)) < 1e-5  # not the mode's cache entry
    by_graph(plain := od.compile(torch.sin, options={"rough": True}), x)
    assert report_of(plain).modes == {} and "rough arithmetic is off because the model has no SiLU" in caplog.text
    with pytest.raises(ValueError, match="rough must be true or false"):
        od.compile(net, options={"rough": 1})
    flags = _parser().parse_args(["generate", "--model", "m", "--rough", "--backend", "toy"])
    assert (flags.rough, flags.backend) == (True, "toy")


def test_both_reach_the_webuis_api_panel_and_infotext(monkeypatch, tmp_path):
    webui, small = FakeWebUI(monkeypatch, tmp_path), {"width": 64, "height": 64}
    infotext = webui.generate("OneDiff", [{"backend": "toy", "rough": True}], **small).infotext
    assert infotext == {"OneDiff": "toy", "OneDiff engine": "toy", "OneDiff rough": True}
    controls, pasted = zip(*webui.scripts["OneDiff"].infotext_fields, strict=True)
    assert controls[-1].label == "Rough (approximate)"
    assert webui.generate("OneDiff", [each(infotext) for each in pasted], is_api=False, **small).infotext == infotext


class Painter(nn.Module):
    def forward(self, tick, canvas):
        return nn.functional.silu(canvas * tick)


def test_a_host_runs_jobs_names_the_roles_and_leaves_no_trace(cache_dir):
    host, painter, inputs = ToyHost(), Painter(), (torch.ones(1), torch.randn(3))
    model = CompiledModel(painter, host)
    with model.job(Settings(graphs := Graphs(cache_dir), "toy")) as report, counting() as moved:
        for host.gain_version in (0, 0, 1):
            assert error(by_graph(painter, *inputs), Painter()(*inputs)) < 1e-6
    assert (report.engines, report.modes, moved.recordings, "forward" in vars(painter)) == ({"toy"}, {}, 2, False)
    with model.job(Settings(graphs, modes={"rough": True})) as report:
        by_graph(painter, *inputs)
    assert (report.engines, report.modes, spec(MODES["rough"].timestep).shape) == ({"replay"}, {"rough": True}, (1,))
