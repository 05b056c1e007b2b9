"""Beside the real sd-webui-controlnet, where the WebUI has it."""

import pytest
from layout import DIVIDED_CONTROL_MODEL, DIVIDED_UNET, RES_BLOCKS, UPSAMPLERS, with_patched_attention
from real_webui import control_units, seeded_image

pytestmark = pytest.mark.host
PARTLY = "replay (partly eager)"


@pytest.fixture(scope="module")
def webui(launch):
    with launch("--nowebui", extensions=["sd-webui-controlnet"], full_size=True) as server:
        yield server


def test_the_blocks_of_both_models_are_compiled(webui):
    plain = webui.compiled()
    controlled = webui.compare(**control_units({}))
    assert controlled.calls == (2 * (DIVIDED_UNET + DIVIDED_CONTROL_MODEL) + 1, 0)
    assert controlled.latent_error(plain) > 1e-2
    after = webui.compiled()
    assert (after.calls, after.latent_error(plain)) == ((3, 0), 0)


@pytest.mark.parametrize("sampler", ["DPM++ 2M", "Euler a"])
def test_the_step_cache_skips_the_unets_blocks(sampler, webui):
    job = {"steps": 10, "sampler_name": sampler, **control_units({})}
    cached, exact = webui.compiled(script_args=[{"step_cache": "strong"}], **job), webui.compiled(**job)
    assert "OneDiff step cache: strong" in cached.infotext and "step cache" not in cached.comments
    assert cached.calls[0] < 0.85 * exact.calls[0] and 1e-4 < cached.latent_error(exact) < 1


def test_several_units_with_start_and_end_steps(webui):
    units = control_units({"guidance_end": 0.3}, {"guidance_start": 0.2, "weight": 0.6, "image": seeded_image(2)})
    picture = webui.compare(steps=4, **units)
    assert picture.counted["eager_calls"] == 0
    assert (picture.counted["graph_calls"] - 1 - 4 * DIVIDED_UNET) / DIVIDED_CONTROL_MODEL in (4, 5, 6)


def test_hires_fix(webui):
    picture = webui.compare(enable_hr=True, hr_scale=2, denoising_strength=0.6, **control_units({}))
    assert picture.calls == (4 * (DIVIDED_UNET + DIVIDED_CONTROL_MODEL) + 1, 0)


def test_twenty_different_requests_record_nothing(webui):
    webui.compiled(**control_units({}))
    previous = None
    for number in range(20):
        lora = ["", "<lora:full-size-A:0.7>", "<lora:full-size-B:1>", "<lora:full-size-A:0.2>"][number // 5]
        job = {"prompt": f"tower number {number}{lora}", "seed": number, "steps": 1}
        picture = webui.compiled(**job, **control_units({"image": seeded_image(number)}))
        assert (picture.counted["recordings"], picture.calls) == (0, (DIVIDED_UNET + DIVIDED_CONTROL_MODEL + 1, 0))
        assert previous is None or picture.latent_error(previous) > 1e-2
        previous = picture
    previous.assert_same_as(webui.eager(**job, **control_units({"image": seeded_image(number)})))


def test_an_ip_adapter_costs_only_the_cross_attention(webui):
    from full_size_models import image_embedding

    unit = {"module": "ip-adapter_clip_h", "model": "ip-adapter_sd15", "ipadapter_input": [image_embedding()]}
    picture = webui.compare(engine=PARTLY, **control_units({**unit, "image": None}))
    assert (picture.patched_kinds, len(picture.patched)) == ({"attn2"}, 16)
    assert picture.calls == (2 * with_patched_attention(full_size=True) + 1, 0)
    assert "plugable_ipadapter.py" in picture.comments
    assert picture.latent_error(webui.compare()) > 1e-2


@pytest.mark.parametrize("mode", ["reference_only", "reference_adain+attn"])
def test_reference_mode_leaves_the_res_blocks_compiled(mode, webui):
    picture = webui.compare(engine=PARTLY, **control_units({"module": mode, "model": "None"}))
    assert picture.counted["graph_calls"] >= 4 * (RES_BLOCKS + UPSAMPLERS)
    assert "hook.py" in picture.comments
    assert picture.latent_error(webui.compare()) > 1e-2


@pytest.mark.native
def test_the_blocks_run_on_the_native_kernels(webui):
    picture = webui.compiled(script_args=[{"backend": "native"}], **control_units({}))
    picture.assert_same_as(webui.eager(**control_units({})), "native")
    assert webui.ops_in_unet_graph("64x64", "native") >= {"text_projection", "native_attention", "native_linear"}
