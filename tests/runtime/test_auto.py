"""What `auto` chooses. The times are given to it, so that the machine's load decides nothing."""

import itertools
import os
from types import SimpleNamespace

import pytest
import torch

import onediff_sd_webui as od
from helpers import Net, by_engine, by_graph, counting, error, net_input, python, report_of, restart
from onediff_sd_webui.cache import measurements
from onediff_sd_webui.cache.about import About
from onediff_sd_webui.cache.measurements import _processor_seconds_of_others
from onediff_sd_webui.engines.base import Engine, Standing
from onediff_sd_webui.engines.native import engine as native
from onediff_sd_webui.engines.registry import ENGINES
from onediff_sd_webui.runtime.executable import Executable

WAIT = {"wait": True}


class Rival(Engine):
    def standing(self, task):
        return Standing.RIVAL


@pytest.fixture
def seconds(monkeypatch):
    """By engine: a time, or an iterator of times. Its key "timed" lists the engines that were timed."""
    table, ran, call = {"eager": 1.0, "replay": 1.0, "timed": []}, [], Executable.outputs

    def timed(work, _devices):
        ran[:] = ["eager"]
        result, given = work(), table[ran[-1]]
        table["timed"].append(ran[-1])
        return result, given if isinstance(given, (int, float)) else next(given)

    monkeypatch.setattr(Executable, "outputs", lambda self, *args: ran.append(self.engine) or call(self, *args))
    monkeypatch.setattr(measurements, "timed", timed)
    return table


@pytest.fixture
def rival(monkeypatch):
    monkeypatch.setattr(ENGINES, "_homes", {**ENGINES._homes, "rival": f"{__name__}:Rival"})
    monkeypatch.setattr(ENGINES, "loaded", {**ENGINES.loaded, "rival": Rival("rival")})


def engine_of_the_tenth_call(**how):
    net, x = Net(), net_input()
    compiled = od.compile(net.forward, **how)
    for _ in range(10):
        report_of(compiled).engines.clear()
        assert error(by_graph(compiled, x), net(x)) < 1e-4
    (engine,) = report_of(compiled).engines
    return engine


def test_an_ordinary_job_runs_no_call_only_to_time_it(seconds, rival):
    seconds["rival"] = 0.1
    with counting() as moved:
        assert (engine_of_the_tenth_call(), seconds["timed"]) == ("replay", [])
    assert moved.extra_calls == 1


@pytest.mark.parametrize(("time_of_rival", "winner"), [(0.95, "replay"), (0.5, "rival")])
def test_a_job_that_waits_times_the_rivals_and_a_clear_gain_is_remembered(time_of_rival, winner, seconds, rival):
    seconds["rival"] = time_of_rival
    assert engine_of_the_tenth_call(options=WAIT) == winner
    assert seconds["timed"][:6] == ["replay", "rival"] * 3
    restart()
    seconds["timed"].clear()
    assert (engine_of_the_tenth_call(), seconds["timed"]) == (winner, [])


@pytest.mark.native
def test_native_does_not_lose_a_race_that_it_could_not_enter(seconds, rival, monkeypatch):
    seconds["rival"] = 2.0
    assert engine_of_the_tenth_call(options=WAIT) == "replay"
    monkeypatch.setattr(native, "SMALLEST_MODEL_FOR_AUTO", 0)
    assert engine_of_the_tenth_call() == "native"


@pytest.mark.parametrize(("seconds_of_a_call", "rounds"), [(0.01, 9), (0.2, 8), (5, 3)])
def test_a_race_goes_on_for_three_seconds_within_its_limits_on_rounds(seconds_of_a_call, rounds, monkeypatch):
    calls = []
    monkeypatch.setattr(measurements, "time", SimpleNamespace(perf_counter=lambda: seconds_of_a_call * len(calls)))
    contenders = {name: lambda name=name: calls.append(name) for name in "ab"}
    taken = measurements.Measurements(lambda _: None, lambda *_: None)
    taken.take("key", About(), contenders, torch.device("cpu"), lambda _: "a")
    assert calls == ["a", "b"] * rounds


@pytest.mark.parametrize("doubt", ["the machine is busy", "the rounds disagree"])
def test_a_doubtful_race_stands_until_the_user_measures_again(doubt, seconds, rival, monkeypatch):
    net, x, seconds["rival"] = Net(), net_input(), 0.5
    with monkeypatch.context() as patch:
        if doubt == "the machine is busy":
            patch.setattr(measurements, "_processor_seconds_of_others", itertools.count(0, 1e6).__next__)
        else:
            patch.setitem(seconds, "rival", itertools.chain([0.5], itertools.repeat(3)))
        first = by_engine("replay", od.compile(net.forward, options=WAIT), x)
    restart()
    with counting() as moved:
        assert torch.equal(by_engine("replay", od.compile(net.forward, options=WAIT), x), first)
    assert (moved.compiles, moved.extra_calls) == (0, 0)
    compiled = od.compile(net.forward, options=WAIT)
    with compiled.job.settings.graphs.measurements.again():
        by_engine("rival", compiled, x)


def test_the_work_of_another_program_is_seen():
    """It is orphaned, since a process of our own would count as a worker."""
    burn = "import os, time\nif not os.fork():\n  while time.process_time() < 0.5: pass\nelse: os._exit(0)"
    if not hasattr(os, "fork"):
        pytest.skip("it needs fork")
    before = _processor_seconds_of_others()
    python(burn).communicate()
    assert _processor_seconds_of_others() - before > 0.3


@pytest.mark.inductor
@pytest.mark.parametrize(("inductor", "winner"), [(0.5, "inductor"), (1.5, "replay")])
def test_the_fastest_engine_that_is_built_is_kept_and_remembered(inductor, winner, seconds):
    seconds["inductor"] = inductor
    net, x = Net(), net_input()
    compiled = od.compile(net.forward, options=WAIT)
    by_engine("replay", compiled, x)
    by_engine("inductor", od.compile(net.forward, backend="inductor", options={"wait": True}), x)
    chosen = by_engine(winner, compiled, x)
    restart()
    seconds["timed"].clear()
    assert torch.equal(by_engine(winner, od.compile(net.forward), x), chosen)
    assert seconds["timed"] == []
