"""The nodes as a new user meets them, in Chromium, with narrow models."""

import itertools
import json
import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from real_comfyui import running, write_narrow_models
from real_webui import REPOSITORY

from helpers import eventually

pytestmark = pytest.mark.host
TEMPLATES = sorted((REPOSITORY / "example_workflows").glob("*.json"))
RELEASED = sorted(Path(__file__).with_name("released_workflows").glob("*.json"))
FLUX, SD = (REPOSITORY / f"example_workflows/OneDiff for {name}.json" for name in ("Flux Schnell", "SD 1.5"))
NOT_RUN, COMPILED = "Run the workflow", re.compile(r"Compiled \d+% of the model")
PATIENCE = 40_000
_SEEDS = itertools.count()  # or ComfyUI would reuse another test's picture


@pytest.fixture(scope="module")
def comfyui(tmp_path_factory):
    with running(tmp_path_factory, write_narrow_models) as server:
        yield server


@pytest.fixture(scope="module")
def chromium():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on the PATH")
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)
    expect.set_options(timeout=None)


@pytest.fixture
def browse(comfyui, chromium):
    """Opens ComfyUI in a browser of its own."""

    def open_one(style="canvas"):
        settings = {"Comfy.TutorialCompleted": True, "Comfy.VueNodes.Enabled": style == "vue"}
        comfyui.client.post("/settings", json={**settings, "Comfy.Minimap.Visible": False}).raise_for_status()
        return Window(chromium.new_page(viewport={"width": 1700, "height": 950}), comfyui, style)

    yield open_one
    for context in chromium.contexts:
        context.close()


class Window:
    def __init__(self, page, comfyui, style):
        self.page, self._comfyui, self._style = page, comfyui, style
        page.set_default_timeout(PATIENCE)
        page.goto(comfyui.url)
        page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow")
        is_hidden = "app.ui.settings.settingsLookup['Comfy.VueNodes.Enabled']?.type === 'hidden'"  # an early draft
        if style == "vue" and (not page.evaluate("LiteGraph.vueNodesMode") or page.evaluate(is_hidden)):
            pytest.skip("this front end offers one style of node")

    def open(self, file, name=None, **values):
        """In a new tab, with small pictures."""
        upload = {"name": f"{name or file.stem}.json", "mimeType": "application/json", "buffer": file.read_bytes()}
        self.page.set_input_files("#comfy-file-input", upload)
        self._wait_for_tab(name or file.stem)
        self.choose(**{"width": 64, "height": 64, "steps": 4, "seed": next(_SEEDS), **values})
        return self

    def switch_to(self, name):
        self.page.locator(".workflow-tabs").get_by_text(name).first.click()
        self._wait_for_tab(name)

    def _wait_for_tab(self, name):
        self.page.wait_for_function(
            "(name) => app.extensionManager.workflow.activeWorkflow.filename === name", arg=name
        )

    def choose(self, **values):
        widgets = "app.graph.nodes.flatMap((node) => node.widgets ?? []).filter((each) => each.name in values)"
        self.page.evaluate(f"(values) => {widgets}.forEach((each) => each.value = values[each.name])", values)

    def on(self, kind, code):
        return self.page.evaluate(f"(() => {{ const node = app.graph.findNodesByType('{kind}')[0]; {code} }})()")

    def insert(self, kind, **values):
        """A node that takes and gives a model, just before the sampler."""
        self.on(
            "KSampler",
            f"""const added = app.graph.add(LiteGraph.createNode('{kind}')), values = {json.dumps(values)};
            added.pos = [1160, 760];
            for (const each of added.widgets ?? []) each.value = values[each.name] ?? each.value;
            node.getInputNode(0).connect(0, added, 0);
            added.connect(0, node, 0);""",
        )

    def run(self):
        with self.page.expect_response(re.compile("/prompt$")) as reply:
            self.page.get_by_test_id("queue-button").first.click(position={"x": 20, "y": 12})
        assert reply.value.ok, reply.value.text()
        return reply.value.json()["prompt_id"]

    def finish(self, prompt):
        outcome = self._comfyui.wait_for(prompt)
        assert outcome["status"]["status_str"] == "success", self._comfyui.log.read_text()[-4000:]
        return outcome

    @property
    def text(self):
        """That of the node OneDiff, which comes before VAE Speedup in every workflow here."""
        return self.page.locator(".onediff-status:visible").first

    def picture(self, name):
        if folder := os.environ.get("ONEDIFF_TEST_SCREENSHOTS"):
            self.page.wait_for_timeout(1500)
            self.page.screenshot(path=Path(folder, f"comfyui-{name}-{self._style}.png"))


def test_a_first_run_shows_its_progress_and_then_the_share(browse):
    window = browse().open(FLUX, width=80)
    expect(window.text).to_contain_text(NOT_RUN)
    window.text.evaluate("""(panel) => {
        window.seen = [];
        const note = () => seen.push([panel.querySelector('p').textContent, panel.querySelector('progress')?.value]);
        new MutationObserver(note).observe(panel, {childList: true, subtree: true});
    }""")
    window.finish(window.run())
    expect(window.text).to_contain_text(COMPILED)
    seen = window.page.evaluate("seen")
    progress = [done for text, done in seen if text.startswith("Preparing the Transformer: block")]
    assert len(set(progress)) >= 4 and progress == sorted(progress)
    assert not any("Sped up" in text for text, _ in seen)


@pytest.mark.parametrize("style", ["canvas", "vue"])
def test_the_button_measures_and_saves_nothing(style, browse, comfyui):
    window, pictures = browse(style).open(SD), set(comfyui.data.glob("output/*.png"))
    for panel in (window.text, window.page.locator(".onediff-status:visible").last):
        panel.get_by_role("button", name="Measure").click()
        expect(panel).to_contain_text(re.compile(r"\d\.\d\dx.*With OneDiff: .*Without: .*Compiled"))
        window.picture("measured")
    assert set(comfyui.data.glob("output/*.png")) == pictures
    assert window.on("OneDiff", "return node.serialize().widgets_values") == ["auto", "off", False, False, "same"]
    window.choose(seed=next(_SEEDS))
    window.finish(window.run())
    expect(window.text).to_contain_text(COMPILED)
    expect(window.text).not_to_contain_text("Without")


def test_cancel_leaves_no_claim(browse, comfyui):
    window = browse().open(SD)
    window.insert("Gated", call=3, run=1)
    calls = comfyui.status()["graph_calls"]
    window.run()
    eventually(lambda: comfyui.status()["graph_calls"] == calls + 2)
    expect(window.text).to_contain_text("Running")
    window.page.evaluate("app.extensionManager.command.execute('Comfy.Interrupt')")
    comfyui.client.post("/probe/open")
    expect(window.text.locator("p")).to_have_text(["Cancelled."])


@pytest.mark.parametrize(
    "change",
    ["node.mode = 4", "node.getInputNode(0).connect(0, app.graph.findNodesByType('KSampler')[0], 0)"],
    ids=["bypassed", "unwired"],
)
def test_a_node_that_did_not_run_claims_nothing(change, browse):
    window = browse().open(SD)
    window.finish(window.run())
    expect(window.text).to_contain_text(COMPILED)
    window.on("OneDiff", change)
    window.finish(window.run())
    expect(window.text.locator("p")).to_have_text([re.compile("^Not used in the last run")])


def test_the_text_stays_in_its_tab_and_its_browser(browse, comfyui):
    window, stranger = browse().open(SD, "other").open(SD, "running"), browse().open(SD)
    window.insert("Gated", call=2, run=2)
    prompt = window.run()
    expect(window.text).to_contain_text("Running")
    window.switch_to("other")
    for each in (window, stranger):
        each.page.evaluate(
            "app.api.addEventListener('status', (e) => window.left = e.detail.exec_info.queue_remaining)"
        )
    comfyui.client.post("/probe/open")
    window.finish(prompt)
    for each in (window, stranger):
        each.page.wait_for_function("window.left === 0")  # which the server sends after the texts
        expect(each.text).to_contain_text(NOT_RUN)
        assert not each.page.get_by_text(re.compile("Compiled|Preparing")).count()
    window.switch_to("running")
    expect(window.text).to_contain_text(COMPILED)


def test_a_node_inside_a_subgraph_gets_its_text(browse):
    window = browse().open(SD)
    window.on("OneDiff", "window.inner = app.graph.convertToSubgraph(new Set([node])).subgraph")
    window.finish(window.run())
    window.page.evaluate("app.canvas.openSubgraph(inner)")
    expect(window.page.get_by_text(COMPILED)).to_be_visible()


@pytest.mark.parametrize("style", ["canvas", "vue"])
def test_several_notices_are_shown_whole(style, browse):
    window = browse(style).open(SD, step_cache="balanced", width=128, height=128)
    window.insert("FreeU_V2")
    window.insert("EasyCache")
    window.on("OneDiff", "node.setSize([node.size[0], 0])")
    window.finish(window.run())
    for words in (COMPILED, "FreeU", "a patch from EasyCache", "EasyCache already skips steps"):
        expect(window.text).to_contain_text(words)
    is_whole = """(panel) => {
        const last = panel.querySelector('p:last-of-type'), {left, bottom} = last.getBoundingClientRect();
        const node = panel.closest('[data-node-id]')?.getBoundingClientRect() ?? {bottom};
        const isInside = panel.scrollHeight <= panel.clientHeight + 1 && bottom <= node.bottom;
        return isInside && document.elementFromPoint(left + 5, bottom - 3) === last;
    }"""
    window.picture("notices")
    window.page.wait_for_function(is_whole, arg=window.text.element_handle())


def test_each_input_has_its_own_tooltip_and_there_is_a_help_page(browse, comfyui):
    inputs = comfyui.client.get("/object_info/OneDiff").json()["OneDiff"]["input"]["optional"]
    tips = {name: about["tooltip"] for name, (_, about) in inputs.items()}
    assert len(set(tips.values())) == len(tips) and "first" in tips["preset"]
    window = browse().open(SD)
    place = "const y = node.widgets.find((each) => each.name === 'step_cache').y + 10;"
    x, y = window.on("OneDiff", f"{place} return app.canvasPosToClientPos([node.pos[0] + 150, node.pos[1] + y])")
    window.page.mouse.move(x, y, steps=3)
    expect(window.page.get_by_text(tips["step_cache"])).to_be_visible()
    window.page.mouse.click(
        *window.on("OneDiff", "return app.canvasPosToClientPos([node.pos[0] + 150, node.pos[1] - 15])")
    )
    window.page.locator(".selection-toolbox").locator("[data-testid=info-button], .help-button").click()
    expect(window.page.get_by_role("heading", name="What each choice trades")).to_be_visible()
    for name in tips:
        expect(window.page.get_by_role("heading", name=name, exact=True)).to_be_visible()
    window.picture("help")


def test_the_search_finds_onediff_first_and_vae_speedup_beside_it(browse):
    window = browse().open(SD)
    window.page.mouse.dblclick(1000, 900, delay=30)
    box = window.page.get_by_role("dialog").or_(window.page.get_by_role("search"))  # the second in older front ends
    results = box.get_by_role("option").filter(has_text=re.compile(r"\w"))  # there, the input is an empty one
    for words in ("speed up", "faster", "compile"):
        box.get_by_role("combobox").first.fill("KSampler")
        expect(results.first).to_contain_text("KSampler")
        box.get_by_role("combobox").first.fill(words)
        expect(results.first).to_contain_text("faster (OneDiff)")
        expect(results.nth(1)).to_contain_text("VAE Speedup")
    window.picture("search")
    results.first.click()
    window.page.wait_for_function("app.graph.findNodesByTitle('OneDiff').length === 2")


def test_the_templates_have_titles_and_thumbnails(browse):
    window = browse()
    window.page.evaluate("app.extensionManager.command.execute('Comfy.BrowseTemplates')")
    window.page.get_by_role("dialog").get_by_text("onediff", exact=True).first.click()
    for template in TEMPLATES:
        thumbnail = window.page.get_by_role("img", name=template.stem, exact=True).first
        window.page.wait_for_function("(image) => image.naturalWidth > 0", arg=thumbnail.element_handle())
    window.picture("templates")
    window.page.get_by_role("img", name=FLUX.stem).first.click()
    expect(window.text).to_contain_text(NOT_RUN)


@pytest.mark.parametrize("file", [*TEMPLATES, *RELEASED], ids=lambda file: file.stem)
def test_a_workflow_opens_and_runs(file, browse, comfyui):
    window, calls = browse().open(file, steps=20), comfyui.status()["graph_calls"]
    if file.stem == "faster_with_a_lora":  # it named none
        window.page.keyboard.press("Escape")
        window.on("LoraLoader", "node.mode = 4")
    outputs = window.finish(window.run())["outputs"]
    expect(window.text).to_contain_text(COMPILED)
    assert comfyui.status()["graph_calls"] > calls and any("images" in each for each in outputs.values())
    assert ("step cache (balanced)" in window.text.inner_text()) == bool(
        re.search('"(balanced|faster)"', file.read_text())
    )
    window.picture(file.stem)
