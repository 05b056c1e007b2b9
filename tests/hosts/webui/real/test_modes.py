"""The approximate modes in a real WebUI."""

import numpy
import pytest
from test_api import grid

pytestmark = pytest.mark.host
CACHED = {"script_args": [{"step_cache": "balanced"}], "steps": 10, "width": 128, "height": 128}
EXACT = {**CACHED, "script_args": []}
HIRES = {"enable_hr": True, "hr_scale": 1, "hr_upscaler": "Latent", "denoising_strength": 0.6}


@pytest.mark.parametrize(
    "job",
    [
        {},
        {"checkpoint": "sdxl.safetensors"},
        {"sampler_name": "Heun"},
        {"sampler_name": "DPM2"},
        {"prompt": "a [lighthouse:forest:0.5]"},
        {"negative_prompt": "fog, " * 60},  # cond and uncond in calls of their own
        HIRES,
    ],
    ids=lambda job: str(next(iter(job.values()), "plain"))[:16],
)
def test_it_is_near_the_exact_image_and_owes_nothing_to_the_image_before(job, webui):
    first = webui.compiled(**CACHED, **job)
    assert "OneDiff step cache: balanced" in first.infotext and first.comments == ""
    webui.compiled(**{**CACHED, **job, "seed": 8, "steps": 2})
    again, exact = webui.compiled(**CACHED, **job), webui.compiled(**EXACT, **job)
    assert (again.latent_error(first), again.calls, again.left_behind) == (0, exact.calls, 0)
    assert 1e-4 < first.latent_error(exact) < 0.5 and "step cache" not in exact.infotext


def test_the_second_image_of_a_job_is_as_it_would_be_alone(webui):
    both, alone = webui.compiled(**CACHED, n_iter=2), webui.compiled(**CACHED, seed=8)
    assert numpy.array_equal(both.images[-1], alone.pixels)


def test_a_refiner_gets_no_features_of_the_base_model(webui):
    """Its first step is a whole one, whether or not the base model ran the step before."""
    refined = {"refiner_checkpoint": "sd1.ckpt", "refiner_switch_at": 0.02, "scheduler": "Karras"}
    cached, unrefined = webui.compiled(**CACHED, **refined), webui.compiled(**CACHED, scheduler="Karras")
    exact = webui.compiled(**EXACT, **refined)
    assert cached.latent_error(exact) < unrefined.latent_error(exact) / 2


@pytest.mark.parametrize("sampler", ["Euler a", "DPM++ 2M SDE"])
def test_under_fresh_noise_whole_calls_are_forecast(sampler, webui):
    picture, exact = (webui.compiled(**job, sampler_name=sampler) for job in (CACHED, EXACT))
    assert "OneDiff step cache: balanced" in picture.infotext and picture.comments == ""
    assert picture.calls[0] < exact.calls[0] and 1e-4 < picture.latent_error(exact) < 1


def test_with_few_steps_it_is_off_and_says_so(webui):
    picture = webui.compiled(**{**CACHED, "steps": 8})
    assert picture.latent_error(webui.compiled(**{**EXACT, "steps": 8})) < 1e-5
    assert "fewer than 10 steps" in picture.comments


def test_the_grids_axes(webui):
    picture = webui.generate(**grid(webui, "[OneDiff] Step cache", "off, strong"), steps=10)
    _, off, strong = picture.images
    assert picture.calls == (22, 0) and numpy.abs(off - strong).max() > 0
    assert webui.generate(**grid(webui, "[OneDiff] int8", "off, on")).calls == (10, 0)
    assert "int8 is off because" in webui.status()["job_notices"][0]
    assert webui.generate(**grid(webui, "[OneDiff] Fast math", "off, on")).calls == (10, 0)
    for axis in ("[OneDiff] Step cache", "[OneDiff] int8", "[OneDiff] Fast math"):
        refused = webui.post(**grid(webui, axis, "off, turbo"))
        assert (refused.status_code, "'turbo'" in refused.text) == (422, True)


def test_fast_math_is_named_in_the_infotext_only_where_it_ran(webui):
    job = {"width": 128, "height": 128}
    fast, exact = webui.compiled(**job, script_args=[{"fast_math": True}]), webui.compiled(**job)
    assert fast.calls == (5, 0) and "fast math" not in exact.infotext
    if "fast math is off because" in fast.comments:  # which depends on the processor
        assert "fast math" not in fast.infotext and fast.latent_error(exact) < 1e-5
    else:
        assert "OneDiff fast math: True" in fast.infotext and 1e-5 < fast.latent_error(exact) < 0.05


def test_int8_follows_a_lora_without_a_compile(launch):
    with launch("--nowebui", host="any", full_size=True) as webui:
        plain, lora = ({"width": 128, "height": 128, "prompt": f"a tower{tag}"} for tag in ("", "<lora:full-size-A:1>"))
        first = webui.compiled(**plain, script_args=[{"int8": True}])
        swapped = webui.generate(**lora, script_name="onediff_diffusion_model", script_args=[True])
        assert "OneDiff int8: True" in first.infotext and "OneDiff int8: True" in swapped.infotext, first.comments
        assert (swapped.counted["recordings"], swapped.calls) == (0, (3, 0))
        exact = webui.compiled(**lora)
        assert 1e-4 < swapped.latent_error(exact) < first.latent_error(exact) / 2
        assert swapped.status["held_bytes"] <= exact.status["held_bytes"] and "int8" not in exact.infotext

        faster = webui.compiled(**lora, script_args=[{"preset": "faster"}])  # of two steps
        assert ("int8: True" in faster.infotext) != ("fast math: True" in faster.infotext), faster.comments
        assert "OneDiff preset: faster" in faster.infotext and 1e-5 < faster.latent_error(exact) < 0.05
        assert webui.compiled(**lora, script_args=[{"step_cache": "balanced"}]).latent_error(exact) < 1e-5


def test_int8_reaches_weights_that_are_stored_in_fp8_and_offloaded(launch):
    with launch("--nowebui", "--lowvram", full_size=True, settings={"fp8_storage": "Enable"}) as webui:
        plain, lora = ({"width": 128, "height": 128, "prompt": f"a tower{tag}"} for tag in ("", "<lora:full-size-A:1>"))
        first, swapped = (webui.compiled(**job, script_args=[{"int8": True}]) for job in (plain, lora))
        assert "OneDiff int8: True" in swapped.infotext and "FP8 weight" in swapped.infotext, swapped.comments
        assert (swapped.counted["compiles"], swapped.calls[1], swapped.status["held_bytes"]) == (0, 0, 0)
        eager = webui.eager(**lora)
        assert swapped.latent_error(eager) < first.latent_error(eager) / 4
        # With fp8 all sides compute in bf16, whose rounding alone moves these latents by about 5%.
        assert swapped.latent_error(eager) < 1.5 * webui.compiled(**lora).latent_error(eager)
