"""The WebUI adapter against a double, so that it is covered where no real WebUI is at hand."""

import gc
import threading
import weakref

import pytest
import torch
from fake_webui import Processing, written

from helpers import counting, error


def compare(webui, **job):
    with counting() as moved:
        compiled = webui.generate("OneDiff", **job)
    assert error(compiled.image, webui.generate(**job).image) < 1e-4
    assert (moved.graph_calls, moved.eager_calls) == (4, 0), compiled.comments
    assert compiled.infotext == written("replay")
    return compiled.image, moved


def is_untouched(webui):
    return not any("forward" in vars(module) for module in webui.unet.modules())


def test_off_again_is_as_before(webui):
    before = webui.generate()
    compare(webui)
    after = webui.generate()
    assert torch.equal(after.image, before.image)
    assert (after.infotext, is_untouched(webui)) == ({}, True)


def test_loras_swap_without_a_recording(webui):
    plain, _ = compare(webui)
    for loras in ("<lora:A:0.3>", "<lora:A:0.1>", "<lora:A:0.3><lora:B:0.3>"):
        image, moved = compare(webui, prompt=loras)
        assert error(image, plain) > 1e-2
        assert moved.recordings == 0
    assert torch.equal(compare(webui)[0], plain)


def test_a_lora_that_an_eager_job_left_merged_is_taken_out(webui):
    plain, _ = compare(webui)
    webui.generate(prompt="<lora:A:0.3>")
    assert torch.equal(compare(webui)[0], plain)


def test_how_the_host_chunks_attention_does_not_reach_the_graph(webui):
    compare(webui)
    webui.attention.CHUNKS[0] = 4
    webui.load_checkpoint()
    _, moved = compare(webui)
    assert (moved.recordings, moved.compiles) == (2, 0)


def test_an_option_that_changes_the_computation_is_a_guard(webui):
    compare(webui)
    webui.opts.upcast_attn = True
    assert compare(webui)[1].recordings == 2


def test_a_model_that_arrives_between_steps_is_compiled_and_the_old_one_freed(webui):
    old = weakref.ref(webui.unet)
    with counting() as moved:
        webui.generate("OneDiff", before_step=lambda step: step == 1 and webui.load_checkpoint(callback=False))
    assert (moved.graph_calls, moved.compiles) == (4, 2)
    webui.load_checkpoint()
    gc.collect()
    assert old() is None


def test_a_model_that_the_host_drops_in_a_job_is_freed_at_once(webui):
    old = weakref.ref(webui.unet)

    def switch(step):
        if step == 1:
            webui.load_checkpoint()
            gc.collect()
            assert old() is None

    assert webui.generate("OneDiff", before_step=switch).infotext == written("replay")


def test_only_a_graph_that_a_swap_replaces_counts_as_a_recompile(webui):
    api = webui.api()
    webui.generate("OneDiff", width=64, height=64)
    webui.generate("OneDiff", width=128, height=64, prompt="<lora:A:0.1>")
    assert api.get("status").json()["loras"]["recompiles"] == 0
    webui.unet.out[2].bias = None
    webui.generate("OneDiff", width=128, height=64, prompt="<lora:A:0.2>")
    assert api.get("status").json()["loras"]["recompiles"] == 1


def test_an_interrupt_leaves_no_patch(webui):
    def interrupt(step):
        if step == 2:
            assert not is_untouched(webui)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        webui.generate("OneDiff", before_step=interrupt)
    assert is_untouched(webui)


def test_the_infotext_and_the_comments_report_a_fallback(webui):
    webui.unet.middle_block[0].in_layers.register_forward_hook(lambda *_: None)
    result = webui.generate("OneDiff")
    assert result.infotext == written("replay (partly eager)")
    (comment,) = result.comments
    assert "hook" in comment
    assert "middle_block.0.in_layers" in comment
    webui.sd_unet.current_unet = object()
    assert webui.generate("OneDiff").infotext == written("eager")


def test_a_model_of_another_kind_runs_untouched_with_a_notice(webui):
    class MMDiT(torch.nn.Module):
        def forward(self, x, _timesteps, context):
            return x * context.mean()

    webui.model_data.sd_model.model.diffusion_model = MMDiT()
    with counting() as moved:
        result = webui.generate("OneDiff")
    assert (result.infotext, moved.recordings) == (written("eager"), 0)
    assert "runs untouched" in result.comments[0]
    assert "MMDiT" in result.comments[0]


@pytest.mark.parametrize(("script_args", "graph_calls"), [([], 8), ([{"enabled": False}], 0)])
def test_a_nested_job_inherits_the_outer_ones_state(script_args, graph_calls, webui):
    webui.opts.onediff_always_on = not graph_calls
    with counting() as moved:
        webui.generate("OneDiff", script_args, afterwards=lambda: webui.modules.processing.process_images(Processing()))
    assert (moved.graph_calls, is_untouched(webui)) == (graph_calls, True)


def test_a_preview_on_another_thread_is_decoded_by_the_host(webui):
    def preview(_step):
        thread = threading.Thread(
            target=webui.model_data.sd_model.first_stage_model.decode, args=[torch.ones(1, 4, 8, 8)]
        )
        thread.start()
        thread.join()

    compare(webui, before_step=preview)


@pytest.mark.parametrize("lowvram", [False, True])
def test_nothing_is_held_for_a_model_that_the_host_offloads(lowvram, webui):
    api = webui.api()
    webui.model_data.sd_model.lowvram, webui.cmd_opts.lowvram = True, lowvram
    assert webui.generate("OneDiff").infotext == written("replay")
    status = api.get("status").json()
    assert status["held_bytes"] == 0
    assert {row["whole"] for row in status["compiled"] if row["part"] == "UNet"} == {not lowvram}


def test_unloading_the_scripts_undoes_everything(webui):
    webui.generate("OneDiff")
    webui.callbacks.fire("script_unloaded")
    assert webui.modules.processing.process_images_inner == webui.process_images_inner
    assert "_onediff" not in vars(webui.unet)
