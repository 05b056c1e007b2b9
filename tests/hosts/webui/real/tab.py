"""A WebUI's page in Chromium. Screenshots go to the folder that ONEDIFF_TEST_SCREENSHOTS names."""

import os
from pathlib import Path

from playwright.sync_api import expect

expect.set_options(timeout=30_000)


class Tab:
    def __init__(self, browser, webui, name="txt2img", theme="light"):
        self.name, self.errors = name, []
        self.page = page = browser.new_page(viewport={"width": 1500, "height": 1600})
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: self.errors.append(error.stack))
        page.route(lambda url: not url.startswith(webui.url), lambda route: route.abort())  # fonts, for one
        page.goto(f"{webui.url}/?__theme={theme}")
        page.wait_for_function("typeof opts === 'object' && 'onediff_always_on' in opts")
        page.locator("#tabs > .tab-nav button", has_text=name).click()
        self.script = page.locator(f"#tab_{name} #script_list")
        self.prompt = page.locator(f"#{name}_prompt textarea")
        for control in ("steps", "width", "height"):
            page.locator(f"#{name}_{control} input[type=number]").fill(str(webui.usual_job[control]))

    def __getitem__(self, name):
        return self.page.locator(f"#{self.name}_onediff_{name}").last

    def choose(self, dropdown, choice):
        dropdown.locator("input").click()
        dropdown.locator("li").and_(self.page.get_by_label(choice, exact=True)).click()

    def tick(self, *sections):
        self["on-visible-checkbox"].check()
        if not self["panel"].is_visible():  # once the tick has been clicked, it no longer opens the accordion
            self["on"].locator(".label-wrap .icon").first.click()
        self.open(*sections)

    def open(self, *sections):
        expect(self["panel"]).to_be_visible()
        for section in sections:
            self[section].locator(".label-wrap").click()

    def preset(self, title):
        return self["presets"].locator("label", has=self.page.get_by_text(title, exact=True)).locator("input")

    def paste(self, infotext):
        self.prompt.fill(infotext)
        self.page.wait_for_timeout(1000)  # gradio 4 would send the text from before
        self.page.locator(f"#tab_{self.name} #paste").click()
        expect(self.prompt).not_to_have_value(infotext)

    def use_twenty_steps(self):
        self.page.locator(f"#{self.name}_steps input[type=number]").fill("20")  # with few, no step would be cached

    def save_folder(self, typed):
        self["folder"].locator("input").fill(typed)
        self["save_folder"].click()

    def generate(self, prompt):
        """Returns the infotext."""
        self.prompt.fill(prompt)
        self.page.locator(f"#{self.name}_generate").click()
        info = self.page.locator(f"#html_info_{self.name}").last
        expect(info).to_contain_text(prompt, timeout=300_000)
        expect(self.page.locator(f"#{self.name}_interrupt")).to_be_hidden()
        return info.inner_text()

    def screenshot(self, name):
        if folder := os.environ.get("ONEDIFF_TEST_SCREENSHOTS"):
            self.page.mouse.move(0, 0)
            self["on"].screenshot(path=Path(folder, f"{name}.png"))
