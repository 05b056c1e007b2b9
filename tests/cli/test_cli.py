import subprocess
import sys
import warnings

import pytest
import torch
from PIL import Image

import onediff_sd_webui as od
from onediff_sd_webui.cli import demo
from onediff_sd_webui.cli.main import main
from onediff_sd_webui.samples import sample_models


def test_offline_the_demo_says_so_and_still_shows_a_swap_and_a_restart(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sample_models, "TRAINED_MODEL", str(tmp_path))  # a folder that holds no model
    assert demo.run(tmp_path, pictures=2, steps=3) == 0
    output = capsys.readouterr().out
    assert "could not be downloaded. Using a seeded model" in output
    rows = {line[:25].strip(): line.split()[-3:] for line in output.splitlines() if "/255" in line}
    assert {label: counters for label, (_, *counters) in rows.items()} == {
        "eager": ["0", "0"],
        "compiled": ["3", "0"],
        "compiled, LoRA out again": ["3", "0"],
        "compiled, second process": ["3", "0"],
        "eager with the LoRA": ["0", "0"],
        "compiled, LoRA swapped in": ["3", "0"],
    }
    once = output.partition("One-time cost")[2].splitlines()[2:4]
    assert [line.split()[-2:] for line in once] == [["1", "0"], ["0", "1"]]
    assert {row[0] for row in rows.values()} <= {"0/255", "1/255"}
    sheet = Image.open(tmp_path / "side-by-side.png")
    plain, with_lora = (sheet.crop((170, top, 266, top + 96)).tobytes() for top in (4, 504))
    assert plain != with_lora


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "--device", "tpu"], "'tpu' is not cpu, cuda or cuda:N"),
        (["bench", "--device", f"cuda:{torch.cuda.device_count()}"], "finds no such GPU"),
        (["demo", "--output", __file__], "cannot make the folder"),
    ],
)
def test_bad_arguments_name_the_cause(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err


def test_the_command_runs_as_a_file(tmp_path):
    file = od.__file__.replace("__init__", "__main__")
    assert "bench" in subprocess.check_output([sys.executable, file, "--help"], cwd=tmp_path, text=True)


def test_the_demo_shows_no_warning_of_the_hubs(monkeypatch, recwarn):
    def load(*_args, **_kwargs):
        warnings.warn_explicit("deprecated", UserWarning, "_validators.py", 1, "huggingface_hub.utils._validators")
        return torch.nn.Identity()

    monkeypatch.setattr(sample_models.diffusers.UNet2DModel, "from_pretrained", load)
    sample_models.trained_unet()
    assert not recwarn


def test_verifying_a_missing_folder_fails(tmp_path, capsys):
    assert main(["cache", "verify", "--folder", str(tmp_path / "absent")]) == 1
    assert "is missing" in capsys.readouterr().err and not (tmp_path / "absent").exists()
