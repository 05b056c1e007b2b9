"""The extension in an unmodified Forge, Forge Neo or reForge."""

import itertools

import pytest
from layout import DIVIDED_CONTROL_MODEL, DIVIDED_UNET
from real_webui import control_units, is_neo, is_reforge

pytestmark = pytest.mark.host
LARGER = {"width": 128, "height": 128}  # so that the middle block has more than one token
PARTLY = "replay (partly eager)"


@pytest.fixture(scope="module")
def webui(launch):
    with launch(host="Forge") as server:
        yield server


def script(webui, start, *arguments):
    names = webui.client.get("/sdapi/v1/scripts").json()["txt2img"]
    if not (name := next((each for each in names if each.startswith(start)), None)):
        pytest.skip(f"this fork has no {start}")
    return {"alwayson_scripts": {name: {"args": list(arguments)}}}


@pytest.mark.parametrize(("mode", "calls"), [("txt2img", 3), ("img2img", 4)])
def test_the_same_picture_and_no_trace_afterwards(mode, calls, webui):
    before, compiled, after = webui.eager(mode), webui.compiled(mode), webui.eager(mode)
    compiled.assert_same_as(before)
    assert (compiled.calls, after.pixel_error(before), after.latent_error(before)) == ((calls, 0), 0, 0)


def test_loras_swap_without_a_recording(webui):
    a, b = "<lora:full-size-A:", "<lora:full-size-B:"
    pictures = [webui.compare(prompt=f"a tower{loras}") for loras in ("", f"{a}1>", f"{a}0.4>{b}0.7>", "")]
    for earlier, later in itertools.pairwise(pictures):
        assert later.latent_error(earlier) > 1e-2
        assert later.counted["recordings"] == 0
    assert pictures[1].status["loras"]["active"] == [{"name": "full-size-A", "strength": 1}]
    assert pictures[-1].latent_error(pictures[0]) == 0


@pytest.mark.parametrize(
    "job",
    [
        {"enable_hr": True, "hr_scale": 2, "denoising_strength": 0.6, "hr_additional_modules": [], "hr_cfg": 5},
        {"negative_prompt": "fog, " * 60, "batch_size": 2},
        {"cfg_scale": 1},
    ],
    ids=lambda job: next(iter(job)),
)
def test_it_is_compiled_throughout(job, webui):
    assert webui.compare(**job).counted["eager_calls"] == 0


def test_controlnet(webui):
    names = webui.client.get("/controlnet/model_list").json()["model_list"]
    picture = webui.compare(**control_units({"module": "None", "model": next(n for n in names if "control" in n)}))
    assert picture.calls == (2 * (1 + DIVIDED_CONTROL_MODEL) + 1, 0)
    assert picture.latent_error(webui.compiled()) > 1e-2


def test_the_step_cache_alone_and_under_controlnet(webui):
    cached = {"script_args": [{"step_cache": "balanced"}], "steps": 20, "sampler_name": "DPM++ 2M"}
    first, again = webui.compiled(**cached), webui.compiled(**cached)
    assert (first.calls, first.latent_error(again), first.comments) == ((21, 0), 0, "")
    assert "OneDiff step cache: balanced" in first.infotext
    assert 1e-4 < first.latent_error(webui.compiled(**{**cached, "script_args": []})) < 0.5
    names = webui.client.get("/controlnet/model_list").json()["model_list"]
    units = control_units({"module": "None", "model": next(n for n in names if "control" in n)})
    controlled = webui.compiled(**{**cached, "steps": 10}, **units)
    assert "OneDiff step cache: balanced" in controlled.infotext and "step cache" not in controlled.comments
    assert 1e-4 < controlled.latent_error(webui.compiled(**{**cached, "steps": 10, "script_args": []}, **units)) < 0.5


def test_a_patch_between_blocks_divides_only_the_unet(webui):
    freeu = script(webui, "freeu", True, 1.4, 1.4, 0.5, 0.5)
    picture = webui.compare(engine=PARTLY, **freeu, **LARGER)
    assert (picture.calls, picture.patched) == ((2 * DIVIDED_UNET + 1, 0), ["UNet.output_block_patch"])
    assert "output_block_patch" in picture.comments
    assert is_reforge(webui.folder) or "forge_freeu.py" in picture.comments
    assert picture.latent_error(webui.compiled(**LARGER)) > 1e-2


def test_a_patch_on_one_attention_divides_only_its_transformer(webui):
    picture = webui.compare(engine=PARTLY, **script(webui, "perturbedattention", True, 9), **LARGER)
    # Each step has a plain call and a patched one, whose middle transformer runs three groups and five projections.
    assert picture.calls == (2 * (1 + DIVIDED_UNET - 1 + 3 + 5) + 1, 0), picture.comments
    assert picture.patched == ["UNet.middle_block.1", "UNet.middle_block.1.transformer_blocks.0"]
    assert picture.latent_error(webui.compiled(**LARGER)) > 1e-3


def test_a_patch_around_each_layer_also_reaches_those_between_blocks(webui):
    if is_reforge(webui.folder):
        pytest.skip("this test is for Forge")
    picture = webui.compare(probe="layer modifier", engine=PARTLY, **LARGER)
    assert (picture.calls, picture.patched) == ((2 * DIVIDED_UNET + 1, 0), ["UNet.block_inner_modifiers"])
    assert picture.latent_error(webui.compiled(**LARGER)) > 1e-2


def test_it_steps_aside_for_the_hosts_torch_compile(webui):
    picture = webui.compiled(probe="torch.compile")
    assert picture.comments.count("OneDiff:") == 1 and "the WebUI's own torch.compile is on" in picture.comments
    assert (picture.engine, picture.latent_error(webui.eager())) == ("eager", 0)


@pytest.mark.parametrize("storage", ["flux", "flux in fp8", "flux in gguf", "chroma", "wan", "qwen", "lumina"])
def test_a_transformer(storage, webui):
    if is_reforge(webui.folder):
        pytest.skip("reForge has no Flux")
    if "flux" not in storage and not is_neo(webui.folder):
        pytest.skip("this test is for Forge Neo")
    picture = webui.compare(probe=storage)
    assert picture.counted["graph_calls"] >= 2 * 5 + 1 and picture.counted["eager_calls"] == 0, picture.comments
    assert picture.latent_error(webui.compiled()) > 1e-2


def test_an_image_that_reaches_the_model_through_a_global_is_followed(webui):
    if not is_neo(webui.folder):
        pytest.skip("this test is for Forge Neo")
    wishes = ["flux", "flux with reference 1", "flux with reference 2", "flux"]
    for earlier, later in itertools.pairwise([webui.compare(probe=wish, cfg_scale=1) for wish in wishes]):
        assert later.latent_error(earlier) > 2e-4


@pytest.mark.parametrize("end", ["interrupt", "failure"])
def test_a_job_that_ends_early_leaves_nothing_behind(end, webui):
    webui.post(script_name="OneDiff", probe=end, steps=4)
    assert (webui.status()["held_bytes"], webui.client.get("/probe").json()["left_behind"]) == (0, 0)


def test_unloading_frees_the_model_and_the_next_one_compiles_nothing(webui):
    before = webui.compiled()
    webui.client.post("/sdapi/v1/unload-checkpoint").raise_for_status()
    assert webui.status()["held_bytes"] == 0
    after = webui.compiled()
    assert (after.counted["compiles"], after.calls, after.latent_error(before)) == (0, (3, 0), 0)


def test_a_restart_reuses_the_cache(webui):
    before = webui.compiled()
    webui.restart()
    after = webui.compiled()
    assert (after.counted["compiles"], after.counted["cache_hits"], after.pixel_error(before)) == (0, 2, 0)
    assert after.counted["extra_calls"] == 0


@pytest.mark.inductor
def test_inductor_follows_a_lora_without_a_compile(webui):
    job = {"script_args": [{"backend": "inductor", "wait": True}]}
    plain = webui.compiled(**job)
    swapped = webui.compiled(prompt="a lighthouse <lora:full-size-A:0.8>", **job)
    swapped.assert_same_as(webui.eager(prompt="a lighthouse <lora:full-size-A:0.8>"), "inductor")
    assert (swapped.counted["compiles"], swapped.latent_error(plain) > 1e-3) == (0, True)


@pytest.mark.native
def test_native_follows_a_lora_and_shares_work(webui):
    job = {"script_args": [{"backend": "native"}]}
    plain = webui.compiled(**job)
    swapped = webui.compiled(prompt="a lighthouse <lora:full-size-A:0.8>", **job)
    swapped.assert_same_as(webui.eager(prompt="a lighthouse <lora:full-size-A:0.8>"), "native")
    assert (swapped.counted["recordings"], swapped.latent_error(plain) > 1e-3) == (0, True)
    assert webui.ops_in_unet_graph("64x64", "native") >= {"either", "text_projection", "native_attention"}
