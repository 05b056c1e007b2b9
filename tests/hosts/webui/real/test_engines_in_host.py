"""The engines other than replay, and auto, in a real WebUI."""

import concurrent.futures

import psutil
import pytest

from helpers import eventually, is_dead, workers

pytestmark = pytest.mark.host
SMALL = {"width": 64, "height": 64}
ENGINES = [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("native", "inductor", "oneflow")]


def on(webui, backend, wait=True, **job):
    return webui.compiled(script_args=[{"backend": backend, "wait": wait}], **{**SMALL, **job})


def builds_end(webui):
    eventually(lambda: not webui.status()["building"], 900)


@pytest.mark.parametrize("family", ["sd1", "sdxl"])
@pytest.mark.parametrize("engine", ENGINES)
def test_an_engine_follows_loras_without_a_compile(engine, family, webui):
    prompts = ("a fox", f"a fox <lora:{family}-A:0.8>", "a fox")
    jobs = [{"prompt": prompt, "checkpoint": f"{family}.safetensors"} for prompt in prompts]
    jobs += [{"checkpoint": "other-sd1.safetensors"}] if family == "sd1" else []
    first, *later = (pictures := [on(webui, engine, **job) for job in jobs])
    for picture, job in zip(pictures, jobs, strict=True):
        picture.assert_same_as(webui.eager(**job, **SMALL), engine)
    assert later[0].latent_error(first) > 1e-3
    assert [picture.counted["compiles"] for picture in later] == [0] * len(later)


def test_auto_makes_the_first_image_and_builds_nothing_slow(webui):
    picture = on(webui, "auto", wait=False, width=72)
    assert set(picture.engine.split(" + ")) <= {"native", "replay"}  # which one depends on each part's size
    picture.assert_same_as(webui.eager(width=72, height=64), picture.engine)
    assert picture.status["building"] == []


@pytest.mark.native
@pytest.mark.parametrize(
    ("wish", "engine", "summary"),
    [
        ("slow engines", "eager", "OneDiff stepped aside for the UNet and the VAE decoder, because it was not faster"),
        ("native loses", "replay", "Sped up: 2.0x on this machine."),
        ("native loses a block", "replay", "Compiled."),
    ],
)
def test_what_loses_is_dropped_before_the_first_image(wish, engine, summary, webui):
    settings = {"onediff_compiler_caches_path": str(webui.data / wish)}
    job = {"probe": wish, "prompt": "a fox <lora:sd1-A:0.8>", "settings": settings}
    first, second = (on(webui, "auto", wait=False, **job) for _ in range(2))
    assert (first.engine, second.engine, second.latent_error(first)) == (engine, engine, 0)
    assert first.latent_error(webui.eager(prompt=job["prompt"], **SMALL)) <= (0 if engine == "eager" else 1e-4)
    assert (second.counted["graph_calls"] > 0, second.counted["extra_calls"]) == (engine != "eager", 0)
    assert second.status["summary"].startswith(summary) and second.left_behind == 0
    assert second.status["speedup"] == (2 if "2.0x" in summary else None)


@pytest.mark.inductor
def test_interrupt_ends_a_wait_and_the_build_takes_over_later_and_survives_a_restart(webui):
    eager = webui.eager(width=80, height=64)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waiting = pool.submit(on, webui, "inductor", width=80)
        eventually(lambda: webui.status()["building"])
        webui.client.post("/sdapi/v1/interrupt")
        assert waiting.result().engine == "replay"
    meanwhile = on(webui, "inductor", wait=False, width=80)
    meanwhile.assert_same_as(eager, "replay")
    assert "inductor is being built" in meanwhile.comments
    builds_end(webui)
    built = on(webui, "inductor", wait=False, width=80)
    built.assert_same_as(eager, "inductor")
    assert "OneDiff: inductor, SD1 UNet 80x64: built in" in webui.log.read_text()

    webui.restart()
    with webui.setting(onediff_compiler_backend="nexfort"):
        again = webui.generate(script_name="onediff_diffusion_model", width=80, height=64)
    assert (again.engine, again.counted["compiles"], again.pixel_error(built)) == ("inductor", 0, 0)


@pytest.mark.oneflow
def test_a_killed_oneflow_worker_costs_no_image_and_none_outlives_a_killed_webui(webui):
    eager, host = webui.eager(**SMALL), webui._process.pid
    on(webui, "oneflow").assert_same_as(eager, "oneflow")
    for worker in workers("oneflow.server", host):
        worker.kill()
    on(webui, "oneflow", wait=False).assert_same_as(eager, "replay")
    builds_end(webui)
    on(webui, "oneflow", wait=False).assert_same_as(eager, "oneflow")
    family = psutil.Process(host).children(recursive=True)
    assert len(workers("oneflow.server", host)) == 2
    webui.restart()
    eventually(lambda: all(map(is_dead, family)))


@pytest.mark.inductor
def test_blocks_and_the_vaes_encoder_are_built_too(webui):
    job = {"mode": "img2img", "probe": "wrapped unet"}
    picture = on(webui, "inductor", **job)
    picture.assert_same_as(webui.eager(**job, **SMALL), "inductor")
    built = {(row["part"], row["whole"]) for row in picture.status["compiled"] if row["engine"] == "inductor"}
    assert built >= {("UNet", False), ("VAE encoder", True)}


@pytest.mark.native
@pytest.mark.parametrize(
    "job",
    [
        {"mode": "img2img", "probe": "wrapped unet"},
        {"enable_hr": True, "hr_scale": 1.5, "denoising_strength": 0.6, "width": 136, "height": 200, "batch_size": 2},
        {"prompt": "[a fox:a tower:0.5] AND a hill", "negative_prompt": "fog, " * 60, "tiling": True},
    ],
    ids=["blocks", "sizes", "prompts"],
)
def test_the_native_kernels_take_any_job(job, webui):
    on(webui, "native", **job).assert_same_as(webui.eager(**{**SMALL, **job}), "native")


@pytest.mark.native
def test_the_hosts_own_unet_shares_work_and_a_restart_gives_the_same_pixels(webui):
    first = on(webui, "native", width=88)
    assert webui.ops_in_unet_graph("88x64", "native") >= {"either", "text_projection", "native_attention"}
    webui.restart()
    again = on(webui, "native", width=88)
    assert (again.engine, again.counted["compiles"], again.latent_error(first)) == ("native", 0, 0)
