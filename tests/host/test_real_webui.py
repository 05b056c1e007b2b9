"""The extension in an unmodified A1111, through its API."""

import itertools
import os
from pathlib import Path

import pytest
from real_webui import WebUI, prepare

FOLDER = os.environ.get("ONEDIFF_TEST_WEBUI")
pytestmark = [pytest.mark.host, pytest.mark.skipif(not FOLDER, reason="ONEDIFF_TEST_WEBUI names no WebUI")]
FAMILIES = ["sd1", "sd2", "sdxl"]


@pytest.fixture(scope="module")
def webui(tmp_path_factory):
    folder, data = Path(FOLDER).resolve(), tmp_path_factory.mktemp("webui")
    prepare(folder, data)
    server = WebUI(folder, data)
    server.start()
    yield server
    server.stop()


def assert_same_picture(compiled, eager):
    assert compiled.latent_error(eager) < 1e-4
    assert compiled.pixel_error(eager) <= 2
    assert compiled.counted["graph_calls"] > 0
    assert eager.counted["graph_calls"] == 0
    assert compiled.left_behind == 0


def compare(webui, *args, engine="replay", **fields):
    """Compiled goes first, so that it is the one that must merge LoRAs and meet a new checkpoint."""
    compiled = webui.compiled(*args, **fields)
    assert_same_picture(compiled, webui.eager(*args, **fields))
    assert f"OneDiff: {engine}," in compiled.infotext, webui.status()["notices"]
    return compiled


def test_it_is_in_the_script_dropdown_of_both_tabs(webui):
    components = webui.client.get("/config").json()["components"]
    dropdowns = [each["props"] for each in components if each["props"].get("elem_id") == "script_list"]
    assert ["OneDiff" in dropdown["choices"] for dropdown in dropdowns] == [True, True], dropdowns


@pytest.mark.parametrize("mode", ["txt2img", "img2img"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_same_picture_and_no_trace_afterwards(family, mode, webui):
    job = (mode, f"{family}.safetensors")
    before, compiled, after = webui.eager(*job), webui.compiled(*job), webui.eager(*job)
    assert_same_picture(compiled, before)
    assert (compiled.counted["graph_calls"], compiled.counted["eager_calls"]) == (4, 0)
    assert "OneDiff: replay," in compiled.infotext
    assert (after.pixel_error(before), after.latent_error(before), after.infotext) == (0, 0, before.infotext)
    for change in ({"prompt": "a red fox"}, {"seed": 8}):
        other = webui.compiled(*job, **change)
        assert other.latent_error(compiled) > 1e-2
        assert other.counted["recordings"] == 0


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_half_precision_errs_at_most_twice_as_much_as_eager(family, dtype, webui):
    if dtype == "float16" and not webui.client.get("/probe/fp16").json():
        pytest.skip("this WebUI's torch has no fp16 on a CPU")
    for mode in ("txt2img", "img2img"):
        job = {"mode": mode, "checkpoint": f"{family}.safetensors", "width": 128, "height": 128}
        exact, eager, compiled = webui.eager(**job), webui.eager(**job, probe=dtype), webui.compiled(**job, probe=dtype)
        assert (compiled.counted["graph_calls"], compiled.counted["eager_calls"]) == (4, 0), webui.status()["notices"]
        assert 1e-4 < compiled.latent_error(exact) <= 2 * eager.latent_error(exact)


@pytest.mark.parametrize("family", FAMILIES)
def test_loras_swap_without_compiling(family, webui):
    checkpoint, a, b = f"{family}.safetensors", f"<lora:{family}-A:", f"<lora:{family}-B:"
    pictures = [
        compare(webui, checkpoint=checkpoint, prompt=f"a lighthouse{loras}")
        for loras in ("", f"{a}1>", f"{a}0.4>", f"{a}1>{b}0.7>", "")
    ]
    for earlier, later in itertools.pairwise(pictures):
        assert later.latent_error(earlier) > 1e-2
        assert (later.counted["compiles"], later.counted["recordings"]) == (0, 0)
    assert pictures[-1].latent_error(pictures[0]) == 0


def test_checkpoints_swap_by_both_paths_without_compiling(webui):
    job = {"prompt": "a lighthouse<lora:sd1-A:0.5>", "override_settings_restore_afterwards": False}
    first = compare(webui, checkpoint="sd1.safetensors", **job)
    in_place = compare(webui, checkpoint="sd1.ckpt", **job)
    rebuilt = compare(webui, checkpoint="other-sd1.safetensors", **job)
    assert in_place.unet == first.unet
    assert (in_place.counted["compiles"], in_place.counted["recordings"]) == (0, 0)
    assert (rebuilt.counted["compiles"], rebuilt.counted["recordings"]) == (0, 1)
    assert min(in_place.latent_error(first), rebuilt.latent_error(first), rebuilt.latent_error(in_place)) > 1e-2


def test_every_attention_optimiser_gives_the_one_graph(webui):
    compare(webui)
    try:
        for name in ("Doggettx", "InvokeAI", "V1 - original v1", "sub-quadratic", "None"):
            webui.client.post("/sdapi/v1/options", json={"cross_attention_optimization": name}).raise_for_status()
            counted = compare(webui).counted
            assert (counted["recordings"], counted["compiles"]) == (1, 0), name
    finally:
        webui.client.post("/sdapi/v1/options", json={"cross_attention_optimization": "Automatic"})


@pytest.mark.parametrize(
    "job",
    [
        {"width": 136, "height": 200, "batch_size": 2},
        {"enable_hr": True, "hr_scale": 1.25, "denoising_strength": 0.6, "hr_prompt": "a fox<lora:sd1-B:1>"},
        {"refiner_checkpoint": "sd1.ckpt", "refiner_switch_at": 0.5},
        {"refiner_checkpoint": "other-sd1.safetensors", "refiner_switch_at": 0.5},
        {"negative_prompt": "fog, " * 60},
        {"tiling": True},
        {"settings": {"upcast_attn": True}},
    ],
    ids=lambda job: "-".join(job),
)
def test_options_that_change_the_computation(job, webui):
    compare(webui)
    compare(webui, **job)


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        ({"probe": "late patch"}, "late_patch in extensions/probe"),
        ({"settings": {"token_merging_ratio": 0.3}}, "tomesd"),
        ({"settings": {"hypertile_enable_unet": True, "hypertile_max_tile_unet": 128}}, "hypertile"),
    ],
)
def test_a_patched_block_runs_eagerly_and_the_rest_do_not(job, cause, webui):
    compare(webui)
    patched = compare(webui, engine="replay (partly eager)", **job)
    assert patched.counted["graph_calls"] >= 3 * 22  # the ResBlocks at least
    assert cause in patched.comments.replace("\\", "/")
    assert patched.latent_error(compare(webui)) > 1e-3


def test_blocks_are_compiled_under_a_replaced_forward(webui):
    assert compare(webui, probe="wrapped unet").counted["graph_calls"] == 4 * 38


def test_unmerged_loras_take_effect(webui):
    job = {"prompt": "a lighthouse<lora:sd1-A:1>"}
    merged = compare(webui, **job)
    assert webui.compiled(**job, settings={"lora_functional": True}).latent_error(merged) < 1e-4
    assert compare(webui, **job).latent_error(merged) == 0


def test_a_failed_job_leaves_nothing_behind(webui):
    before = webui.eager()
    assert "fails on purpose" in webui.post(script_name="OneDiff", probe="failure").text
    after = webui.eager()
    assert (after.left_behind, after.counted["graph_calls"], after.latent_error(before)) == (0, 0, 0)


def test_script_args(webui):
    assert webui.compiled(script_args=[{"backend": "replay"}]).counted["graph_calls"] == 4
    off = webui.compiled(script_args=[{"enabled": False}])
    assert (off.counted["graph_calls"], "OneDiff" in off.infotext) == (0, False)
    refused = webui.post(script_name="OneDiff", script_args=[{"backend": "tensorrt"}])
    assert (refused.status_code, "unknown backend 'tensorrt'" in refused.text) == (422, True)


def test_an_unwritable_cache_warns_once_and_costs_no_image(webui):
    settings = {"onediff_compiler_caches_path": str(webui.data / "config.json" / "graphs")}
    for size in (64, 128):
        compare(webui, settings=settings, width=size, height=size)
    assert webui.log.read_text().count("cannot be written") == 1


def test_it_works_after_reload_ui(webui):
    job = {"prompt": "a lighthouse<lora:sd1-A:1>"}
    before = compare(webui, **job)
    webui.reload_ui()
    after = compare(webui, **job)
    assert (after.counted["compiles"], after.latent_error(before)) == (0, 0)


def test_a_restart_reuses_the_cache_and_rebuilds_what_is_damaged(webui):
    folder = webui.data / "kept graphs"
    jobs = [{"checkpoint": f"{family}.safetensors"} for family in FAMILIES]
    settings = {"onediff_compiler_caches_path": str(folder)}
    cold = [webui.compiled(**job, settings=settings) for job in jobs]
    assert [picture.counted["compiles"] for picture in cold] == [1, 1, 1]

    for damaged in (False, True):
        for entry in folder.iterdir() if damaged else ():
            entry.write_bytes(entry.read_bytes()[:-100])
        webui.restart("--nowebui", "--api-auth", "user:secret", auth=("user", "secret"))
        for job, first in zip(jobs, cold, strict=True):
            again = webui.compiled(**job, settings=settings)
            assert (again.counted["graph_calls"], again.pixel_error(first), again.latent_error(first)) == (4, 0, 0)
        status = webui.status()
        assert (status["compiles"], status["cache_hits"]) == ((3, 0) if damaged else (0, 3))
    assert webui.client.get("/onediff/v1/status", auth=("user", "wrong")).status_code == 401
