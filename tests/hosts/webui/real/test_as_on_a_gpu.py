"""What a GPU changes in the dealings with a real WebUI: its attention functions, and the layout of its filters."""

import pytest
from real_webui import is_forge, is_reforge

pytestmark = pytest.mark.host
LARGER = {"width": 128, "height": 128}


@pytest.fixture(scope="module")
def webui(launch):
    with launch(host="any") as server:
        yield server


@pytest.fixture
def fresh(tmp_path):
    """Settings under which no earlier recording answers."""
    return {"onediff_compiler_caches_path": str(tmp_path)}


def probed(webui, name):
    return webui.client.get("/probe").json()[name]


def on_another_makers_card(webui, settings):
    """The compiled picture, and the host's attention functions that its graphs called."""
    job = {"probe": "another maker's card", "settings": settings, **LARGER}
    picture, attended = webui.compiled(**job), probed(webui, "attended")
    picture.assert_same_as(webui.eager(**job))
    return picture, attended


@pytest.mark.parametrize(
    ("optimiser", "functions"),
    [
        ("Doggettx", ["cross_attention_attnblock_forward", "split_cross_attention_forward"]),
        ("sub-quadratic", ["sub_quad_attention_forward", "sub_quad_attnblock_forward"]),
        ("InvokeAI", ["split_cross_attention_forward_invokeAI"]),
        ("V1 - original v1", ["split_cross_attention_forward_v1"]),
        ("sdp - scaled dot product", []),
    ],
)
def test_on_another_makers_card_a1111s_attention_stays(optimiser, functions, webui, folder, fresh):
    if is_forge(folder):
        pytest.skip("this test is for A1111")
    with webui.setting(cross_attention_optimization=optimiser):
        for upcast in (False, True):
            picture, attended = on_another_makers_card(webui, {**fresh, "upcast_attn": upcast})
            assert (picture.calls, attended) == ((5, 0), functions)


def test_in_forge_its_attention_stays_and_an_added_function_is_honoured(webui, folder, fresh):
    if not is_forge(folder):
        pytest.skip("this test is for Forge")
    exact, attended = on_another_makers_card(webui, fresh)
    in_the_vae = [] if is_reforge(folder) else ["normal_attention_single_head_spatial"]
    assert (exact.calls, attended) == ((3, 0), ["attention_split", *in_the_vae])
    chosen = webui.compare(probe="sage", settings=fresh, **LARGER)
    assert chosen.calls == (3, 0) and chosen.latent_error(exact) > 1e-3


def test_filters_are_turned_for_the_steps_only_and_loras_still_merge(webui, folder, fresh):
    lora = "<lora:full-size-A:1>" if is_forge(folder) else "<lora:sd1-A:1>"
    hires = {"enable_hr": True, "hr_scale": 1, "hr_upscaler": "Latent", "denoising_strength": 0.6}
    hires.update({"hr_additional_modules": [], "hr_cfg": 5} if is_forge(folder) else {}, hr_prompt=f"a tower{lora}")
    before = webui.eager()
    for job in ({}, {"prompt": f"a tower{lora}"}, hires):
        expected, picture = webui.eager(**job), webui.compiled(probe="nvidia card", settings=fresh, **job)
        picture.assert_same_as(expected)
        during, after = probed(webui, "turned_filters")
        assert (during > 40, after, picture.counted["eager_calls"]) == (True, 0, 0)
    assert webui.eager().latent_error(before) == 0 and probed(webui, "turned_filters") == [0, 0]
