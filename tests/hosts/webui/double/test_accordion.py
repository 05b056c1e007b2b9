"""The panel's choices, its status line and its buttons, against the double."""

import html
import importlib
import re
from types import SimpleNamespace
from unittest import mock

import gradio
import pytest
import torch
from fake_webui import written
from safetensors.torch import save_file

from helpers import counting
from onediff_sd_webui.doctor import checks
from onediff_sd_webui.engines import private_compiler
from onediff_sd_webui.engines.diagnosis import EngineFailure, Finding, WorkerLost, diagnose

SMALL = {"width": 64, "height": 64}
CHOICES = [True, "replay", "A", 0.3, *["None", 1] * 5, "light"]
JARGON = re.compile("replay|eager|graph|whole", re.IGNORECASE)


@pytest.fixture
def actions(webui):
    return importlib.import_module("onediff_sd_webui.hosts.webui.ui.actions")


def text_of(view):
    return html.unescape(re.sub("<[^>]*>", "", view))


@pytest.fixture
def shown(webui, actions):
    return lambda name, *picked, compiles=True: text_of(actions.live_views(webui.session, compiles, picked)[name])


@pytest.mark.parametrize(("ticked", "always_on"), [(True, False), (False, True)])
def test_the_tick_and_always_on_use_the_choices_that_the_dropdown_does(ticked, always_on, webui):
    by_dropdown = webui.generate("OneDiff", [*CHOICES, False, False], is_api=False, **SMALL)
    webui.opts.data["onediff_always_on"] = always_on
    with counting() as moved:
        result = webui.press_generate(ticked, controls=CHOICES, **SMALL)
    assert torch.equal(result.image, by_dropdown.image) and moved.graph_calls == 4
    chosen = {"OneDiff engine": "replay", "OneDiff LoRAs": "<lora:A:0.3>", "OneDiff step cache": "light"}
    assert result.infotext == by_dropdown.infotext == {**written("replay"), **chosen}


def test_unticked_nothing_of_the_panel_counts(webui):
    with counting() as moved:
        assert webui.press_generate(False, controls=CHOICES, **SMALL).infotext == {}
    assert (moved.graph_calls, webui.networks.loaded_networks) == (0, [])


def test_the_pages_saved_defaults_do_not_reach_the_api(webui):
    webui.default_args[2:4] = [True, "a token"]
    assert webui.generate(**SMALL).infotext == {} and webui.session.measurer.seen_by("") == (None, None)


def test_picks_reach_a_list_of_prompts(webui):
    result = webui.press_generate(controls=CHOICES, prompt=["a", "b <lora:A:1>"], **SMALL)
    assert result.all_prompts == [["a <lora:A:0.3>", "b <lora:A:1>"]]


def test_the_status_line_is_true_and_plain(webui, shown):
    lines = [shown("status")]
    for job in ({}, {"ticked": False}, {"controls": [*CHOICES, True]}):
        webui.press_generate(**job, **SMALL)
        lines.append(shown("status"))
    webui.unet.middle_block[1].register_forward_hook(lambda *_: None)
    webui.press_generate(**SMALL)
    lines.append(shown("status"))
    webui.sd_unet.current_unet = object()
    webui.press_generate(**SMALL)
    assert [*lines, shown("status"), shown("status", compiles=False)] == [
        "No image yet. The first one at each size takes longer.",
        "Compiled.",
        "The last image was made without OneDiff.",
        "Compiled. Slightly changed by step cache (light). Made without int8. Advanced says why.",
        "Compiled, except 1 layer that an extension changes. Advanced says why.",
        "Not sped up. Advanced says why.",
        "Off, because Compile is unticked under Advanced.",
    ]


def test_an_engine_that_cannot_run_is_marked_with_the_cure(webui, actions, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "no-such-program"))
    webui.opts.data["onediff_compiler_backend"] = "native"
    view = html.unescape(actions.live_views(webui.session, True, [])["engines"])
    assert "inductor cannot run here: no C++ compiler was found. Install g++" in view
    assert '["(native)", "", "", ' in view and "replay cannot" not in view


@pytest.mark.skipif(not private_compiler.is_offered(), reason="it needs x86-64")
def test_the_button_that_installs_a_compiler_says_what_came_of_it(webui, actions, shown, no_compiler, monkeypatch):
    assert "press Install a compiler" in shown("engines")
    install = mock.Mock(side_effect=[EngineFailure(Finding("<b>", "Try again")), True])
    monkeypatch.setattr(private_compiler, "install", install)
    (busy, failed), (_, done) = actions.install_compiler(), actions.install_compiler()
    assert "<progress" in busy and "not installed because &lt;b&gt;. Try again." in failed and "is installed" in done
    webui.cmd_opts.disable_extension_access = True
    assert "may install nothing" in "".join(actions.install_compiler()) and install.call_count == 2


@pytest.mark.parametrize("controls", [[], CHOICES])
def test_a_measurement_compares_the_same_job_once(controls, webui, shown, tmp_path):
    prompt = f"a secret {tmp_path}"
    with counting() as moved:
        result = webui.press_generate(False, "1", controls, prompt=prompt, **SMALL)
    found, _ = webui.session.measurer.seen_by("")
    assert "WebUI: AUTOMATIC1111 v1.10.1 on" in found.report and found.subject.endswith(", at 64x64.")
    assert moved.graph_calls == 8 and ["OneDiff" in each for each in result.infotexts] == [True, False]
    assert result.images == [found.fast.image, found.plain.image] and result.all_prompts[0] == result.all_prompts[1]
    assert (found.largest_difference > 1) == bool(controls) == ("step cache" in found.report)
    assert min(found.fast.peak_bytes, found.plain.peak_bytes) > 50 << 20
    assert "secret" not in found.report and str(tmp_path) not in found.report and "64x64" in found.report
    assert "Without OneDiff" in shown("measurement") and shown("status").startswith("Compiled.")
    assert not JARGON.search("".join(map(shown, ("status", "measurement", "lora_status"))))
    assert len(webui.press_generate(False, "1", controls, **SMALL).images) == 1


def test_an_interrupted_or_failed_measurement_shows_no_figures(webui, shown):
    seen, state = [], webui.modules.shared.state

    def interrupt_the_second():
        seen.append(shown("measurement").strip())
        state.interrupted = len(seen) == 2

    assert webui.press_generate(token="1", afterwards=interrupt_the_second, **SMALL).images == []
    assert [*seen, shown("measurement")] == [
        "Warming up (1 of 4)",
        "Preparing OneDiff (2 of 4)",
        "The measurement was interrupted.",
    ]
    with pytest.raises(ZeroDivisionError):
        webui.press_generate(token="2", afterwards=lambda: 1 / 0, **SMALL)
    assert "failed" in shown("measurement")
    state.interrupted = False
    webui.press_generate(**SMALL)
    assert shown("measurement") == ""


def test_a_measurement_is_shown_only_to_its_page_and_leaves_the_last_parameters(webui, actions, tmp_path):
    (file := tmp_path / "params.txt").write_text("the last image's")
    result = webui.press_generate(token="mine 1", afterwards=lambda: file.write_text("a trial's"), **SMALL)
    views = [actions.live_views(webui.session, True, [], page)["measurement"] for page in ("mine", "other", "")]
    assert ["<img" in each for each in views] == [True, False, False] and "Same picture, at 64x64." in views[0]
    assert file.read_text() == "the last image's"
    assert all(webui.scripts["OneDiff"].infotext_fields[0][1](each) is True for each in result.infotexts)


def test_settings_refuses_a_file_as_the_folder(webui, tmp_path, monkeypatch):
    monkeypatch.setattr(gradio, "Warning", (warnings := []).append)
    (tmp_path / "file").touch()
    for typed in ("mine", "file", "file/below"):
        webui.opts.set("onediff_compiler_caches_path", str(tmp_path / typed))
    assert webui.opts.onediff_compiler_caches_path == str(tmp_path / "mine")
    assert warnings == [f"OneDiff's cache folder was not changed: {tmp_path / 'file'} is a file"] * 2


@pytest.mark.parametrize(
    ("key", "width", "fits"),
    [
        ("lora_unet_input_blocks_1_1_transformer_blocks_0_attn2_to_k.lora_down.weight", 48, True),
        ("lora_unet_input_blocks_4_1_transformer_blocks_0_attn2_to_k.lora_down.weight", 2048, False),
        ("unet.down_blocks.0.attentions.0.transformer_blocks.0.attn2.to_k.lora_A.weight", 1024, False),
        ("lora_unet_double_blocks_0_img_attn_qkv.lora_down.weight", 3072, False),
        ("transformer.transformer_blocks.0.attn.to_k.lora_A.weight", 3072, False),
        ("lora_te_text_model_encoder_layers_0_mlp_fc1.lora_down.weight", 768, True),
    ],
)
def test_a_lora_of_another_family_gets_a_warning(key, width, fits, webui, shown, tmp_path):
    save_file({key: torch.zeros(4, width)}, file := str(tmp_path / "A.safetensors"))
    webui.networks.available_networks["A"] = SimpleNamespace(filename=file)
    assert ("A does not fit" in shown("lora_status", "A")) != fits
    comments = webui.press_generate(controls=CHOICES[:4], **SMALL).comments
    assert ("Active: A (0.3)" in shown("lora_status"), "another model family" not in str(comments)) == (True, fits)


@pytest.mark.parametrize(
    ("layer", "outputs", "inputs", "fits"),
    [
        ("input_blocks_3_0_in_layers_2", 128, 64, True),
        ("input_blocks_3_0_in_layers_2", 64, 64, False),
        ("input_blocks_9_0_in_layers_2", 128, 64, False),
        ("down_blocks_1_resnets_0_conv1", 128, 64, True),
        ("down_blocks_1_resnets_0_conv1", 640, 320, False),
    ],
)
def test_a_lora_of_convolutions_is_judged_by_their_sizes(layer, outputs, inputs, fits, webui, shown, tmp_path):
    factors = {"down": torch.zeros(4, inputs, 3, 3), "up": torch.zeros(outputs, 4, 1, 1)}
    save_file({f"lora_unet_{layer}.lora_{name}.weight": x for name, x in factors.items()}, tmp_path / "A.safetensors")
    webui.networks.available_networks["A"] = SimpleNamespace(filename=str(tmp_path / "A.safetensors"))
    assert ("A does not fit" in shown("lora_status", "A")) != fits and "damaged" not in shown("lora_status", "A")


def test_a_damaged_lora_gets_a_warning(webui, shown, tmp_path):
    (file := tmp_path / "A.safetensors").write_text("<html>Please log in</html>")
    webui.networks.available_networks["A"] = SimpleNamespace(filename=str(file))
    assert "A cannot be read: its file is damaged." in shown("lora_status", "A")


def test_a_lora_that_is_picked_twice_counts_once(webui, shown):
    result = webui.press_generate(controls=[*CHOICES[:4], "A", 0.9], **SMALL)
    sentence = "A is picked more than once. Only its first row counts."
    assert (result.infotext["OneDiff LoRAs"], result.comments) == ("<lora:A:0.3>", [f"OneDiff: {sentence}"])
    assert sentence in shown("lora_status", "A", "None", "A")


def test_deleting_names_the_row(webui, actions):
    webui.press_generate(**SMALL)
    (row,) = [entry["id"] for entry in webui.api().get("cache").json()["entries"] if entry["part"] == "UNet"]
    assert [text_of(actions.delete(webui.session, each)) for each in (row, row, None)] == [
        "Deleted SD1 UNet, 64x64, replay.",
        "That row was already gone.",
        "The cache was cleared.",
    ]


@pytest.mark.parametrize(
    ("hangs", "verdict"),
    [
        ("oneflow", "OneDiff works here. Optional engines that do not: oneflow."),
        ("replay", "OneDiff does not work here: it hung."),
    ],
)
def test_the_doctor_shows_progress_then_a_verdict_and_a_cure_for_a_timeout(hangs, verdict, webui, actions, monkeypatch):
    def probe(request, _stop):
        if request.get("engine") == hangs:
            raise WorkerLost(diagnose("", "it hung"))
        return "fine"

    monkeypatch.setattr(checks, "_probe", probe)
    *meanwhile, last = map(text_of, actions.examine(webui.session))
    assert [re.match(r"Checking (\w+)", each)[1] for each in meanwhile] == checks.names()
    assert last.startswith(verdict) and "Check again" in last
