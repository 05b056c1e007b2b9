"""`bench --gpu-plan`: the counts, and what they rest on."""

import json

import pytest
import torch
from torch import nn

from onediff_sd_webui.cli.benchmark import gpu_plan
from onediff_sd_webui.cli.main import main
from onediff_sd_webui.kernels.cuda import libraries, nvrtc


@pytest.mark.parametrize(("work", "most_launches"), [("sd15", 495), ("sdxl", 1145), ("flux", 1281)])
def test_native_launches_and_moves_a_share_of_what_each_baseline_does(work, most_launches, capsys, monkeypatch):
    if work == "flux":
        pytest.importorskip("diffusers.hooks")
    if not libraries.files_of("nvrtc", libraries.cuda_major()):
        pytest.skip("NVRTC is not installed")
    monkeypatch.setenv("PATH", "")
    assert main(["bench", "--gpu-plan", "sm_86", "--work", work, "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    eager, native = figures["eager"], figures["native"]
    assert 0.2 * eager["launches"] < native["launches"] <= most_launches
    assert native["launches"] / eager["launches"] <= (0.53 if work == "flux" else 0.5)  # of diffusers 0.44's Flux
    assert 0.2 < native["bytes"] / eager["bytes"] <= 0.4
    lean = figures["eager_without_autocast"]
    assert all(native[each] / eager[each] <= native[each] / lean[each] <= 0.65 for each in ("launches", "bytes"))
    assert (lean == eager) is (work == "flux")  # which never runs under autocast
    assert all(size > 10_000 for size in figures["kernels"]["cubin_bytes"].values())


def test_a_question_about_dtypes_is_no_launch():
    x = torch.empty(4, device="meta")
    assert gpu_plan._counted(lambda: x.to(torch.promote_types(x.dtype, torch.float16)) + 1)["launches"] == 1


def test_int8_adds_its_launches_and_the_weights_that_it_reads():
    with torch.device("meta"):
        layer, x = nn.Sequential(nn.Linear(1024, 2048)).half(), torch.empty(512, 1024).half()
    counts = gpu_plan.count(layer, [x], ["native", "int8"])
    assert counts["int8"]["launches"] - counts["native"]["launches"] == 3
    rounded, finished = 3 * (x.numel() + layer[0].weight.numel()), 6 * 512 * 2048
    assert counts["int8"]["bytes"] - counts["native"]["bytes"] == pytest.approx(rounded + finished, rel=0.01)


def test_the_counts_of_one_layer_are_those_worked_out_by_hand():
    with torch.device("meta"):
        layers = nn.Sequential(nn.GroupNorm(32, 64), nn.SiLU(), nn.Conv2d(64, 64, 1)).half()
        x = torch.empty(2, 64, 128, 128).half()
    counts, elements = gpu_plan.count(layers, [x]), x.numel()
    # Three casts, the norm's three, a cast, SiLU, the convolution, its bias.
    assert counts["eager"]["launches"] == 10
    assert counts["eager"]["bytes"] / elements == pytest.approx(6 + 12 + 6 + 4 + 4, abs=0.01)
    # The same without the four casts, and with the norm in fp16.
    assert counts["eager_without_autocast"]["launches"] == 6
    assert counts["eager_without_autocast"]["bytes"] / elements == pytest.approx(6 + 4 + 4, abs=0.01)
    # To channels-last, the norm's two, the product, and back.
    assert counts["native"]["launches"] == 5
    assert counts["native"]["bytes"] / elements == pytest.approx(4 + 2 + 4 + 4, abs=0.1)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["rtx3090"], "not a chip such as sm_86"),
        (["6.1"], "need sm_70 or later"),
        (["SM_79"], "does not know sm_79"),
        (["sm_86", "--work", "sd15", "sdxl"], "one size and one work"),
    ],
)
def test_a_mistake_is_named(flags, cause, capsys):
    if "79" in cause and not libraries.files_of("nvrtc", libraries.cuda_major()):
        pytest.skip("NVRTC is not installed")
    with pytest.raises(SystemExit):
        main(["bench", "--gpu-plan", *flags])
    assert cause in capsys.readouterr().err


def test_without_nvrtc_it_says_how_to_get_it(capsys, monkeypatch):
    monkeypatch.setattr(nvrtc, "cuda_major", lambda: "0")
    assert main(["bench", "--gpu-plan", "sm_86"]) == 1
    assert "pip install nvidia-cuda-nvrtc" in capsys.readouterr().err
