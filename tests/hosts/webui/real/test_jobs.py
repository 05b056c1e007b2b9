"""What people do beyond plain txt2img, with what A1111 itself offers."""

import pytest
from layout import DIVIDED_UNET, with_divided_transformers
from PIL import Image
from real_webui import encoded
from seeded_weights import LORA_KINDS

pytestmark = pytest.mark.host
HIRES = {"enable_hr": True, "hr_scale": 1.25, "denoising_strength": 0.6}
HYPERNETWORK = {"prompt": "a lighthouse<hypernet:hyper:1>"}
HYPERTILE = {"settings": {"hypertile_enable_unet": True, "hypertile_max_tile_unet": 128}}
MASK = encoded(Image.radial_gradient("L"))
PARTLY = "replay (partly eager)"

COMPILED = {
    "any size and batch": {"width": 136, "height": 200, "batch_size": 2, "n_iter": 2},
    "hires with its own LoRA": {**HIRES, "hr_prompt": "a fox<lora:sd1-B:1>"},
    "hires through the VAE": {**HIRES, "hr_upscaler": "Lanczos"},
    "hires with a checkpoint loaded in place": {**HIRES, "hr_checkpoint_name": "sd1.ckpt"},
    "hires with another family": {**HIRES, "hr_checkpoint_name": "sdxl.safetensors", "hr_prompt": "<lora:sdxl-A:1>"},
    "refiner loaded in place": {"refiner_checkpoint": "sd1.ckpt", "refiner_switch_at": 0.5},
    "refiner with a new UNet": {"refiner_checkpoint": "other-sd1.safetensors", "refiner_switch_at": 0.5},
    "a mask": {"mode": "img2img", "mask": MASK},
    "an inpainting checkpoint": {"mode": "img2img", "mask": MASK, "checkpoint": "sd1-inpainting.safetensors"},
    "instruct-pix2pix": {"mode": "img2img", "image_cfg_scale": 1.5, "checkpoint": "sd1-pix2pix.safetensors"},
    "unequal prompts": {"prompt": "a tower, " * 60, "negative_prompt": "fog, " * 60},
    "padded prompts": {"negative_prompt": "fog, " * 60, "settings": {"pad_cond_uncond": True}},
    "AND": {"prompt": "a lighthouse AND a storm :0.6"},
    "prompt editing": {"prompt": "a [lighthouse:" + "tall tower, " * 30 + ":0.5] in [fog|rain]"},
    "skipped negatives": {"s_min_uncond": 15, "steps": 6, "settings": {"skip_early_cond": 0.2}},
    "unbatched negatives": {"settings": {"batch_cond_uncond": False}},
    "tiling": {"tiling": True},
    "upcast attention": {"settings": {"upcast_attn": True}},
    "manual cast": {"probe": "manual cast"},
}


@pytest.mark.parametrize("name", COMPILED)
def test_it_is_compiled_throughout(name, webui):
    webui.compiled()
    assert webui.compare(**COMPILED[name]).counted["eager_calls"] == 0


def test_both_hires_passes_are_compiled(webui):
    picture = webui.compare(**HIRES)
    assert picture.calls == (4 + 4 + 1, 0)
    assert {"256x256", "320x320"} <= {row["size"] for row in picture.status["compiled"] if row["part"] == "UNet"}


def test_every_sampler(webui):
    names = [sampler["name"] for sampler in webui.client.get("/sdapi/v1/samplers").json()]
    assert len(names) >= 20
    for name in names:
        job = {"sampler_name": name, "width": 64, "height": 64, "cfg_scale": 2}
        # Its steps depend on its own error estimate, which on seeded weights would take hundreds of them.
        job.update({"mode": "img2img", "denoising_strength": 0.26} if name == "DPM adaptive" else {})
        assert webui.compare(**job).counted["eager_calls"] == 0, name


@pytest.mark.parametrize("name", ["Doggettx", "InvokeAI", "V1 - original v1", "sub-quadratic", "sdp-no-mem", "None"])
def test_every_attention_optimiser_gives_the_same_graphs(name, webui):
    webui.compiled()
    with webui.setting(cross_attention_optimization=name):
        picture = webui.compare()
    assert picture.counted["recordings"] >= 1
    assert picture.counted["compiles"] <= 1  # some leave the VAE its own way to write SiLU


def test_upcast_sampling(webui):
    job = {"width": 128, "height": 128}
    exact, eager = webui.eager(**job), webui.eager(**job, probe="upcast sampling")
    compiled = webui.compiled(**job, probe="upcast sampling")
    assert 1e-4 < compiled.latent_error(exact) <= 2 * eager.latent_error(exact)
    # In the first step the WebUI converts some layers for good.
    assert compiled.calls in [(5, 0), (4, 1)], compiled.comments


@pytest.mark.parametrize("keeps_fp16", [False, True])
def test_fp8_storage(keeps_fp16, webui):
    jobs = [{"width": 128, "height": 128, "prompt": f"a lighthouse{lora}"} for lora in ("", "<lora:sd1-A:1>")]
    exact = [webui.eager(**job) for job in jobs]
    with webui.setting(fp8_storage="Enable", cache_fp16_weight=keeps_fp16):
        for job, reference in zip(jobs, exact, strict=True):
            compiled, eager = webui.compiled(**job), webui.eager(**job)
            assert "FP8 weight" in compiled.infotext
            assert compiled.calls == (5, 0), compiled.comments
            assert compiled.latent_error(reference) <= 2 * eager.latent_error(reference)
    assert compiled.counted["compiles"] == 0
    webui.eager(checkpoint="other-sd1.safetensors")  # so that the next job loads exact weights


@pytest.mark.parametrize("kind", LORA_KINDS)
def test_each_kind_of_network_that_the_host_merges(kind, webui):
    plain = webui.compiled()
    merged = webui.compare(prompt=f"a lighthouse<lora:kind-{kind}:0.8>")
    assert merged.latent_error(plain) > 1e-2
    assert "Networks with errors" not in merged.comments
    assert merged.counted["compiles"] == 0
    assert webui.compiled().latent_error(plain) == 0


def test_a_vae_switch(webui):
    own = webui.compiled("img2img")
    other = webui.compare("img2img", settings={"sd_vae": "other-vae.safetensors"})
    assert other.pixel_error(own) > 20
    assert (other.calls, other.counted["compiles"]) == ((6, 0), 0)
    assert webui.compiled("img2img").pixel_error(own) == 0


def test_the_vaes_retry_in_fp32(webui):
    retries = webui.log.read_text().count("will now convert VAE")
    picture = webui.compare(probe="vae overflow", engine=PARTLY, width=64, height=64)
    assert webui.log.read_text().count("will now convert VAE") == retries + 2
    assert picture.calls == (5, 1)  # a NaN cannot verify a graph


@pytest.mark.parametrize(
    ("job", "cause", "kinds", "calls_per_step"),
    [
        # One narrow transformer is divided into two attentions and a feed-forward.
        ({"probe": "late patch"}, "late_patch in extensions/probe", {"0"}, DIVIDED_UNET - 1 + 3),
        # Each has two projections of its own, and four for each patched attention.
        (HYPERNETWORK, "hypernetwork", {"attn1", "attn2"}, with_divided_transformers(1, 2 + 2 * 4)),
        (HYPERTILE, "hypertile", {"attn1"}, with_divided_transformers(2, 2 + 4)),
    ],
)
def test_only_a_patch_runs_outside_the_graph(job, cause, kinds, calls_per_step, webui):
    webui.compiled()
    patched = webui.compare(engine=PARTLY, **job)
    assert (patched.calls, patched.patched_kinds) == ((4 * calls_per_step + 1, 0), kinds), patched.comments
    assert cause in patched.comments
    assert any(cause in notice and "UNet" in notice for notice in patched.status["job_notices"])
    assert patched.latent_error(webui.compare()) > 1e-3


def test_token_merging(webui):
    """Rounding can tip its choice between two tokens. The host's own attention optimisers differ by 5e-4 for that."""
    job = {"settings": {"token_merging_ratio": 0.3}}
    merged, eager = webui.compiled(**job), webui.eager(**job)
    assert merged.latent_error(eager) < 2e-3 < merged.latent_error(webui.compare()) / 10
    assert merged.pixel_error(eager) <= 2
    assert (merged.engine, "tomesd" in merged.comments) == (PARTLY, True)
    assert (merged.counted["eager_calls"], merged.patched_kinds, len(merged.patched)) == (0, {"0"}, 16)
    # There are more where Hypertile has left its wrappers, since a wrapped attention is divided too.
    assert merged.counted["graph_calls"] in [4 * with_divided_transformers(*each) + 1 for each in ((3, 2), (2, 2 + 4))]


def test_blocks_are_compiled_under_a_replaced_forward(webui):
    assert webui.compare(probe="wrapped unet").calls == (4 * DIVIDED_UNET + 1, 0)


def test_unmerged_loras_take_effect(webui):
    job = {"prompt": "a lighthouse<lora:sd1-A:1>"}
    merged = webui.compare(**job)
    unmerged = webui.compiled(**job, settings={"lora_functional": True})
    assert unmerged.latent_error(merged) < 1e-4
    assert "Lora/Networks: use old method" in unmerged.comments
    # This LoRA leaves only the time embedding, the output layers and the VAE alone.
    assert (unmerged.calls, unmerged.counted["recordings"]) == ((4 * 2 + 1, 0), 3)
    assert webui.compare(**job).latent_error(merged) == 0


@pytest.mark.parametrize("end", ["interrupt", "skip", "failure"])
def test_a_job_that_ends_early_leaves_nothing_behind(end, webui):
    before = webui.eager()
    assert webui.compiled().status["held_bytes"] > 0
    response = webui.post(script_name="OneDiff", probe=end)
    assert ("fails on purpose" in response.text, response.status_code == 200) == (end == "failure", end != "failure")
    assert (webui.status()["held_bytes"], webui.client.get("/probe").json()["left_behind"]) == (0, 0)
    assert webui.eager().latent_error(before) == 0
    webui.compiled().assert_same_as(before)


def test_unloading_frees_what_was_held(webui):
    before = webui.compiled()
    assert before.status["held_bytes"] > 0
    webui.client.post("/sdapi/v1/unload-checkpoint").raise_for_status()
    assert webui.status()["held_bytes"] == 0
    webui.client.post("/sdapi/v1/reload-checkpoint").raise_for_status()
    assert webui.compare().latent_error(before) == 0


def test_discarded_models_are_freed(webui):
    def after_a_round():
        for family in ("sdxl", "sd2", "sd1"):
            webui.compiled(checkpoint=f"{family}.safetensors", steps=1, override_settings_restore_afterwards=False)
        return webui.memory()

    first, second = after_a_round(), after_a_round()
    assert second["compiled_models"] == 2
    assert second["tensor_bytes"] <= first["tensor_bytes"] + 1e6


@pytest.mark.parametrize(("flag", "calls_per_step"), [("--medvram", 1), ("--lowvram", DIVIDED_UNET)])
def test_offloading(flag, calls_per_step, launch):
    with launch("--nowebui", flag) as webui:
        for mode, vae_calls in (("txt2img", 1), ("img2img", 2)):
            picture = webui.compare(mode, prompt="a lighthouse<lora:sd1-A:1>")
            assert picture.calls == (4 * calls_per_step + vae_calls, 0)
            assert picture.status["held_bytes"] == 0
