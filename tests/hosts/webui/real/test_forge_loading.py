"""Narrow models as Forge, Forge Neo and reForge really load them: quantised, offloaded and with LoRAs."""

import json
import os
import subprocess

import pytest
from real_webui import ENVIRONMENT, HERE, is_forge, is_neo, is_reforge, python_of

pytestmark = pytest.mark.host
STEPS = 3
IN_ALL = ["unet", "unet, offloaded, lora", "unet in fp8, lora", "unet in scaled fp8, offloaded, lora"]
IN_FORGE = [
    "unet in fp8, offloaded, online lora",
    "flux, offloaded, lora",
    "flux in fp8, online lora",
    "flux in scaled fp8, offloaded, online lora",
    "flux in fp8, bf16",
    "flux in gguf, bf16, online lora",
    "flux in gguf, offloaded, lora",
    "flux in gguf, online lora",
]
IN_NEO = [
    f"{name}{how}"
    for name in ("chroma", "wan", "qwen", "z-image")
    for how in ("", " in fp8, offloaded, online lora", " in gguf, online lora")
]
VIDEO_VAE = "video vae"
# It keeps values that it derives from weights, and those must follow a LoRA.
ON_NATIVE = ["unet, offloaded, lora, native", "unet in fp8, offloaded, online lora, native"]
CASES = [*IN_ALL, *IN_FORGE, *IN_NEO, *(pytest.param(each, marks=pytest.mark.native) for each in ON_NATIVE)]


def cases_for(folder):
    if is_reforge(folder):
        return [*IN_ALL, ON_NATIVE[0]]
    return (
        [*IN_ALL, *IN_FORGE, *([*IN_NEO, VIDEO_VAE] if is_neo(folder) else ()), *ON_NATIVE] if is_forge(folder) else []
    )


@pytest.fixture(scope="module")
def results(folder, tmp_path_factory, request):
    """One process runs all cases that were selected, since the host takes long to import."""
    selected = {item.callspec.params["case"] for item in request.session.items if item.module is request.module}
    if not (cases := [case for case in cases_for(folder) if case in selected]):
        return {}
    file = tmp_path_factory.mktemp("loading") / "results.json"
    command = [python_of(folder), HERE / "loaded_models.py", folder, file.with_name("cache"), file, *cases]
    done = subprocess.run(command, cwd=folder, env={**os.environ, **ENVIRONMENT}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(file.read_text())


def jobs_of(case, results):
    if case not in results:
        pytest.skip("this fork does not load models so")
    assert isinstance(results[case], list), results[case]
    return results[case]


@pytest.mark.parametrize("case", CASES)
def test_each_block_is_one_graph_and_no_lora_is_lost(case, results, folder):
    jobs, tolerance = jobs_of(case, results), 2e-2 if "bf16" in case else 1e-4
    for job in jobs:
        assert (job["error"] < tolerance, job["eager_calls"], job["breaks"]) == (True, 0, []), job
        # reForge's layers for scaled fp8 may multiply in fp8, so the graph calls them.
        assert bool(job["called"]) == bool(job["notices"]) == (is_reforge(folder) and "scaled" in case), job
        assert job["graph_calls"] == STEPS if case.startswith("unet") else job["graph_calls"] >= 4 * STEPS
    assert jobs[1]["recordings"] == jobs[-1]["compiles"] == 0
    if "lora" in case:
        assert min(job["change"] for job in jobs[1:]) > 5 * tolerance


@pytest.mark.parametrize("case", [VIDEO_VAE])
def test_more_frames_compile_nothing(case, results):
    short, long = jobs_of(case, results)
    assert max(short["error"], long["error"]) < 1e-4
    assert [(job["graph_calls"], job["eager_calls"]) for job in (short, long)] == [(4, 0), (8, 0)]
    assert (short["compiles"], long["compiles"]) == (3, 0)
