"""`bench --overhead` on shallow models. No time is asserted."""

import json

import pytest
import torch

from onediff_sd_webui.cli.benchmark import launch_costs, stub_driver
from onediff_sd_webui.cli.main import main
from onediff_sd_webui.engines.native.engine import Native
from onediff_sd_webui.engines.registry import ENGINES
from onediff_sd_webui.kernels.cpp.launches import Cpp
from onediff_sd_webui.kernels.registry import LOADED, Unsuited

SHALLOW = ["--narrow", "--rounds", "1"]
CASES = list(launch_costs.cases())


@pytest.fixture
def recent_diffusers():
    pytest.importorskip("diffusers.hooks.group_offloading")


@pytest.mark.native
def test_each_setup_is_compiled_and_compared_with_eager(recent_diffusers, capsys):
    threads = torch.get_num_threads()
    assert main(["bench", "--overhead", "--work", "sdxl", "--json", *SHALLOW]) == 0
    steps = json.loads(capsys.readouterr().out)["steps"]
    assert [each["setup"] for each in steps] == ["plain", "fp8", "offloaded", "patched"]
    assert (steps[0]["graph_calls"], steps[0]["eager_calls"]) == (1, 0) and 0 < steps[0]["relative_error"] < 1e-4
    assert all(each["ratio"] == each["seconds"] / each["eager_seconds"] for each in steps)
    assert torch.get_num_threads() == threads


def test_the_stub_needs_no_compiler_and_gets_the_models_launches(recent_diffusers, capsys, monkeypatch, no_compiler):
    monkeypatch.setattr(launch_costs, "cases", lambda: CASES[:1])
    bound, bind = set(), stub_driver.driver.Module.bind
    monkeypatch.setattr(stub_driver.driver.Module, "bind", lambda *given: bound.add(given[1]) or bind(*given))
    assert main(["bench", "--overhead", "stub", "--work", "flux", *SHALLOW]) == 0
    printed = capsys.readouterr().out
    assert "flux, patched" in printed and CASES[0].name in printed
    assert {"norm_rows", "term_rows"} <= bound
    assert isinstance(ENGINES["native"], Native) and all(each.language is Cpp for each in LOADED.values())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_timed_launch_suits_its_kernel_and_stands_for_the_same_work(case, monkeypatch):
    torch.testing.assert_close(case.ours(*case.arguments), case.on_torch(*case.arguments))
    monkeypatch.setattr(Unsuited, "__init__", lambda _: pytest.fail("torch answered"))
    with stub_driver.stub_launches():
        case.ours(*case.arguments)


def test_without_the_kernels_nothing_is_timed(recent_diffusers, capsys, monkeypatch, no_compiler):
    monkeypatch.setitem(ENGINES.loaded, "native", Native("native"))
    assert main(["bench", "--overhead", *SHALLOW]) == 1
    assert "--overhead stub needs no compiler" in capsys.readouterr().err


def test_another_work_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--overhead", "--work", "vae"])
    assert "takes the works sdxl and flux" in capsys.readouterr().err
