"""The data that each release wrote, and the models that it wrote them for.

Never regenerate a release's folder to make a test pass: users still have these files and these calls.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from fake_webui import FakeWebUI
from ldm.modules.diffusionmodules.openaimodel import TimestepEmbedSequential
from torch import nn

SMALL = {"width": 64, "height": 64}


class Release:
    """What one release offered its users, and the folder with the files that it wrote."""

    def __init__(self, commit):
        self.folder = Path(__file__).parent / commit
        self.surface = json.loads((self.folder / "surface.json").read_text())


RELEASES = {commit: Release(commit) for commit in ("441350e", "032e706")}
each_release = pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)


def each_released(key):
    """Gives a test each `item` that a release lists under `key`, with that release."""
    cases = [
        pytest.param(release, item, id=f"{commit}-{item}")
        for commit, release in RELEASES.items()
        for item in release.surface.get(key, ())
    ]
    return pytest.mark.parametrize(("release", "item"), cases)


def missing(released, today, path=""):
    """What the release had and today lacks or has changed. More keys and more choices are allowed."""
    if isinstance(released, dict) and isinstance(today, dict):
        return [lack for key in released for lack in missing(released[key], today.get(key, ...), f"{path}/{key}")]
    if path.endswith("/choices") and released and isinstance(today, list):
        return [f"{path}: {choice!r} is gone" for choice in released if choice not in today]
    return [] if released == today else [f"{path}: was {released!r}, is {'gone' if today is ... else repr(today)}"]


def tiny_model(kind=nn.Sequential):
    """Its graph takes about a kilobyte, and its middle layer is just large enough for int8."""
    return kind(nn.Linear(8, 256), nn.SiLU(), nn.Linear(256, 256), nn.Linear(256, 8)).eval()


def latents(height=8):
    return torch.randn(2, 4, height, 8)


def tiny_pipe():
    """A pipeline is known by its attributes."""
    return SimpleNamespace(unet=tiny_model())


def tiny_webui(monkeypatch, folder):
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")  # or each `Blocks` reports to gradio's server
    webui = FakeWebUI(monkeypatch, folder)
    checkpoint = webui.model_data.sd_model
    checkpoint.model.diffusion_model = tiny_model(TimestepEmbedSequential)  # only ldm's classes are compiled
    checkpoint.first_stage_model.decoder = nn.Sequential(nn.Conv2d(4, 3, 1), nn.Tanh()).eval()
    webui.callbacks.fire("model_loaded", checkpoint)
    return webui
