"""The panel's doctor and its button for a compiler, in a real WebUI and in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from helpers import eventually, workers

pytestmark = pytest.mark.host


@pytest.fixture(scope="module")
def webui(launch, browser):
    with launch(host="any") as server:
        yield server


def test_the_doctors_button(open_tab):
    tab = open_tab(theme="dark")
    tab.tick("advanced")
    tab["examine"].click()
    expect(tab["report"].locator("progress")).to_be_visible()
    expect(tab["report"].locator("p").first).to_contain_text("OneDiff works here", timeout=900_000)
    expect(tab["report"].locator("tr", has_text="replay")).to_contain_text("gave eager's result")
    expect(tab["examine"]).to_have_text("Check again")
    tab.screenshot("doctor")


def test_the_doctor_can_be_stopped_and_does_not_hold_up_a_reload(open_tab, launch):
    with launch("--api") as server:
        tab = open_tab(server=server)
        tab.tick("advanced")
        tab["examine"].click()
        expect(tab["report"]).to_contain_text(re.compile("Checking (device|replay|native)"))
        tab["report"].get_by_role("button", name="Stop").click()
        expect(tab["report"]).to_contain_text("The doctor was stopped.")
        tab["examine"].click()
        expect(tab["report"]).to_contain_text(re.compile("Checking (device|replay|native)"))
        with tab.page.expect_navigation(timeout=60_000):
            tab.page.evaluate("gradioApp().getElementById('settings_restart_gradio').click()")
        eventually(lambda: not workers("probes"), 20)
        assert server.compiled().calls[0]


def test_the_button_installs_a_compiler_from_pypi_for_the_next_image(open_tab, launch, no_compiler):
    settings = {"onediff_compiler_backend": "native"}
    with launch("--api", "--enable-insecure-extension-access", settings=settings) as server:
        tab = open_tab(server=server)
        tab.tick("advanced")
        assert "OneDiff: replay" in tab.generate("a bridge")
        expect(tab["details"]).to_contain_text("press Install a compiler")
        tab["install_compiler"].click()
        expect(tab["installed"].locator("progress")).to_be_visible()
        expect(tab["installed"]).to_contain_text("The compiler is installed", timeout=600_000)
        expect(tab["engines"]).not_to_contain_text("native cannot run")
        assert "OneDiff: native" in tab.generate("a tower")
        tab.screenshot("compiler")
