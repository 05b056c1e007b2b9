import contextlib
import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

pytest.register_assert_rewrite("real_webui")

from real_webui import WebUI, is_forge, prepare, write_models  # noqa: E402
from tab import Tab  # noqa: E402


@pytest.fixture(scope="session")
def folder():
    if not os.environ.get("ONEDIFF_TEST_WEBUI"):
        pytest.skip("ONEDIFF_TEST_WEBUI names no WebUI")
    return Path(os.environ["ONEDIFF_TEST_WEBUI"]).resolve()


@pytest.fixture(scope="session")
def models(folder, tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    if not is_forge(folder):
        write_models(folder, models)
    yield models
    shutil.rmtree(models)


@pytest.fixture(scope="session")
def full_size_checkpoint(folder, models):
    from full_size_models import CHECKPOINT, write_full_size_models

    write_full_size_models(folder, models)
    return CHECKPOINT


@pytest.fixture(scope="session")
def launch(folder, tmp_path_factory, request):
    """Gives a context manager for a WebUI with a data folder of its own."""

    @contextlib.contextmanager
    def launched(*flags, host="A1111", extensions=(), full_size=False, settings=None):
        if host != "any" and is_forge(folder) != (host == "Forge"):
            pytest.skip(f"this test is for {host}")
        for name in extensions:
            if not (folder / "extensions" / name).is_dir():
                pytest.skip(f"the WebUI does not have the extension {name}")
        job, settings = {}, dict(settings or {})
        if full_size or is_forge(folder):
            settings["sd_model_checkpoint"] = request.getfixturevalue("full_size_checkpoint")
            job = {"checkpoint": settings["sd_model_checkpoint"], "steps": 2, "width": 64, "height": 64}
        data = tmp_path_factory.mktemp("webui")
        prepare(folder, data, extensions, **settings)
        server = WebUI(folder, data, request.getfixturevalue("models"), **job)
        server.start(*flags)
        try:
            yield server
        finally:
            server.stop()

    return launched


@pytest.fixture(scope="module")
def webui(launch):
    with launch() as server:
        yield server


@pytest.fixture(scope="module")
def browser(folder):
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def open_tab(browser, request):
    tabs = []

    def open_one(*args, server=None, **kwargs):
        tabs.append(Tab(browser, server or request.getfixturevalue("webui"), *args, **kwargs))
        return tabs[-1]

    yield open_one
    for tab in tabs:
        assert tab.page.evaluate("window.injected") is None
        assert [error for error in tab.errors if "onediff" in error] == []
        tab.page.close()
