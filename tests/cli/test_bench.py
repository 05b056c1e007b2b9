"""The benchmark's own logic, on tiny models. No time is asserted."""

import json
import re
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
from safetensors.torch import save_file

import gpu_check
from onediff_sd_webui.cli.benchmark import builds, command, floor, report
from onediff_sd_webui.cli.main import main
from onediff_sd_webui.engines.diagnosis import EngineFailure, Finding
from onediff_sd_webui.samples.full_size import Part

TINY = ["bench", "--narrow", "--size", "128", "--rounds", "2"]


def test_a_race_measures_a_graph_against_eager_and_notes_who_failed(tmp_path, capsys, no_compiler):
    chart = tmp_path / "chart.svg"
    assert main([*TINY, "--work", "sd15", "--contenders", "replay", "native", "--json", "--chart", str(chart)]) == 0
    printed = capsys.readouterr()
    figures = json.loads(printed.out)
    (race,) = figures["works"]
    replay, native = race["contenders"]["replay"], race["contenders"]["native"]
    assert 0 < replay["error"] < 1e-4
    assert (replay["follows_a_lora"], replay["swap_compiles"], replay["warm_start_compiles"]) == (True, 0, 0)
    assert "speedup" not in native
    assert "native failed" in printed.err
    assert 0 < race["floor"]["seconds_with_winograd"] < race["floor"]["seconds"]
    share = race["floor"]["seconds_with_winograd"] / replay["seconds"]["median"]
    assert replay["share_of_floor"] == share and f"replay runs at {share:.0%} of the floor" in printed.err
    labels = [each.text for each in ElementTree.parse(chart).iter("{http://www.w3.org/2000/svg}text")]
    assert f"{replay['speedup']['median']:.2f}x" in labels

    assert (figures["graph_calls"], figures["eager_calls"], figures["captures"]) == (3, 0, 0)
    assert figures["speedup"].keys() == figures["eager_seconds"].keys() == {"median", "min", "max"}
    assert figures["guard_milliseconds"].keys() == figures["weight_check_milliseconds"].keys() == {"cold", "warm"}
    others = {"torch", "device", "compiled_seconds", "relative_error", "first_call_seconds", "eager_peak_bytes"}
    assert {*others, "compiled_peak_bytes"} <= figures.keys()

    race["contenders"]["openvino"] = {"speedup": {"median": replay["speedup"]["median"] / 2, "min": 0, "max": 0}}
    race["contenders"]["openvino"]["follows_a_lora"] = False
    assert "replay against the fastest peer, openvino: 2.00x" in report.as_text(race)
    assert "a rebuild" in report.as_text(race)


def test_the_modes_race_against_an_exact_engine_and_one_that_stays_off_has_no_figure(capsys):
    flags = [
        "--work",
        "image",
        "--steps",
        "12",
        "--against",
        "replay",
        "--contenders",
        "step-cache-light",
        "int8",
        "--no-restart",
    ]
    assert main([*TINY, *flags, "--no-swap", "--json"]) == 0
    printed = capsys.readouterr()
    contenders = json.loads(printed.out)["works"][0]["contenders"]
    assert list(contenders) == ["replay", "step-cache-light", "int8"] and "Against replay" in printed.err
    assert contenders["step-cache-light"]["error"] > 1e-4 and "int8 is off" in contenders["int8"]["failure"]


def test_the_builds_race_fails_with_the_cause_where_inductor_cannot_build(capsys, monkeypatch):
    figures = {"contenders": {"inductor": {"failure": "no C++ compiler was found"}}}
    monkeypatch.setattr(builds, "race", lambda *_: figures)
    assert main(["bench", "--builds"]) == 1
    assert "inductor failed: no C++ compiler" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "millions", "gflop"), [("sd15", 860, 1607), ("sdxl", 2567, 3178), ("vae", 49, 2514)])
def test_the_models_are_the_real_ones(name, millions, gflop):
    part = Part(name)
    assert round(sum(weight.numel() for weight in part.parameters()) / 1e6) == millions
    assert floor.operations(part, 512)[0] / 1e9 == pytest.approx(gflop, rel=0.01)


def test_inputs_change_as_in_sampling():
    (latents, timestep, text), later = (Part("sd15", narrow=True).inputs(64, step) for step in (0, 1))
    assert [torch.equal(*pair) for pair in zip((latents, timestep, text), later, strict=True)] == [False, False, True]
    assert [torch.equal(*each.chunk(2)) for each in (latents, timestep, text)] == [True, True, False]


@pytest.mark.parametrize(
    ("length", "message"),
    [
        (None, "there is no file"),
        (0, "not a whole safetensors"),
        (100, "not a whole safetensors"),
        (9999, "not an SD1"),
    ],
)
def test_a_bad_checkpoint_is_named(length, message, tmp_path, capsys):
    file = tmp_path / "my model.safetensors"
    if length is not None:
        save_file({"lora_unet.lora_up.weight": torch.ones(64)}, file)
        file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--checkpoint", f'"{file}"'])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--size", "100"], "multiple of 64"),
        (["--rounds", "0"], "positive integer"),
        (["--chart", f"{__file__}/chart.svg"], "cannot be written"),
    ],
)
def test_a_bad_flag_is_named_before_anything_is_timed(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *flags])
    assert message in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would run the whole check")
def test_the_gpu_check_cannot_pass_without_a_gpu(tmp_path, monkeypatch):
    report = tmp_path / "report.json"

    def stages_after(*flags):
        assert gpu_check.main(["--report", str(report), *flags]) == 1
        written = json.loads(report.read_text())
        assert (written["ok"], written["outcome"]) == (False, "incomplete")
        return list(written["stages"].values())

    assert stages_after()[0] == {"outcome": "not run", "why": "torch finds no NVIDIA GPU"}
    monkeypatch.setattr(gpu_check, "QUICK", gpu_check.QUICK[:1])
    (stage,) = stages_after("--device", "cpu", "--quick")
    assert (stage["outcome"], list(stage["skipped"])) == ("not run", ["no NVIDIA GPU"])
    assert stages_after("--device", "cpu", "--minutes", "0")[1] == {"outcome": "not run", "why": "the time ran out"}


@pytest.mark.parametrize(
    ("change", "outcome"),
    [
        ({}, "passed"),
        ({"error": float("nan")}, "failed"),
        ({"follows_a_lora": False}, "failed"),
        ({"failure": "x"}, "failed"),
    ],
)
def test_the_gpu_check_fails_a_race_whose_result_is_wrong(change, outcome, tmp_path, monkeypatch):
    spread = {"median": 2.0, "min": 1.0, "max": 3.0}
    figures = {"seconds": spread, "speedup": spread, "error": 1e-3, "first_seconds": 1, "peak_bytes": 1, **change}
    printed = json.dumps({"works": [{"title": "a step", "contenders": {"native": figures}}]})
    monkeypatch.setattr(gpu_check, "run", lambda *_: SimpleNamespace(returncode=0, stdout=printed))
    assert gpu_check.run_race(gpu_check.Race("sd15", ("native",)), 60, tmp_path, [])["outcome"] == outcome


def test_make_bench_runs_only_the_headline_race(monkeypatch):
    def race(plan, contenders):
        races.append((plan.work, plan.restarts, contenders))
        raise EngineFailure(Finding("it is not run here", ""))

    races = []
    monkeypatch.setattr(command, "race", race)
    recipe = (Path(__file__).parents[2] / "Makefile").read_text()
    main(["bench", re.search(r"bench \$\(or \$\(ARGS\),(.*)\)", recipe)[1]])
    assert races == [("sd15", False, ["native", "replay", "openvino"])]
