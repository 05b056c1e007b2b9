"""What the nodes say, in an unmodified ComfyUI with narrow models."""

import itertools
import re

import pytest
from real_comfyui import (
    CACHED,
    NARROW_FLUX,
    NARROW_UNET,
    WHOLE,
    Workflow,
    easy_cache,
    freeu,
    lines,
    running,
    write_narrow_models,
)

from helpers import error, eventually

pytestmark = pytest.mark.host
_RUNS = itertools.count()


@pytest.fixture(scope="module")
def comfyui(tmp_path_factory):
    with running(tmp_path_factory, write_narrow_models) as server:
        yield server


def start(file=NARROW_UNET):
    flow = Workflow()
    model, _, vae = flow.checkpoint(file)
    return flow, model, vae


def test_only_a_first_run_tells_of_preparing(comfyui):
    def run():
        flow, model, _ = start()
        flow.sample(flow.OneDiff(model=model), size=96)
        return comfyui.run(flow)

    first, second = run(), run()
    assert re.fullmatch(rf"{WHOLE}\nThis run spent [\d.]+ s preparing\.", first.shown["OneDiff"])
    assert (second.shown["OneDiff"], second.graph_calls, second.eager_calls) == (WHOLE, 2, 0)


def test_the_share_leaves_out_what_ran_outside_the_graphs(comfyui):
    flow, model, _ = start()
    flow.sample(flow.OneDiff(model=flow.Counter(model=model, run=next(_RUNS))))
    said = lines(comfyui.run(flow).shown["OneDiff"])
    assert 50 < int(re.match(r"Compiled (\d+)% of the model", said[0])[1]) <= 100
    assert said[1:] == ["OneDiff does not compile a patch from Counter."]


def test_nothing_is_claimed_without_a_graph_call(comfyui):
    flow, model, _ = start()
    model = flow.OneDiff(model=flow.Hooked(model=model), measure="now")
    flow.ModelGraphSaver(samples=flow.sample(model), model=model, filename_prefix="hooked")
    picture = comfyui.run(flow)
    assert picture.graph_calls == 0 and lines(picture.shown["OneDiff"])[0] == "Nothing was compiled."
    assert picture.shown["ModelGraphSaver"].startswith("Nothing was saved")


def test_nothing_is_claimed_after_cancel(comfyui):
    flow, model, _ = start()
    flow.sample(flow.OneDiff(model=flow.Gated(model=model, call=3, run=next(_RUNS))), steps=4)
    calls, prompt = comfyui.status()["graph_calls"], comfyui.queue(flow)
    eventually(lambda: comfyui.status()["graph_calls"] == calls + 2)
    comfyui.client.post("/interrupt")
    comfyui.client.post("/probe/open")
    comfyui.wait_for(prompt)
    assert comfyui.status()["nodes"] == {"OneDiff": "Cancelled."}


def test_a_run_without_the_node_drops_its_text(comfyui):
    flow, model, _ = start()
    flow.sample(flow.OneDiff(model=model))
    assert comfyui.said(flow)
    flow, model, _ = start()
    flow.OneDiff(model=model)
    flow.sample(model)
    assert comfyui.said(flow) == {}


@pytest.mark.parametrize("steps", [(20, 4), (4, 20)])
def test_a_node_that_feeds_two_samplers_reports_both(steps, comfyui):
    flow, model, _ = start()
    model, latent = flow.OneDiff(model=model, step_cache="balanced"), None
    for count in steps:
        latent = flow.sample(model, steps=count, latent=latent)
    said = lines(comfyui.said(flow)["OneDiff"])
    assert said[:2] == [WHOLE, CACHED]
    assert len(said) == 3 and said[2].startswith("In 1 of 2 passes, the step cache is off because the image has fewer")


def test_model_speedup_keeps_the_settings_of_onediff(comfyui):
    def run(then):
        flow, model, _ = start()
        flow.sample(then(flow, flow.OneDiff(model=model, step_cache="balanced", engine="replay")), steps=20)
        return comfyui.run(flow)

    alone, kept = run(lambda _, model: model), run(lambda flow, model: flow.ModelSpeedup(model=model))
    assert error(kept.latents, alone.latents) == 0
    assert lines(kept.shown["OneDiff"]) == lines(kept.shown["ModelSpeedup"]) == [WHOLE, CACHED]
    replaced = run(lambda flow, model: flow.OneDiff(model=model))
    assert error(replaced.latents, alone.latents) > 1e-4
    assert lines(replaced.shown["OneDiff"]) == [WHOLE, "A later node replaces some of this node's settings."]


def test_savers_and_loaders_say_what_happened(comfyui):
    def said(name, saves):
        flow, plain, vae = start()
        model = flow.ModelGraphLoader(model=plain, graph=name)
        samples = flow.sample(model)
        flow.ModelGraphSaver(samples=samples, model=model if saves else plain, filename_prefix=name)
        flow.VaeGraphSaver(images=flow.VAEDecode(samples=samples, vae=vae), vae=vae, filename_prefix=name)
        return comfyui.said(flow)

    unknown = "No graphs were saved as 'mine', so those that fit are found or built."
    first, second, third = said("mine", False), said("mine", True), said("mine", False)
    assert lines(first["ModelGraphLoader"]) == lines(second["ModelGraphLoader"]) == [WHOLE, unknown]
    assert (second["ModelGraphSaver"], lines(third["ModelGraphLoader"])) == ("Saved as 'mine'.", [WHOLE])
    for text in (first["ModelGraphSaver"], third["ModelGraphSaver"], second["VaeGraphSaver"]):
        assert text.startswith("Nothing was saved")


@pytest.mark.parametrize(
    ("file", "patch", "name"),
    [
        (NARROW_UNET, None, None),
        (NARROW_UNET, freeu, "FreeU_V2"),
        (NARROW_UNET, easy_cache, "EasyCache"),
        (NARROW_FLUX, None, None),
        (NARROW_FLUX, easy_cache, None),  # which stands outside a transformer's blocks
    ],
)
def test_a_patch_is_called_by_its_node(file, patch, name, comfyui):
    flow, model, _ = start(file)
    flow.sample(flow.OneDiff(model=patch(flow, model) if patch else model), size=128)
    picture = comfyui.run(flow)
    share, *remarks = lines(picture.shown["OneDiff"])
    assert picture.graph_calls > 0 and int(re.match(r"Compiled (\d+)%", share)[1]) > 90
    assert remarks == ([f"OneDiff does not compile a patch from {name}."] if name else [])


@pytest.mark.parametrize("patch", [lambda flow, model: flow.Counter(model=model, run=next(_RUNS)), easy_cache])
def test_measuring_compares_both_ways_and_keeps_the_picture(patch, comfyui):
    def run(**more):
        flow, model, _ = start()
        flow.sample(flow.OneDiff(model=patch(flow, model), **more), steps=6, sampler_name="euler_ancestral")
        return comfyui.run(flow)

    run()
    usual, measured = run(), run(measure="now")
    assert error(measured.latents, usual.latents) == 0
    assert usual.graph_calls > 0 and "x" not in usual.shown["OneDiff"]
    headline, fast, plain, difference, share, *_ = measured.shown["OneDiff"].splitlines()
    ratio = float(re.search(r"([\d.]+)x", headline)[1])
    assert headline.startswith("Sped up") <= (ratio > 1) and ("slower" in headline) <= (ratio < 1)
    assert fast.startswith("With OneDiff: ") and plain.startswith("Without: ") and share.startswith("Compiled")
    if patch is easy_cache:  # which begins afresh each time
        assert difference == "The results differ by less than 0.01%."
    assert measured.graph_calls >= 2 * usual.graph_calls
