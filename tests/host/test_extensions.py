"""Beside other people's real extensions, where the WebUI has them."""

import pytest
from real_webui import control_units, seeded_image

pytestmark = pytest.mark.host
BLOCKS, RES_BLOCKS, CONTROL_BLOCKS = 38, 22, 17
PARTLY = "replay (partly eager)"


class TestControlNet:
    @pytest.fixture(scope="class")
    def webui(self, launch):
        with launch("--nowebui", extensions=["sd-webui-controlnet"], full_size=True) as server:
            yield server

    def test_the_blocks_of_both_models_are_compiled(self, webui):
        plain = webui.compiled()
        controlled = webui.compare(**control_units({}))
        assert controlled.calls == (2 * (BLOCKS + CONTROL_BLOCKS) + 1, 0)
        assert controlled.latent_error(plain) > 1e-2
        after = webui.compiled()
        assert (after.calls, after.latent_error(plain)) == ((3, 0), 0)

    def test_several_units_with_start_and_end_steps(self, webui):
        units = control_units({"guidance_end": 0.3}, {"guidance_start": 0.2, "weight": 0.6, "image": seeded_image(2)})
        picture = webui.compare(steps=4, **units)
        assert picture.counted["eager_calls"] == 0
        assert (picture.counted["graph_calls"] - 1 - 4 * BLOCKS) / CONTROL_BLOCKS in (4, 5, 6)

    def test_hires_fix(self, webui):
        picture = webui.compare(enable_hr=True, hr_scale=2, denoising_strength=0.6, **control_units({}))
        assert picture.calls == (4 * (BLOCKS + CONTROL_BLOCKS) + 1, 0)

    def test_twenty_different_requests_record_nothing(self, webui):
        webui.compiled(**control_units({}))
        previous = None
        for number in range(20):
            lora = ["", "<lora:full-size-A:0.7>", "<lora:full-size-B:1>", "<lora:full-size-A:0.2>"][number // 5]
            job = {"prompt": f"tower number {number}{lora}", "seed": number, "steps": 1}
            picture = webui.compiled(**job, **control_units({"image": seeded_image(number)}))
            assert (picture.counted["recordings"], picture.calls) == (0, (BLOCKS + CONTROL_BLOCKS + 1, 0))
            assert previous is None or picture.latent_error(previous) > 1e-2
            previous = picture
        previous.assert_same_as(webui.eager(**job, **control_units({"image": seeded_image(number)})))

    def test_an_ip_adapter_leaves_the_res_blocks_compiled(self, webui):
        from full_size_models import image_embedding

        unit = {"module": "ip-adapter_clip_h", "model": "ip-adapter_sd15", "ipadapter_input": [image_embedding()]}
        picture = webui.compare(engine=PARTLY, **control_units({**unit, "image": None}))
        assert picture.counted["graph_calls"] == 2 * RES_BLOCKS + 1
        assert "plugable_ipadapter.py" in picture.comments
        assert picture.latent_error(webui.compare()) > 1e-2

    @pytest.mark.parametrize("mode", ["reference_only", "reference_adain+attn"])
    def test_reference_mode_leaves_the_res_blocks_compiled(self, mode, webui):
        picture = webui.compare(engine=PARTLY, **control_units({"module": mode, "model": "None"}))
        assert picture.counted["graph_calls"] >= 4 * RES_BLOCKS
        assert "hook.py" in picture.comments
        assert picture.latent_error(webui.compare()) > 1e-2


def test_freeu(launch):
    stages = [{"backbone_factor": 1.4, "skip_factor": 0.5}] * 2
    late = {"alwayson_scripts": {"FreeU": {"args": [{"enable": True, "start_ratio": 0.5, "stage_infos": stages}]}}}
    with launch("--nowebui", extensions=["sd-webui-freeu"], full_size=True) as webui:
        picture = webui.compare(engine=PARTLY, steps=3, **late)
        assert "sd-webui-freeu" in picture.comments
        assert picture.counted["graph_calls"] >= 2 * BLOCKS
        assert picture.latent_error(webui.eager(steps=3)) > 1e-2


def test_tiled_vae_and_tiled_diffusion(launch):
    tiles = {"alwayson_scripts": {"Tiled Diffusion": {"args": [True, "MultiDiffusion", False, True, 0, 0, 24, 24, 8, 2]}}}
    tiled = {"alwayson_scripts": {"Tiled VAE": {"args": [True, 128, 8, False, False, False, False]}}}
    with launch("--nowebui", extensions=["multidiffusion-upscaler-for-automatic1111"]) as webui:
        picture = webui.compare("img2img", engine=PARTLY, **tiled)
        assert picture.counted["graph_calls"] == 4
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
        with webui.setting(onediff_always_on=True):
            webui.eager(**job, script_name="OneDiff", script_args=[{"enabled": False}])
