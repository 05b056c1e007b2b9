"""The panel of a real WebUI, in headless Chromium."""

import json
import re
import shutil

import pytest
import torch
from playwright.sync_api import expect
from real_webui import is_forge
from safetensors.torch import save_file

from helpers import graph_entries

pytestmark = pytest.mark.host
MARKUP = "<img src=x onerror=window.injected=1>"
ODD_LORA = "a&amp;b <i"
STICKING_OUT = """panel => [...panel.querySelectorAll("button, label, p, figure")]
    .filter((each) => !each.closest(".onediff-table"))
    .filter((each) => each.getBoundingClientRect().right > panel.getBoundingClientRect().right + 1)
    .map((each) => each.outerHTML)"""


@pytest.fixture(scope="module")
def webui(launch, browser):
    with launch(host="any") as server:
        server.lora = "full-size-A" if is_forge(server.folder) else "sd1-A"
        yield server


def test_the_dropdown_generate_swap_a_lora_and_paste(open_tab, webui):
    tab = open_tab()
    tab.script.locator("input").click()
    expect(tab.script.locator("li[aria-label=OneDiff]")).to_be_visible()
    expect(tab.script.get_by_text("onediff_diffusion_model")).to_be_hidden()
    tab.prompt.click()
    tab.choose(tab.script, "OneDiff")
    expect(tab["on-visible-checkbox"]).to_be_checked()
    expect(tab["status"]).to_contain_text("No image yet")
    assert "OneDiff: replay" in tab.generate("a lighthouse")
    expect(tab["status"]).to_have_text("Compiled.")
    tab.screenshot("first-view")
    tab.open("loras", "cache")
    expect(tab["folder_status"]).to_contain_text("It holds")
    assert not re.search("replay|eager|graph|whole", tab["on"].inner_text(), re.IGNORECASE)
    tab.open("advanced")
    compiled = webui.status()

    tab.choose(tab["lora_0"], webui.lora)
    tab["strength_0"].locator("input[type=number]").fill("0.8")
    expect(tab["lora_1"]).to_be_visible()
    infotext = tab.generate("a red fox")
    assert f"a red fox <lora:{webui.lora}:0.8>" in infotext
    expect(tab.prompt).to_have_value("a red fox")
    expect(tab["lora_status"]).to_contain_text(f"Active: {webui.lora} (0.8)")
    expect(tab["lora_status"]).to_contain_text(" s Recompiles: 0")
    expect(tab["details"].locator("tr", has_text="SD1 UNet")).to_contain_text(re.compile(r"whole\s*not measured"))
    assert webui.status()["compiles"] == compiled["compiles"]
    latents = webui.client.get("/probe").json()["latents"]

    fresh = open_tab(theme="dark")
    fresh.paste(infotext)
    expect(fresh["on-visible-checkbox"]).to_be_checked()
    expect(fresh.script.locator("input")).to_have_value("None")
    fresh.open("loras", "cache", "advanced")
    expect(fresh["lora_0"].locator("input")).to_have_value(webui.lora)
    expect(fresh["strength_0"].locator("input[type=number]")).to_have_value("0.8")
    expect(fresh["engine"].get_by_label("as in Settings")).to_be_checked()
    expect(fresh.prompt).to_have_value("a red fox")
    fresh.generate("a red fox")
    assert webui.client.get("/probe").json()["latents"] == latents
    for theme, each in (("light", tab), ("dark", fresh)):
        expect(each["entries"]).to_contain_text("SD1 VAE decoder")
        for width in (1500, 420):
            each.page.set_viewport_size({"width": width, "height": 1600})
            each.page.wait_for_timeout(1500)  # the WebUI rearranges its columns after a pause
            each.screenshot(f"{theme}-{width}")
            assert each["panel"].evaluate(STICKING_OUT) == []
            delete = each["entries"].get_by_role("button", name="Delete").first.bounding_box()
            assert delete["x"] + delete["width"] <= width
        assert (each.preset("Faster").evaluate("x => getComputedStyle(x).colorScheme") == "dark") == (theme == "dark")
        each.page.set_viewport_size({"width": 1500, "height": 1600})

    tab.choose(tab.script, "None")
    expect(tab["on-visible-checkbox"]).not_to_be_checked()

    fresh["enabled"].locator("input").uncheck()
    calls = webui.status()["graph_calls"]
    assert "OneDiff:" not in fresh.generate("an owl")
    assert webui.status()["graph_calls"] == calls


def test_changing_the_folder_deleting_and_clearing(open_tab, webui):
    tab, folder = open_tab("img2img"), webui.data / "my gräphs &amp; <i"
    tab.tick("cache", "advanced")
    tab.save_folder(str(webui.data / "config.json"))
    expect(tab["outcome"]).to_contain_text("is a file")
    tab.save_folder(f'"{folder}"')
    expect(tab["folder_status"]).to_contain_text(f"In use: {folder}")
    assert json.loads((webui.data / "config.json").read_text("utf-8"))["onediff_compiler_caches_path"] == f'"{folder}"'
    expect(tab.page.locator("#setting_onediff_compiler_caches_path :is(input, textarea)")).to_have_value(f'"{folder}"')

    webui.generate("img2img", script_name="onediff_diffusion_model", script_args=[False, None, MARKUP])
    row = tab["entries"].locator("tr", has_text="SD1 UNet")
    expect(row).to_contain_text(MARKUP)
    assert len(graph_entries(folder)) == 3
    row.get_by_role("button", name="Delete").click()
    expect(tab["deleted"]).to_contain_text(re.compile(r"Deleted SD1 UNet, \d+x\d+, replay\."))
    expect(row).to_have_count(0)
    tab["clear"].click()
    expect(tab["entries"]).to_contain_text("The cache is empty.")
    assert list(folder.iterdir()) == []
    expect(tab["outcome"]).to_contain_text("was cleared")
    webui.compiled()
    expect(tab["outcome"]).not_to_contain_text("was cleared")


def test_a_new_lora_with_an_odd_name(open_tab, webui):
    loras = webui.models / "Lora"
    shutil.copy(loras / f"{webui.lora}.safetensors", loras / f"{ODD_LORA}.safetensors")
    tab = open_tab()
    tab.tick("loras")
    with tab.page.expect_response(lambda response: "predict" in response.url and "a&amp;b" in response.text()):
        tab["rescan"].click()
    tab.choose(tab["lora_0"], ODD_LORA)
    tab.generate("a tower")
    expect(tab["lora_status"]).to_contain_text(f"Active: {ODD_LORA} (1)")
    tab.choose(tab["lora_1"], ODD_LORA)
    expect(tab["lora_status"]).to_contain_text(f"{ODD_LORA} is picked more than once")
    assert tab.generate("a gate").count("OneDiff LoRAs") == 1


def test_a_lora_of_another_family_does_not_fit(open_tab, webui):
    layer = "lora_unet_input_blocks_4_1_transformer_blocks_0_attn2_to_k"
    weights = {f"{layer}.lora_down.weight": torch.ones(4, 2048), f"{layer}.lora_up.weight": torch.ones(640, 4)}
    save_file(weights, webui.models / "Lora/for-sdxl.safetensors")
    webui.eager()  # Forge loads its model only for a job
    tab = open_tab()
    tab.tick("loras")
    with tab.page.expect_response(lambda response: "predict" in response.url and "for-sdxl" in response.text()):
        tab["rescan"].click()
    tab.choose(tab["lora_0"], "for-sdxl")
    expect(tab["lora_status"]).to_contain_text("for-sdxl does not fit")
    if not is_forge(webui.folder):  # which fails on such a LoRA, with or without OneDiff
        tab.generate("a well")
        expect(tab["lora_status"]).to_contain_text(re.compile(r"may still change the picture.*Active: for-sdxl \(1\)"))


def test_settings_refuses_a_file_as_the_folder(open_tab, webui):
    page, key = open_tab().page, "onediff_compiler_caches_path"
    before = webui.get(key)
    page.locator("#tabs > .tab-nav button", has_text="Settings").click()
    page.locator("#settings .tab-nav button", has_text="OneDiff").click()
    page.locator(f"#setting_{key} :is(input, textarea)").fill(str(webui.data / "config.json"))
    page.locator("#settings_submit").click()
    expect(page.locator(".toast-body", has_text="config.json is a file")).to_be_visible()
    assert webui.get(key) == before


@pytest.mark.parametrize("way", ["tick", "always on"])
def test_the_choices_count_beside_an_xyz_plot(way, open_tab, webui):
    with webui.setting(onediff_always_on=way == "always on"):
        tab = open_tab()
        if way == "tick":
            tab.tick()
        else:
            expect(tab["on-visible-checkbox"]).to_be_checked()
            tab["on"].locator(".label-wrap .icon").first.click()
        tab.open("loras")
        tab.choose(tab["lora_0"], webui.lora)
        tab.choose(tab.script, "X/Y/Z plot")
        tab.page.locator("#script_txt2img_xyz_plot_x_values textarea").fill("1, 2")
        tab["measure"].click()
        expect(tab["refusal"]).to_contain_text("set the Script dropdown to None")
        before = webui.status()["graph_calls"]
        infotext = tab.generate("two foxes")
        assert all(part in infotext for part in ("Seed: 1,", "OneDiff: replay", f"<lora:{webui.lora}:1>"))
        assert webui.status()["graph_calls"] - before >= 2 * (1 + webui.usual_job["steps"])
        tab.choose(tab.script, "None")
        expect(tab["refusal"].locator("p")).to_be_hidden()


def test_a_plot_of_engines_names_the_one_that_cannot_run_and_its_grid_pastes_as_it_was_made(
    open_tab, launch, monkeypatch
):
    monkeypatch.setenv("ONEDIFF_ONEFLOW_PYTHON", "no-such-python")
    with launch("--api") as server:
        tab = open_tab(server=server)
        tab.tick("loras")
        tab.choose(tab["lora_0"], "sd1-A")
        tab.choose(tab.script, "X/Y/Z plot")
        tab.choose(tab.page.locator("#script_txt2img_xyz_plot_x_type"), "[OneDiff] Engine")
        tab.page.locator("#script_txt2img_xyz_plot_csv_mode input").check()
        tab.page.locator("#script_txt2img_xyz_plot_x_values textarea").fill("off, oneflow, replay")
        infotext = tab.generate("three foxes")
        expect(tab.page.locator("#html_log_txt2img").last).to_contain_text(
            "auto makes the pictures for oneflow, because"
        )
        fresh = open_tab(server=server)
        fresh.paste(infotext)
        expect(fresh.prompt).to_have_value("three foxes")
        expect(fresh["lora_0"].locator("input")).to_have_value("sd1-A")
        expect(fresh["enabled"].locator("input")).to_be_checked()


@pytest.mark.parametrize("way", ["tick", "dropdown"])
def test_send_to_img2img_takes_the_choices_along(way, open_tab, webui):
    tab = open_tab()
    if way == "tick":
        tab.tick()
    else:
        tab.choose(tab.script, "OneDiff")
    tab.open("loras")
    tab.preset("Faster").click()
    tab.choose(tab["lora_0"], webui.lora)
    tab.generate("a barn")
    tab.page.locator("#txt2img_send_to_img2img").click()
    tab.name = "img2img"
    expect(tab["on-visible-checkbox"]).to_be_checked()
    expect(tab["lora_0"].locator("input")).to_have_value(webui.lora)
    expect(tab.preset("Faster")).to_be_checked()


def test_after_a_reload_of_the_page_the_arrow_brings_the_preset_back(open_tab):
    tab = open_tab()
    tab.tick()
    tab.preset("Faster").click()
    tab.generate("a pond")
    fresh = open_tab()
    fresh.page.locator("#tab_txt2img #paste").click()
    expect(fresh.prompt).to_have_value("a pond")
    expect(fresh.preset("Faster")).to_be_checked()


def test_measuring_and_interrupting_it(open_tab, webui):
    tab = open_tab()
    tab.page.context.grant_permissions(["clipboard-read"])
    tab.tick()
    tab.prompt.fill("a private prompt")
    saved, before = list(webui.data.glob("output*/**/*.png")), webui.status()["graph_calls"]
    tab["measure"].click()
    expect(tab["measurement"].locator("figure img")).to_have_count(2, timeout=600_000)
    expect(tab["measurement"]).to_contain_text(re.compile(r"With OneDiff[\d.]+ s, [\d.]+ GB.*Without OneDiff[\d.]+ s"))
    expect(tab["measurement"]).to_contain_text(re.compile("identical|by [12] at most"))
    expect(tab["status"]).to_have_text("Compiled.")
    assert webui.status()["graph_calls"] - before >= 2 * (1 + webui.usual_job["steps"])
    assert list(webui.data.glob("output*/**/*.png")) == saved
    tab.screenshot("measured")
    tab["measurement"].get_by_role("button", name="Copy a report").click()
    report = tab.page.evaluate("navigator.clipboard.readText()")
    assert "Without OneDiff: " in report and "private" not in report and "/" not in report
    assert re.search("WebUI: (AUTOMATIC1111|Forge|reForge) ", report) and "Same picture, at " in report
    other = open_tab()
    other.tick()
    expect(other["status"]).to_have_text("Compiled.")
    expect(other["measurement"].locator("img")).to_have_count(0)

    tab.use_twenty_steps()
    tab["measure"].click()
    expect(tab["measurement"]).to_contain_text("(2 of 4)", timeout=120_000)
    expect(tab.page.locator(".progressDiv").first).to_be_visible()
    tab.page.locator("#txt2img_interrupt").click()
    expect(tab["measurement"]).to_contain_text("was interrupted", timeout=120_000)


def test_the_status_names_what_runs_eagerly(open_tab, webui):
    tab = open_tab()
    tab.tick("advanced")
    webui.compiled(probe="wrapped unet")
    expect(tab["status"]).to_contain_text("Compiled")
    expect(tab["details"]).to_contain_text("UNet is not compiled as a whole because its forward was replaced")
    expect(tab["details"]).to_contain_text("probe.py")
    expect(tab["engine"].locator("label").first).to_have_attribute("data-onediff-note", "(replay)")
    tab.screenshot("notice")


def test_hide_ui_dir_config_hides_the_folder(open_tab, launch):
    with launch("--api", "--hide-ui-dir-config", host="any") as webui:
        tab = open_tab(server=webui)
        tab.tick("cache")
        expect(tab["folder_status"]).to_have_text("The cache is empty.")
        expect(tab["folder"]).to_be_hidden()
        assert webui.client.get("/onediff/v1/cache").json()["folder"] is None


@pytest.mark.inductor
def test_a_build_shows_its_progress(open_tab, webui):
    tab = open_tab()
    tab.tick("advanced")
    tab["engine"].get_by_label("inductor").check()
    assert "OneDiff: replay" in tab.generate("a mill")
    expect(tab["details"]).to_contain_text(re.compile("Building SD1 .* with inductor"))
    expect(tab["details"].locator("progress[value]")).to_be_visible(timeout=300_000)
    tab.screenshot("building")
    expect(tab["details"]).not_to_contain_text("Building", timeout=900_000)
    assert "OneDiff: inductor" in tab.generate("a bridge")


def test_the_three_choices_set_the_modes_and_follow_a_paste(open_tab):
    tab = open_tab()
    tab.tick()
    expect(tab.preset("Same picture")).to_be_checked()
    tab.preset("Fastest").click()
    expect(tab["fast_math"].locator("input")).to_be_checked()
    tab.preset("Faster").click()
    tab.use_twenty_steps()
    infotext = tab.generate("a quick fox")
    assert "OneDiff step cache: balanced" in infotext and "fast math" not in infotext
    expect(tab["status"]).to_contain_text("Slightly changed by step cache (balanced)")

    fresh = open_tab()
    fresh.paste(infotext.replace("as in Settings", "native"))
    expect(fresh.preset("Faster")).to_be_checked()
    expect(fresh["engine"].get_by_label("native")).to_be_checked()
    fresh.paste(infotext.replace("balanced", "strong, OneDiff int8: True"))
    expect(fresh["int8"].locator("input")).to_be_checked()
    expect(fresh["presets"].get_by_text("Your own choice")).to_be_visible()
    expect(fresh["engine"].get_by_label("as in Settings")).to_be_checked()

    fresh.paste("a\nSteps: 2, Seed: 1, OneDiff: replay")  # as release 441350e wrote it
    expect(fresh.script.locator("input")).to_have_value("OneDiff")
    expect(fresh["engine"].get_by_label("replay")).to_be_checked()
    expect(fresh.preset("Same picture")).to_be_checked()
