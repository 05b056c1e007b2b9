"""`generate` and `quality`."""

import json
import math
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import small_pipelines as small
from onediff_sd_webui.cli import arguments, quality
from onediff_sd_webui.cli.main import main
from onediff_sd_webui.samples import flow_model


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "my mödels"
    small.sd15().save_pretrained(folder / "pipeline")
    checkpoint, _ = small.single_file(folder)
    lora = small.lora(2)
    save_file(lora, folder / "lora.safetensors")
    save_file({key: torch.ones(3, 3) for key in lora}, folder / "misfit.safetensors")
    save_file({"emb_params": torch.ones(3)}, folder / "embedding.safetensors")
    (folder / "half.safetensors").write_bytes(checkpoint.read_bytes()[:-1000])
    (folder / "page.safetensors").write_text("<!DOCTYPE html><title>Sign in</title>")
    (folder / "empty.safetensors").touch()
    return folder


def generate(*flags):
    return main(["generate", "--prompt", "a cat", "--steps", "2", *map(str, flags)])


def test_a_folder_with_a_lora_gives_eagers_picture(files, tmp_path, capsys):
    flags = ["--lora", f"{files}/lora.safetensors:0.6", "--seed", 3, "--output", tmp_path / "cat.png"]
    assert generate("--model", f' "{files}/pipeline" ', *flags) == 0
    printed = capsys.readouterr()
    assert "Graph calls: 5. Eager calls: 0." in printed.out and "2/2" in printed.err
    pipe, differences = small.diffusers.DiffusionPipeline.from_pretrained(files / "pipeline"), []
    pipe.load_lora_weights(files, weight_name="lora.safetensors", adapter_name="a")
    for strength in (0.6, 1):
        pipe.set_adapters(["a"], [strength])
        (expected,) = pipe("a cat", num_inference_steps=2, generator=torch.Generator().manual_seed(3)).images
        differences.append(abs(numpy.asarray(Image.open(tmp_path / "cat.png"), int) - numpy.asarray(expected)).max())
    assert differences[0] <= 1 < differences[1]


def test_a_single_file(files, tmp_path, capsys):
    flags = ["--config", files / "config", "--width", 48, "--height", 32, "--output", tmp_path / "cat.jpg"]
    assert generate("--model", files / "model.safetensors", *flags) == 0
    assert Image.open(tmp_path / "cat.jpg").size == (48, 32) and "Eager calls: 0" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("model", "lora", "cause"),
    [
        ("absent/model.safetensors", None, "there is no file"),
        ("half.safetensors", None, "truncated or damaged"),
        ("page.safetensors", None, "not a safetensors file"),
        ("empty.safetensors", None, "is empty"),
        ("lora.safetensors", None, "belongs after --lora"),
        ("embedding.safetensors", None, "not an SD1, SD2 or SDXL checkpoint"),
        (".", None, "no model_index.json"),
        ("config", None, "cannot be loaded"),
        ("pipeline", "absent.safetensors:1", "there is no file"),
        ("pipeline", "half.safetensors", "truncated or damaged"),
        ("pipeline", "model.safetensors", "is not a LoRA"),
        ("pipeline", "misfit.safetensors", "does not fit this model"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_the_cause(model, lora, cause, files, monkeypatch, capsys):
    monkeypatch.chdir(files)
    assert generate("--model", model, *(["--lora", lora] if lora else [])) == 1
    (line,) = [line for line in capsys.readouterr().err.splitlines() if line.strip() and "Loading" not in line]
    assert cause in line and not (files / "image.png").exists()


def test_a_result_that_is_not_a_number_keeps_the_old_file(files, tmp_path, capsys):
    save_file({key: value * math.nan for key, value in small.lora(2).items()}, tmp_path / "nan.safetensors")
    (output := tmp_path / "cat.png").write_bytes(b"an earlier picture")
    assert generate("--model", files / "pipeline", "--lora", tmp_path / "nan.safetensors", "--output", output) == 1
    assert "not a number (NaN)" in capsys.readouterr().err and output.read_bytes() == b"an earlier picture"


def test_without_transformers_it_gives_the_install_command(files):
    program = """if True:
        import sys
        sys.modules["transformers"] = sys.modules["peft"] = None
        from onediff_sd_webui.cli.main import main
        print([main(["generate", "--prompt", "a", "--model", model]) for model in ("pipeline", "model.safetensors")])
    """
    done = subprocess.run([sys.executable, "-c", program], cwd=files, capture_output=True, text=True)
    assert done.stdout == "[1, 1]\n" and "Traceback" not in done.stderr
    assert done.stderr.count('needs the package transformers. Run pip install ".[generate]"') == 2


@pytest.mark.parametrize(
    ("typed", "name", "weight"),
    [("a.safetensors", "a.safetensors", 1), ("a.safetensors:-.5", "a.safetensors", -0.5), ('"a b":2', "a b", 2)],
)
def test_a_lora_and_its_weight(typed, name, weight):
    assert arguments.lora(typed) == (Path(name).absolute(), weight)
    assert arguments.lora(f"C:\\loras\\{typed}")[1] == weight


@pytest.mark.parametrize("flags", [["--lora", "a.safetensors:0,8"], ["--output", "cat.txt"], ["--seed", "-1"]])
def test_a_bad_flag_is_named_before_the_model_is_loaded(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        generate("--model", "absent.safetensors", *flags)
    assert repr(flags[1]) in capsys.readouterr().err


def test_quality_reports_only_the_modes_that_ran(files, tmp_path, capsys, caplog):
    flags = ["--prompt", "a cat", "--seeds", "2", "--steps", "10", "--json", "--sheet", str(tmp_path / "sheet.png")]
    assert main(["quality", "--model", str(files / "pipeline"), *flags]) == 0
    exact, *others = json.loads(capsys.readouterr().out)["ways"]
    others = [way for way in others if way["label"] != "fast math"]  # which runs only on some processors
    assert (exact["ssim"], exact["speedup"]) == (1, 1)
    assert [way["label"] for way in others[::2]] == [f"step cache, {x}" for x in ("light", "balanced", "strong")]
    assert all(way["ssim"] < 1 for way in others[::2])
    assert all(
        way["steps"] >= min(10, 10 / cached["speedup"] - 1e-9)
        for cached, way in zip(others[::2], others[1::2], strict=True)
    )
    assert "int8 is off because no layer suits it" in caplog.text
    assert Image.open(tmp_path / "sheet.png").size == (370, 704 if "fast math is off" in caplog.text else 804)


def test_quality_trains_a_transformer_and_races_diffusers_cache_too(monkeypatch, capsys):
    pytest.importorskip("diffusers.hooks.first_block_cache")
    monkeypatch.setattr(flow_model, "TRAINING_STEPS", 3)
    monkeypatch.setattr(quality, "_THRESHOLDS", (0.2,))
    monkeypatch.setattr(quality, "MODES", {"step_cache": quality.MODES["step_cache"]})
    assert main(["quality", "--model", "small-flow", "--seeds", "1", "--steps", "10", "--json"]) == 0
    _, cached, fewer, theirs, *_ = json.loads(capsys.readouterr().out)["ways"]
    assert (cached["label"][:10], theirs["label"]) == ("step cache", "diffusers' cache, 0.2") and fewer["steps"] <= 10
    assert 0.5 < cached["ssim"] < 1


def test_psnr_of_a_known_error():
    grey, lighter = (Image.new("RGB", (16, 16), (level,) * 3) for level in (100, 110))
    (psnr,), (ssim,) = quality.likeness([lighter], [grey])
    assert psnr == pytest.approx(20 * math.log10(25.5)) and 0.99 < ssim < 1
