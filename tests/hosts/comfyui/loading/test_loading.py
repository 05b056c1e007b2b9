"""The node on models as people load them: in a real ComfyUI, and in its double, which needs no set-up."""

import os
import sys
from pathlib import Path

import pytest
from inside import HERE, ON_A_GPU, Inside

REAL_MODELS = ("flux", "zimage", "qwen", "wan", "ltx2", "sdxl")
LOADS = (
    *("plain", "plain+lora", "fp8", "fp8+lora", "fp8mm", "int8", "int8+lora", "offloaded+lora", "offloaded+fp8+lora"),
    *("dynamic", "dynamic+lora", "dynamic+fp8+lora", "dynamic+fp8mm+lora", "dynamic+int8+lora"),
)
OLDER_FP8 = ("fp8cast+lora", "fp8fast", "offloaded+fp8cast+lora", "dynamic+fp8cast+lora", "dynamic+fp8fast+lora")
TIGHT = {"fits": 0.5, "evicts": True}
needs_the_stand_in = pytest.mark.skipif(ON_A_GPU, reason="it controls the stand-in for the card")


def on(*real_models, double=True):
    cases = [pytest.param(each, marks=pytest.mark.host) for each in real_models]
    return pytest.mark.parametrize("model", [*["double"] * double, *cases])


def limit_for(load):
    """Activations that are rounded to 8 bits magnify a difference in the last bit."""
    return 5e-2 if any(word in load for word in ("int8", "fp8mm", "fp8fast")) else 1e-2 if ON_A_GPU else 1e-5


@pytest.fixture(scope="module")
def processes():
    yield (started := {})
    for each in started.values():
        each.close()


@pytest.fixture
def run(model, processes):
    """Calls a function in the process of the model's ComfyUI, with the model's name first."""
    is_double, folder = model == "double", os.environ.get("ONEDIFF_TEST_COMFYUI")
    if is_double and ON_A_GPU:
        pytest.skip("the double has no GPU")
    if not (is_double or folder):
        pytest.skip("ONEDIFF_TEST_COMFYUI names no ComfyUI")
    if is_double not in processes:
        processes[is_double] = Inside(sys.executable, HERE / "double") if is_double else Inside.of(Path(folder))

    def call(function, *args, needs, **kwargs):
        if not processes[is_double]("narrow_models.can_load", model, needs):
            pytest.skip(f"this ComfyUI cannot load {model} as {needs}")
        return processes[is_double](function, model, *args, **kwargs)

    return call


def assert_warm(counters):
    assert (counters["recordings"], counters["eager_calls"]) == (0, 0)
    assert counters["graph_calls"]


def assert_compiled(facts, load):
    first, second = facts["first"], facts["second"]
    assert max(first["error"], second["error"]) < limit_for(load)
    assert (first["eager_calls"], facts["breaks"]) == (0, []), facts["notices"]
    assert_warm(second)
    assert facts["sped_up"] == ["UNet"] or set(facts["blocks"]) <= set(facts["sped_up"])
    assert facts["outside"] < 0.05 or ON_A_GPU  # where a single layer is no region
    if "fp8fast" not in load:
        assert facts["called_whole"] == (facts["block_layers"] if limit_for(load) == 5e-2 else 0)
    assert (facts["same_order"], facts["pins"]) == (True, 0)
    assert bool(facts["fetches"]) == ("dynamic" in load and not ON_A_GPU)
    assert "lora" not in load or facts["lora_effect"] > 3 * limit_for(load)


@on(*REAL_MODELS)
@pytest.mark.parametrize("load", LOADS)
def test_a_block_is_one_graph(run, load):
    assert_compiled(run("cases.compare", load, needs=load), load)


@on("flux", "sdxl", double=False)
@pytest.mark.parametrize("load", OLDER_FP8)
def test_fp8_without_scales(run, load):
    assert_compiled(run("cases.compare", load, needs=load), load)


@needs_the_stand_in
@on(*REAL_MODELS)
@pytest.mark.parametrize("load", ["dynamic+lora", "dynamic+fp8+lora", "dynamic+int8+lora"])
def test_a_card_that_holds_half_and_evicts_whatever_is_released(run, load):
    assert_compiled(run("cases.compare", load, card=TIGHT, needs=load), load)


@on("flux", "sdxl", double=False)
@pytest.mark.native
def test_fused_kernels_read_no_released_weight(run):
    facts = run("cases.compare", "dynamic+lora", engine="native", card=TIGHT, needs="dynamic")
    assert_compiled(facts, "dynamic+lora")
    assert "native" in facts["engines"]


@needs_the_stand_in
@on("flux", "ltx2", "sdxl")
@pytest.mark.parametrize("load", ["dynamic+lora", "dynamic+fp8+lora", "dynamic+int8+lora"])
def test_eviction_in_the_middle_of_a_job(run, load):
    facts = run("cases.evicted_in_a_job", load, needs=load)
    assert facts["error"] < limit_for(load)
    assert facts["pins"] == 0
    assert_warm(facts)


@on("flux", "sdxl")
@pytest.mark.parametrize("load", ["dynamic", "plain"])
def test_models_and_loras_that_take_turns(run, load):
    facts = run("cases.in_turns", load, needs=load)
    assert facts["error"] < limit_for(load) < facts["least_difference"] / 3
    assert_warm(facts)


@needs_the_stand_in
@on("ltx2", "sdxl")
@pytest.mark.parametrize("how", ["error", "cancel in a layer", "cancel"])
def test_no_weight_stays_fetched_after_a_stop(run, model, how):
    facts = run("cases.stopped", "dynamic+lora", how, needs="dynamic")
    assert facts["pins_then"] > 0 == facts["pins"]
    if how == "error":  # ComfyUI's own code answers that call
        assert facts["error_meanwhile"] < limit_for("plain")
    else:  # by the next graph at the latest, and a UNet is one
        assert facts["is_cancelled"]
        assert facts["steps_made"] < 1 or (facts["steps_made"], model, how) == (1, "sdxl", "cancel")
    assert facts["error"] < limit_for("plain")
    assert_warm(facts)


@on(*REAL_MODELS)
@pytest.mark.parametrize("load", ["plain", "dynamic+lora"])
def test_blocks_stay_compiled_around_an_attention_override(run, model, load):
    for other in ["override", *["containers"] * (model == "double")]:
        facts = run("cases.beside", load, other, needs=load)
        assert facts["error"] < limit_for(load) < facts["effect"] / 3
        assert facts["same_calls"]
        assert_warm(facts)
        inner = ".transformer_blocks.0" * (model == "sdxl")  # its SpatialTransformers run their own code
        compiled = {each.removesuffix(inner) for each in facts["sped_up"]}
        assert set(facts["blocks"]) <= compiled
        assert any(each.startswith("a part of") for each in facts["breaks"])
        assert not any("overrides" in each for each in facts["notices"])  # they name its author, and not us


@on("flux", "wan", "sdxl", double=False)
@pytest.mark.parametrize("load", ["plain", "dynamic+lora"])
def test_blocks_stay_compiled_beside_easycache(run, load):
    facts = run("cases.beside", load, "EasyCache", needs=load)
    assert facts["error"] < limit_for(load) < facts["effect"] / 3
    assert facts["recordings"] == 0
    assert set(facts["blocks"]) <= set(facts["sped_up"]) - set(facts["breaks"])


@needs_the_stand_in
@on("wan")
@pytest.mark.parametrize(
    ("what", "words"),
    [
        ("a pack's fetch", "layers that the library node_cases changes"),
        ("a renamed fetch", "layers that ComfyUI itself changes"),
        ("a pack's layer", "The work between them is compiled."),
        ("a compiler without a switch", "Nothing was compiled."),
    ],
)
def test_unknown_code_gives_comfyuis_own_picture_and_true_words(run, what, words):
    facts = run("node_cases.beside_the_unknown", what, needs="dynamic")
    assert facts["error"] < limit_for("plain")
    assert (facts["calls"], facts["recordings"]) == (facts["calls_alone"], 0)
    assert words in facts["text"]
    assert "100%" not in facts["text"]


@needs_the_stand_in
@on("wan")
def test_the_comfy_compiler_is_paused_only_while_graphs_run(run):
    facts = run("node_cases.beside_the_unknown", "the compiler", needs="dynamic")
    assert (facts["calls_alone"], facts["calls"], facts["calls_afterwards"]) == (3, 0, 3)
    assert_warm(facts)


@on("wan")
@pytest.mark.parametrize("load", ["plain", "offloaded", "dynamic"])
def test_the_node_tells_its_own_client_and_leaves_nothing_attached(run, load):
    facts = run("node_cases.texts_of_a_run", load, needs=load)
    assert {(node, client) for _, node, client in facts["texts"]} == {("7", "client")}
    assert any(text.startswith("Preparing the Transformer: block 2 of") for text, *_ in facts["texts"])
    assert facts["texts"][-1][0].startswith("Compiled 100% of the model") or ON_A_GPU
    assert facts["channels_last"] == facts["captures_last"] == (load == "plain")  # the others' weights are the host's
    assert facts["graph_calls"] == 0


@on("wan")
def test_the_node_makes_no_claim_after_a_cancel(run):
    assert run("node_cases.texts_of_a_run", "dynamic", True, needs="dynamic")["texts"][-1][0] == "Cancelled."


@on("wan")
def test_the_node_measures_its_gain(run):
    text = run("node_cases.texts_of_a_run", "dynamic+lora", measure="1", needs="dynamic")["texts"][-1][0]
    assert "x as fast with OneDiff" in text
    assert "Compiled" in text


@on("flux", "sdxl")
@pytest.mark.parametrize("engine", ["replay", pytest.param("native", marks=pytest.mark.native)])
@pytest.mark.parametrize("load", ["plain+lora", "offloaded+fp8+lora", "dynamic+lora", "dynamic+fp8+lora"])
def test_with_few_steps_faster_uses_int8_on_whatever_the_host_hands_over(run, load, engine):
    facts = run("node_cases.with_few_steps", load, engine, preset="faster", needs=load)
    assert "Slightly changed by int8." in facts["text"] and "ast math" not in facts["text"]
    errors = facts["error"], facts["error_swapped"]
    assert min(errors) > 1e-4 and max(errors) < min(0.05, facts["lora_effect"] / 3)
    assert (facts["engines"], facts["breaks"], facts["pins"], facts["compiles"]) == ([engine], [], 0, 0)
    assert_warm(facts)


@on("flux")
def test_the_step_cache_alone_turns_no_other_mode_on(run):
    facts = run("node_cases.with_few_steps", "plain+lora", "replay", step_cache="balanced", needs="plain")
    assert facts["error"] < limit_for("plain") and "Slightly changed" not in facts["text"]


@needs_the_stand_in
@on("flux", "wan")
@pytest.mark.parametrize("load", ["int8+lora", "offloaded+int8+lora", "dynamic+int8+lora"])
def test_on_a_card_faster_multiplies_by_the_weights_of_a_checkpoint_in_int8(run, load):
    facts = run("node_cases.on_a_checkpoint_in_int8", load, needs=load)
    assert "Slightly changed by int8." in facts["text"] and facts["matmuls"]
    assert max(facts["error"], facts["error_swapped"]) < min(limit_for(load), facts["lora_effect"] / 3)
    assert (facts["breaks"], facts["pins"], facts["compiles"]) == ([], 0, 0)
    assert_warm(facts)


@on("flux")
def test_on_a_cpu_and_a_checkpoint_in_int8_the_mode_says_that_it_does_nothing(run):
    facts = run("node_cases.with_few_steps", "int8+lora", "replay", 64, int8=True, needs="int8")
    assert "nt8 is off because the model's large layers are quantised already" in facts["text"]


WHOLE, CACHED = "Compiled 100% of the model, counted by weights.", "Slightly changed by step cache (strong)."


@on("wan")
@pytest.mark.parametrize("steps", [(20, 4), (4, 20)])
def test_a_node_that_feeds_two_samplers_reports_both(run, steps):
    _, changes, remark = run("workflow_cases.two_samplers", steps, needs="plain")["texts"]["OneDiff"]
    assert changes == CACHED
    assert remark.startswith("In 1 of 2 passes, the step cache is off because the image has fewer")


@on("wan")
def test_a_later_node_keeps_the_settings_or_the_first_says_so(run):
    kept, replaced = (run("workflow_cases.after_onediff", key, needs="plain") for key in ("ModelSpeedup", "OneDiff"))
    assert kept["change"] == 0 < replaced["change"]
    assert kept["texts"]["first"][1:] == kept["texts"]["second"][1:] == [CACHED]
    assert replaced["texts"]["first"][1:] == ["A later node replaces some of this node's settings."]
    assert replaced["texts"]["second"][1:] == []


@on("wan")
def test_a_booster_turns_its_mode_on(run):
    assert run("workflow_cases.with_a_booster", needs="plain")["texts"]["ModelSpeedup"][1:] == [CACHED]


DEEP_CACHE = {"static_mode": "enable", "cache_layer_id": 0, "cache_block_id": 1, "start_step": 0, "end_step": 1000}


@on("wan")
@pytest.mark.parametrize(
    ("key", "inputs", "remarks"),
    [
        ("ModuleDeepCacheSpeedup", {**DEEP_CACHE, "cache_interval": 5}, [CACHED]),
        ("SVDSpeedup", {"inplace": "enable"}, []),
        ("BatchSizePatcher", {"latent_image": None}, []),
    ],
)
def test_the_originals_older_nodes_compile_and_stay_out_of_the_search(run, key, inputs, remarks):
    facts = run("workflow_cases.an_older_node", key, **inputs, needs="plain")
    assert facts["graph_calls"] and facts["texts"][key][1:] == remarks
    assert facts["in_the_search"] == ["OneDiff", "VaeSpeedup", "ControlnetSpeedup"]


@on("wan")
def test_savers_and_loaders_say_what_happened(run):
    texts = (run("workflow_cases.saver_and_loader", "mine", x, needs="plain")["texts"] for x in (False, True, False))
    (first, second, third), unknown = texts, "No graphs were saved as 'mine', so those that fit are found or built."
    assert first["ModelGraphLoader"][1:] == second["ModelGraphLoader"][1:] == [unknown]
    assert (second["ModelGraphSaver"], third["ModelGraphLoader"][1:]) == (["Saved as 'mine'."], [])
    assert all(each["ModelGraphSaver"][0].startswith("Nothing was saved") for each in (first, third))


@on("wan")
def test_the_node_steps_aside_for_torch_compile(run):
    facts = run("workflow_cases.beside_torch_compile", needs="plain")
    share, remark = facts["texts"]["OneDiff"]
    assert (facts["graph_calls"], share) == (0, "Nothing was compiled.")
    assert "TorchCompileModel is on" in remark


@on("wan")
def test_a_patch_is_called_by_its_node(run):
    remarks = run("workflow_cases.beside_a_node", needs="plain")["texts"]["OneDiff"][1:]
    assert remarks == ["OneDiff does not compile the attention that Negate Attention replaces."]


@on("wan")
def test_the_node_makes_no_claim_after_an_error(run):
    facts = run("workflow_cases.stopped_by_an_error", needs="plain")
    assert facts["graph_calls"] and facts["texts"] == {"OneDiff": ["Stopped by an error."]}


@on("wan")
def test_a_page_gets_the_text_with_its_run(run):
    facts = run("workflow_cases.in_a_page", needs="plain")
    assert {(event, x["prompt_id"], x["node"], client) for event, x, client in facts["events"]} == {
        ("onediff.status", facts["run"], "OneDiff", "client")
    }
    *earlier, last = (message for _, message, _ in facts["events"])
    assert all(each["busy"] for each in earlier) and not last["busy"] and not facts["as_text"]
    assert last["text"].startswith("Compiled")


@on()
def test_a_copy_of_a_vae_is_compiled_and_measured(run):
    facts = run("workflow_cases.a_vae", "decode", measure="1", needs="plain")
    assert facts["error"] < limit_for("plain") and facts["graph_calls"] > 1 and not facts["graph_calls_without"]
    assert facts["texts"]["VaeSpeedup"][1].startswith("With OneDiff: ")
    assert facts["texts"]["VaeSpeedup"][4:] == [WHOLE.replace("model", "VAE")]


@on()
def test_a_vae_of_another_kind_runs_untouched(run):
    facts = run("workflow_cases.a_vae", "encode", needs="plain")
    remark = "This VAE runs untouched because it has no encoder of the usual kind."
    assert (facts["error"], facts["texts"]["VaeSpeedup"]) == (0, ["Nothing was compiled.", remark])


@on("wan")
def test_a_controlnet_is_compiled_until_its_model_is_cleaned_up(run):
    facts = run("workflow_cases.a_controlnet", needs="plain")
    assert facts["error"] < limit_for("plain") and (facts["graph_calls"], facts["graph_calls_without"]) == (1, 0)
    assert facts["texts"] == {"ControlnetSpeedup": [WHOLE.replace("model", "ControlNet")]}


CONTRACT = {
    "signatures": {
        "cast_bias_weight": "s input dtype device bias_dtype offloadable compute_dtype want_requant",
        "uncast_bias_weight": "s weight bias offload_stream",
        "linear_input_act": "linear x input_act",
        "get_free_memory": "dev torch_free_too",
        "make_prefetch_queue": "queue device transformer_options",
        "cleanup_prefetched_modules": "module comfy_modules",
        "add_wrapper_with_key": "self wrapper_type key wrapper",
        "remove_wrappers_with_key": "self wrapper_type key",
        "get_wrappers": "self wrapper_type key",
        "is_dynamic": "self",
    },
    "dynamic_vram": {
        "a call": ["fault", "unpin"],
        "it adds": ["_v_bias", "_v_weight"],
        "the LoRA is in": ["_v_weight"],
        "a norm casts, and has a page": [True, False],
        "model_lowvram": False,
        "without a page": [True, "fault"],
        "prefetched, each fetch is right": [True, False],
    },
    "offloading": {"marks": [True, 1, True]},
    "quantised_layers": {  # its layout, `_full_precision_mm`, is an nn.Linear, only widens its weight, and its calls
        "fp8": ["TensorCoreFP8E4M3Layout", True, False, True, 2],
        "fp8mm": ["TensorCoreFP8E4M3Layout", False, False, False, 2],
        "int8": ["TensorWiseINT8Layout", False, False, False, 1],
        "with a LoRA, a fetch equals the next": [False, True],
    },
    "sampling": {
        "Cancel is an Exception": False,
        "the wrapper gets": [True, 3, "model_options"],
        "and": [3, "sample_euler", True],
        "a layer raises it, and it is over": True,
    },
}


@needs_the_stand_in
@on("wan")
@pytest.mark.parametrize("topic", CONTRACT)
def test_the_double_and_comfyui_keep_one_contract(run, topic):
    assert run(f"contract.{topic}", needs="dynamic+int8" if "quantised" in topic else "dynamic") == CONTRACT[topic]


@on("flux", "sdxl", "wan")
@pytest.mark.parametrize("by_block", [False, True])
@pytest.mark.parametrize("load", ["plain", "dynamic+lora", "dynamic+fp8+lora"])
def test_the_comparison_with_comfyuis_own_step_leaves_no_trace(run, load, by_block):
    facts = run("verdict_cases.judged", load, False, by_block, needs=load)
    assert facts["error"] < limit_for(load) and (facts["drift"], facts["pins"]) == (0, 0)
    assert_warm(facts)
    assert facts["text"].startswith("Compiled" if by_block else "Sped up: 2.0x on this")


@on("flux", "sdxl")
@pytest.mark.parametrize(("load", "by_block"), [("plain", False), ("dynamic+lora", False), ("dynamic+lora", True)])
def test_with_every_engine_slowed_the_node_steps_aside_and_says_so(run, load, by_block):
    facts = run("verdict_cases.judged", load, True, by_block, needs=load)
    assert facts["error"] < limit_for(load) and (facts["drift"], facts["pins"]) == (0, 0)
    assert facts["text"].startswith("OneDiff stepped aside") and not set(facts["blocks"]) & set(facts["sped_up"])
    assert by_block or (facts["graph_calls"], facts["error"], facts["text"].count("\n")) == (0, 0, 0)
