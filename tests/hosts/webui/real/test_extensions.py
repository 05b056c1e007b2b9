"""Beside other people's real extensions, where the WebUI has them."""

import pytest
from layout import DIVIDED_UNET, with_patched_attention

pytestmark = pytest.mark.host
PARTLY = "replay (partly eager)"


def test_freeu(launch):
    stages = [{"backbone_factor": 1.4, "skip_factor": 0.5}] * 2
    late = {"alwayson_scripts": {"FreeU": {"args": [{"enable": True, "start_ratio": 0.5, "stage_infos": stages}]}}}
    with launch("--nowebui", extensions=["sd-webui-freeu"], full_size=True) as webui:
        picture = webui.compare(engine=PARTLY, steps=3, **late)
        assert "sd-webui-freeu" in picture.comments
        # The first step meets it at the first skip connection, and has graphs for what follows.
        upward = 12 + 9 + 3 + 1  # ResBlocks, transformers, upsamplers and the output layers
        assert picture.calls == (upward + 2 * DIVIDED_UNET + 1, 0)
        assert picture.latent_error(webui.eager(steps=3)) > 1e-2


def test_tiled_vae_and_tiled_diffusion(launch):
    tiles = {
        "alwayson_scripts": {"Tiled Diffusion": {"args": [True, "MultiDiffusion", False, True, 0, 0, 24, 24, 8, 2]}}
    }
    tiled = {"alwayson_scripts": {"Tiled VAE": {"args": [True, 128, 8, False, False, False, False]}}}
    with launch("--nowebui", extensions=["multidiffusion-upscaler-for-automatic1111"]) as webui:
        picture = webui.compare("img2img", engine=PARTLY, **tiled)
        assert picture.calls == (4, 2)
        assert "VAE decoder" in picture.comments
        assert "tilevae.py" in picture.comments
        assert webui.compare("img2img").calls == (6, 0)
        in_tiles = webui.compare(**tiles)
        assert in_tiles.calls == (4 * 2 + 1, 0)
        assert in_tiles.latent_error(webui.eager()) > 1e-2


def test_adetailers_jobs_inherit_the_outer_jobs_state(launch, models):
    (models / "adetailer").mkdir(exist_ok=True)
    (models / "adetailer/stand-in.pt").touch()
    unit = {"ad_model": "stand-in.pt", "ad_denoising_strength": 0.75, "ad_prompt": "a face<lora:sd1-A:1>"}
    job = {"probe": "detector", "alwayson_scripts": {"ADetailer": {"args": [True, False, unit]}}}
    with launch("--nowebui", "--ad-no-huggingface", extensions=["adetailer"]) as webui:
        eager = webui.eager(**job)
        assert eager.pixel_error(webui.eager()) > 20
        for picture in (webui.compiled(**job), webui.generate(**job, settings={"onediff_always_on": True})):
            picture.assert_same_as(eager)
            assert picture.calls == (5 + 6, 0)
        webui.set(onediff_always_on=True)
        webui.eager(**job, script_name="OneDiff", script_args=[{"enabled": False}])


def regions(mode):
    arguments = [True, False, "Matrix", "Columns", "Mask", "Prompt", "1,1", "0.2", False, False, False, mode]
    arguments += [False, "0", "0", "0.4", "", "0", "0", False]
    return {"prompt": "a lighthouse BREAK a storm", "alwayson_scripts": {"Regional Prompter": {"args": arguments}}}


@pytest.fixture(scope="module")
def hako_mikans(launch):
    with launch(extensions=["sd-webui-regional-prompter", "sd-webui-negpip"]) as webui:
        yield webui


def test_regional_prompters_attention_mode_costs_only_the_cross_attention(hako_mikans):
    picture = hako_mikans.compare(engine=PARTLY, **regions("Attention"))
    assert (picture.patched_kinds, len(picture.patched)) == ({"attn2"}, 16)
    # The prompt attends once for each region, and the negative prompt has a call of its own.
    assert picture.calls == (4 * (with_patched_attention(runs=2) + with_patched_attention()) + 1, 0)
    assert picture.latent_error(hako_mikans.compare(prompt=regions("")["prompt"])) > 1e-2


@pytest.mark.parametrize("lora", ["", "<lora:sd1-A:1>"])
def test_regional_prompters_latent_mode_costs_only_the_linear_layers(lora, hako_mikans):
    job = regions("Latent")
    job["prompt"] += lora
    picture = hako_mikans.compare(engine=PARTLY, **job)
    assert "sd-webui-regional-prompter" in picture.comments
    if not lora:  # it gives each region its own LoRAs, which then run as side computations in any layer
        assert picture.counted["eager_calls"] == 0, picture.comments
        assert picture.patched_kinds >= {"to_q", "to_k", "to_v", "proj"} and len(picture.patched) == 184
    assert picture.latent_error(hako_mikans.compare(prompt=job["prompt"])) > 1e-2


def test_negpip_costs_only_the_cross_attention(hako_mikans):
    job = {"prompt": "a lighthouse (fog:-1.5)", "alwayson_scripts": {"NegPiP": {"args": [True]}}}
    picture = hako_mikans.compare(engine=PARTLY, **job)
    assert (picture.patched_kinds, len(picture.patched)) == ({"attn2"}, 16)
    assert picture.calls == (4 * with_patched_attention(runs=2) + 1, 0)  # for each half of the batch
    without = {**job, "alwayson_scripts": {"NegPiP": {"args": [False]}}}
    assert picture.latent_error(hako_mikans.compare(**without)) > 1e-3
