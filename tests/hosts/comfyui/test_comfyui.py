"""The nodes in an unmodified ComfyUI."""

import itertools
import re

import pytest
from full_size_models import CHECKPOINT
from layout import DIVIDED_UNET
from real_comfyui import (
    CACHED,
    IP_ADAPTER_PACK,
    SPED_UP,
    TORCH_ATTENTION,
    WHOLE,
    Workflow,
    easy_cache,
    freeu,
    lines,
    running,
    write_models,
)

from helpers import error, eventually
from onediff_sd_webui.cache.store import Store

pytestmark = pytest.mark.host
DEEP_CACHE = {"cache_interval": 3, "cache_layer_id": 0, "cache_block_id": 1, "start_step": 0, "end_step": 1000}
EXACT = 1e-4


@pytest.fixture(scope="module")
def comfyui(tmp_path_factory):
    with running(tmp_path_factory, write_models) as server:
        yield server


def unchanged(_flow, model):
    return model


def sd15(before=unchanged, after=unchanged, **sampling):
    def build(speed_up):
        flow = Workflow()
        flow.sample(after(flow, speed_up(flow, before(flow, flow.checkpoint()[0]))), **sampling)
        return flow

    return build


def flux(dtype="default", before=unchanged, **sampling):
    def build(speed_up):
        flow = Workflow()
        model = before(flow, flow.UNETLoader(unet_name="flux.safetensors", weight_dtype=dtype))
        flow.sample(speed_up(flow, model), flow.prompts(4096), empty="EmptySD3LatentImage", cfg=1, **sampling)
        return flow

    return build


def onediff(**inputs):
    return lambda flow, model: flow.OneDiff(model=model, **inputs)


def lora(name, strength=1.0):
    return lambda flow, model: flow.LoraLoaderModelOnly(
        model=model, lora_name=f"{name}.safetensors", strength_model=strength
    )


def compare(comfyui, build, speed_up=None, eager_calls=0):
    fast, plain = comfyui.run(build(speed_up or onediff())), comfyui.run(build(unchanged))
    assert fast.graph_calls > 0 and plain.graph_calls == 0, fast.shown
    assert eager_calls is None or fast.eager_calls == eager_calls, fast.shown
    assert max(map(error, fast.all, plain.all)) < EXACT
    return fast


def is_all_in_blocks(picture):
    """A transformer's few layers outside its blocks may run as they are."""
    verdict, share, *remarks = lines(picture.shown["OneDiff"])
    return verdict == SPED_UP and int(re.match(r"Compiled (\d+)% of the model", share)[1]) > 85 and not remarks


def test_the_same_latents_and_other_step_counts_need_no_recording(comfyui):
    first, longer = compare(comfyui, sd15()), comfyui.run(sd15(steps=3)(onediff()))
    assert (first.graph_calls, lines(first.shown["OneDiff"])) == (2, [SPED_UP, WHOLE])
    assert (longer.graph_calls, longer.recordings) == (3, 0)
    assert {row["engine"] for row in longer.status["compiled"]} <= {"native", "replay"}


def test_a_branch_without_the_node_is_untouched(comfyui):
    flow = Workflow()
    model = flow.checkpoint()[0]
    flow.sample(flow.OneDiff(model=model))
    flow.sample(model)
    both = comfyui.run(flow)
    assert both.graph_calls == 2
    assert error(both.all[1], comfyui.run(sd15()(unchanged)).latents) == 0


def test_loras_before_and_after_the_node_compile_nothing(comfyui):
    builds = [sd15(), sd15(before=lora("full-size-A")), sd15(after=lora("full-size-B", 0.6)), sd15()]
    for earlier, later in itertools.pairwise([compare(comfyui, build) for build in builds]):
        assert error(later.latents, earlier.latents) > 1e-2
        assert (later.compiles, later.recordings) == (0, 0)


@pytest.mark.parametrize("where", ["before", "after"])
def test_a_patch_on_either_side_of_the_node(where, comfyui):
    patched = compare(comfyui, sd15(**{where: freeu}, size=128))
    assert error(patched.latents, comfyui.run(sd15(size=128)(unchanged)).latents) > 1e-2
    assert lines(patched.shown["OneDiff"])[1:] == ["OneDiff does not compile a patch from FreeU_V2."]
    assert patched.graph_calls == 2 * DIVIDED_UNET
    assert comfyui.run(sd15(**{where: freeu}, size=128)(onediff())).recordings == 0


def test_another_packs_state_in_the_options_does_no_harm(comfyui):
    assert compare(comfyui, sd15(after=lambda flow, model: flow.Stranger(model=model))).graph_calls == 2


def test_a_partly_loaded_model_with_a_lora(comfyui):
    def partly(strength):
        return sd15(lora("full-size-A", strength), lambda flow, model: flow.PartlyLoaded(model=model))

    first, second = compare(comfyui, partly(1.0)), compare(comfyui, partly(0.5))
    assert lines(first.shown["OneDiff"]) == [SPED_UP, WHOLE]
    assert (second.compiles, error(first.latents, second.latents) > 1e-2) == (0, True)


def test_a_lora_that_is_hooked_to_one_prompt(comfyui):
    def build(speed_up):
        flow = Workflow()
        positive, negative = flow.prompts()
        hooks = flow.CreateHookLora(lora_name="full-size-A.safetensors", strength_model=1, strength_clip=0)
        positive = flow.ConditioningSetProperties(cond_NEW=positive, hooks=hooks, strength=1, set_cond_area="default")
        flow.sample(speed_up(flow, flow.checkpoint()[0]), (positive, negative))
        return flow

    assert error(compare(comfyui, build).latents, comfyui.run(sd15()(unchanged)).latents) > 1e-2


def controlled(node_on_the_model):
    def build(speed_up):
        flow = Workflow()
        model, control = flow.checkpoint()[0], flow.ControlNetLoader(control_net_name="control.safetensors")
        if speed_up is not unchanged and not node_on_the_model:
            control = flow.ControlnetSpeedup(control_net=control, inplace=True)
        hint = flow.EmptyImage(width=64, height=64, batch_size=1, color=0x80C040)
        positive, negative = flow.prompts()
        reach = {"strength": 1, "start_percent": 0, "end_percent": 1}
        name, _ = flow.ControlNetApplyAdvanced(
            positive=positive, negative=negative, control_net=control, image=hint, **reach
        )
        flow.sample(speed_up(flow, model) if node_on_the_model else model, ([name, 0], [name, 1]))
        return flow

    return build


@pytest.mark.parametrize(("node_on_the_model", "calls"), [(True, 4), (False, 2)])
def test_controlnet(node_on_the_model, calls, comfyui):
    comfyui.run(controlled(node_on_the_model)(onediff()))  # a control model's first call sets something up
    picture = compare(comfyui, controlled(node_on_the_model))
    assert picture.graph_calls == calls
    assert error(picture.latents, comfyui.run(sd15()(unchanged)).latents) > 1e-2


def test_a_vae(comfyui):
    def build(speed_up):
        flow = Workflow()
        model, _, vae = flow.checkpoint()
        vae = vae if speed_up is unchanged else flow.VaeSpeedup(vae=vae)
        images = flow.VAEDecode(samples=flow.sample(model, steps=1), vae=vae)
        flow.keep(flow.VAEEncode(pixels=images, vae=vae))
        return flow

    fast, plain = comfyui.run(build(None)), comfyui.run(build(unchanged))
    assert (fast.graph_calls, fast.eager_calls, plain.graph_calls) == (2, 0, 0)
    assert lines(fast.shown["VaeSpeedup"]) == ["Compiled 100% of the VAE, counted by weights."]
    assert error(fast.all[1], plain.all[1]) < 1e-2  # the encoder's result is sampled


@pytest.mark.parametrize("sampler", ["dpmpp_2m", "euler_ancestral"])
def test_the_step_cache(sampler, comfyui):
    build = sd15(steps=12, sampler_name=sampler)
    cached, exact = comfyui.run(build(onediff(step_cache="balanced"))), comfyui.run(build(onediff()))
    assert lines(cached.shown["OneDiff"]) == [SPED_UP, WHOLE, CACHED]
    assert EXACT < error(cached.latents, exact.latents) < 0.7


def test_it_steps_aside_for_comfyuis_own_skipping(comfyui):
    picture = compare(comfyui, sd15(after=easy_cache), onediff(step_cache="light"), eager_calls=None)
    assert "EasyCache already skips steps" in picture.shown["OneDiff"]


def test_it_steps_aside_for_torch_compile_model(comfyui):
    flow = sd15(before=lambda flow, model: flow.TorchCompileModel(model=model, backend="cudagraphs"))(onediff())
    picture = comfyui.run(flow)
    assert picture.graph_calls == 0 and "because TorchCompileModel is on" in picture.shown["OneDiff"]
    assert error(picture.latents, comfyui.run(sd15()(unchanged)).latents) < EXACT


def test_an_interrupt_leaves_nothing_behind(comfyui):
    calls, prompt = comfyui.status()["graph_calls"], comfyui.queue(sd15(steps=500)(onediff()))
    eventually(lambda: comfyui.status()["graph_calls"] > calls)
    comfyui.client.post("/interrupt").raise_for_status()
    assert "execution_interrupted" in [kind for kind, _ in comfyui.wait_for(prompt)["status"]["messages"]]
    assert (comfyui.status()["held_bytes"], comfyui.client.get("/probe").json()) == (0, {"left_behind": 0})
    compare(comfyui, sd15())


def test_unloading_frees_all_that_is_held(comfyui):
    assert comfyui.run(sd15()(onediff(engine="replay"))).status["held_bytes"] > 0

    def after(flag):
        """Asked each time, since ComfyUI misses a request that comes while it collects garbage."""
        comfyui.client.post("/free", json={flag: True}).raise_for_status()
        return comfyui

    eventually(lambda: after("unload_models").status()["held_bytes"] == 0)
    eventually(lambda: after("free_memory").client.get("/probe/models").json() == 0)


def test_the_originals_int8_loader_prompt_node_and_difference(comfyui):
    flow = Workflow()
    ignored = {"model_path": "gone.pt", "compile": "enable"}
    name, _ = flow.OneDiffQuantCheckpointLoaderSimpleAdvanced(ckpt_name=CHECKPOINT, vae_speedup="disable", **ignored)
    prompts, _ = flow.CLIPTextEncodePromptStyle(text_positive="a", text_negative="", style="base", clip=[name, 1])
    latents = flow.sample([name, 0])
    flow.nodes[latents[0]]["inputs"].update(positive=[prompts, 0], negative=[prompts, 1])
    images = flow.VAEDecode(samples=latents, vae=[name, 2])
    difference, _ = flow.ShowImageDiff(images1=images, images2=images)
    picture = comfyui.run(flow)
    assert picture.graph_calls and "int8" in picture.shown[name].lower()
    assert picture.shown[prompts].startswith("No style was added")
    assert picture.shown[difference] == "Colours differ by 0 of 255 at most."


@pytest.mark.parametrize(
    ("node", "inputs", "mode"),
    [
        ("ImageOnlyOneDiffQuantCheckpointLoaderAdvanced", {"model_path": "gone.pt", "compile": "enable"}, "int8"),
        ("OneDiffDeepCacheCheckpointLoaderSimple", {"static_mode": "enable", **DEEP_CACHE}, "step cache"),
    ],
    ids=["video in int8", "DeepCache"],
)
def test_the_originals_older_loaders(comfyui, node, inputs, mode):
    flow = Workflow()
    name, _ = getattr(flow, node)(ckpt_name=CHECKPOINT, vae_speedup="disable", **inputs)
    flow.VAEDecode(samples=flow.sample([name, 0]), vae=[name, 2])
    picture = comfyui.run(flow)
    assert picture.graph_calls and mode in picture.shown[name].lower()


def test_the_originals_loader_and_boosters(comfyui):
    flow = Workflow()
    places = {"cache_layer_id": 0, "cache_block_id": 1, "start_step": 0, "end_step": 1000}
    shares = {"quantized_conv_percentage": 100, "quantized_linear_percentage": 0}
    limits = {"conv_compute_density_threshold": 100, "linear_compute_density_threshold": 300}
    compiler = {"fullgraph": False, "dynamic": None, "backend": "inductor", "mode": "max-autotune", "docs_link": ""}
    booster = flow.OneDiffModelBooster(
        deepcache_booster=flow.OneFlowDeepcacheBooster(cache_interval=5, **places),
        quantization_booster=flow.OneDiffOnlineQuantizationBooster(**shares, **limits),
        torchcompile_booster=flow.OneDiffTorchCompileBooster(**compiler, disable=True),
    )
    name, _ = flow.OneDiffCheckpointLoaderSimple(ckpt_name=CHECKPOINT, vae_speedup="enable", custom_booster=booster)
    images = flow.VAEDecode(
        samples=flow.sample([name, 0], steps=10), vae=flow.VaeGraphLoader(vae=[name, 2], graph="gone.graph")
    )
    flow.VaeGraphSaver(images=images, vae=[name, 2], filename_prefix="vae")
    picture = comfyui.run(flow)
    assert (picture.graph_calls, picture.eager_calls) == (11, 0)
    assert lines(picture.shown[name]) == [
        f"In 1 of 2 passes: {SPED_UP}",  # only a denoiser's step has a figure
        "Compiled 100% of the model and 100% of the VAE, counted by weights.",
        "Slightly changed by step cache (strong).",
    ]
    assert picture.shown["VaeGraphSaver"] == "Saved as 'vae'."


@pytest.mark.parametrize("dtype", ["default", "fp8_e4m3fn"])
def test_flux_follows_a_lora_without_a_compile(dtype, comfyui):
    plain, changed = compare(comfyui, flux(dtype)), compare(comfyui, flux(dtype, lora("flux")))
    assert is_all_in_blocks(plain), plain.shown
    assert (changed.compiles, error(changed.latents, plain.latents) > 1e-3) == (0, True)


@pytest.mark.parametrize("kind", ["PartlyLoaded", "AttentionOverride"])
def test_flux_with_a_patch(kind, comfyui):
    def patch(flow, model):
        return getattr(flow, kind)(model=lora("flux")(flow, model))

    picture = compare(comfyui, flux(before=patch))
    assert is_all_in_blocks(picture) if kind == "PartlyLoaded" else kind in picture.shown["OneDiff"], picture.shown


@pytest.mark.parametrize("order", [(True, False), (False, True)], ids=["adapter first", "adapter last"])
def test_one_name_for_workflows_with_and_without_an_ip_adapter(order, comfyui):
    if not (comfyui.folder / "custom_nodes" / IP_ADAPTER_PACK).is_dir():
        pytest.skip(f"ComfyUI does not have {IP_ADAPTER_PACK}")
    name = "../../unet"

    def run(has_adapter, node=None):
        flow = Workflow()
        model = flow.checkpoint()[0]
        if has_adapter:
            embeds = {
                f"{kind[:3]}_embed": flow.IPAdapterLoadEmbeds(embeds=f"{kind}.ipadpt")
                for kind in ("positive", "negative")
            }
            how = {"weight": 1, "weight_type": "linear", "start_at": 0, "end_at": 1, "embeds_scaling": "V only"}
            adapter = flow.IPAdapterModelLoader(ipadapter_file="ip-adapter_sd15.safetensors")
            model = flow.IPAdapterEmbeds(model=model, ipadapter=adapter, **embeds, **how)
        if node == "save":
            model = flow.ModelSpeedup(model=model, inplace=True)
            flow.ModelGraphSaver(samples=flow.sample(model), model=model, filename_prefix=name)
        else:
            flow.sample(flow.ModelGraphLoader(model=model, graph=name) if node else model)
        return comfyui.run(flow)

    store = Store(comfyui.data / "cache/onediff")
    for entry in store.entries():
        entry.path.unlink()
    expected = {has_adapter: run(has_adapter).latents for has_adapter in order}
    assert error(expected[True], expected[False]) > 1e-2
    engines = {}
    for node in ("save", "load"):
        comfyui.stop()
        comfyui.start(TORCH_ATTENTION)
        for has_adapter in order:
            picture = run(has_adapter, node)
            assert error(picture.latents, expected[has_adapter]) < EXACT
            # On a busy machine `auto` keeps no timing, and may choose another engine after a restart.
            chosen = {row["engine"] for row in picture.status["compiled"]}
            if engines.setdefault(has_adapter, chosen) == chosen:
                assert (picture.compiles > 0) == (node == "save")
            shown = picture.shown["ModelSpeedup" if node == "save" else "ModelGraphLoader"]
            # Its patch of the middle block is at a place that only some versions of ComfyUI have.
            said = re.search("not compile (1[56]) layers that IP-?Adapter" if has_adapter else WHOLE, shown)
            assert said, shown
            # A patched transformer runs three groups of layers and five projections, in the place of one graph.
            calls_per_step = DIVIDED_UNET + int(said[1]) * (3 + 5 - 1) if has_adapter else 1
            assert (picture.graph_calls, picture.eager_calls) == (2 * calls_per_step, 0)
    assert not store.damaged() and any(name in entry.about.labels for entry in store.entries())
    assert not list(comfyui.data.parent.glob("**/unet*.graph")) and not (comfyui.data / "unet").exists()


def test_attention_that_chunks_by_free_memory(comfyui):
    comfyui.stop()
    comfyui.start("--use-quad-cross-attention")
    assert compare(comfyui, sd15()).graph_calls == 2
    assert is_all_in_blocks(compare(comfyui, flux()))
