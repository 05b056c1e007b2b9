"""Cache folders that a release wrote stay usable. Their graphs may be built again under other keys."""

import os
import re
import shutil
import time

import pytest
from releases import RELEASES, SMALL, latents, missing, tiny_model, tiny_pipe, tiny_webui

import onediff_sd_webui as od
from helpers import by_graph, error
from onediff import infer_compiler
from onediff_sd_webui.cli.main import main

LEDGER = "onediff-usage.txt"


@pytest.fixture
def webui(monkeypatch, tmp_path):
    return tiny_webui(monkeypatch, tmp_path)


@pytest.fixture(autouse=True, params=RELEASES)
def release(request):
    return RELEASES[request.param]


@pytest.fixture(autouse=True)
def files(release, cache_dir):
    """The entries in a copy of the release's cache, last used long ago."""
    copied = [file for file in shutil.copytree(release.folder / "cache", cache_dir).iterdir() if file.name != LEDGER]
    for file in copied:
        os.utime(file, (1e9, 1e9))
    return copied


def table(text):
    """The cells in each row of `cache list`, without the date, which depends on the time zone."""
    _header, *rows = (re.split(" {3,}", line) for line in text.splitlines() if "   " in line)
    return [[cell for cell in row if not re.match(r"\d{4}-", cell)] for row in rows]


def test_the_command_lists_and_verifies_them(release, files, capsys):
    assert main(["cache", "list"]) == 0
    rows = table(capsys.readouterr().out)
    for released in release.surface["cache list"]:
        assert any([cell for cell in row if cell in released] == released for row in rows), (released, rows)
    assert main(["cache", "verify"]) == 0
    # An entry that is skipped would pass too, so each must also fail once it is damaged.
    for file in files:
        file.write_bytes(file.read_bytes() + b"0")
    assert main(["cache", "verify"]) == 1
    printed = capsys.readouterr().out
    assert all(file.name in printed for file in files)


def test_the_route_lists_them_and_deletes_each(release, files, webui):
    api = webui.api()
    entries = api.get("cache").json()["entries"]
    for released in release.surface["GET cache"]:
        (entry,) = [entry for entry in entries if not missing(released, entry)]
        assert api.delete(f"cache/{entry['id']}").json()["deleted"] == released["graphs"]
    assert not any(file.exists() for file in files)


def test_the_same_job_runs_beside_them_and_knows_their_label(webui):
    result = webui.generate("Positional", [False, "my portraits"], **SMALL)
    assert (result.infotext["OneDiff"], result.comments) == ("replay", [])


def test_the_same_model_compiles_beside_them(caplog):
    model, x = tiny_model(), latents(16)
    expected = model(x)
    assert error(by_graph(od.compile(model), x), expected) < 1e-5
    assert not [record for record in caplog.records if record.name == "onediff_sd_webui"]
    assert error(od.compile(model, backend="replay", options={"int8": True})(x), expected) < 0.05
    assert "damage" not in caplog.text
    assert main(["cache", "verify"]) == 0


def test_a_saved_pipeline_loads_and_is_only_read(release, tmp_path, caplog):
    folder = shutil.copytree(release.folder / "cached_pipe", tmp_path / "cached_pipe")
    pipe, x = tiny_pipe(), latents(24)
    expected, before = pipe.unet(x), {file: file.read_bytes() for file in folder.iterdir()}
    od.load_pipe(od.compile_pipe(pipe, backend="replay"), folder)
    assert error(by_graph(pipe.unet, x), expected) < 1e-5
    assert not [record for record in caplog.records if record.name == "onediff_sd_webui"]
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


@pytest.mark.parametrize("release", ["032e706"], indirect=True)
def test_a_file_from_save_graph_loads(release, caplog):
    model, x = tiny_model(), latents(24)
    expected = model(x)
    infer_compiler.compile(model, backend="replay").load_graph(release.folder / "saved_graph.zip")
    assert error(by_graph(model, x), expected) < 1e-5
    assert not [record for record in caplog.records if record.name == "onediff_sd_webui"]


@pytest.mark.parametrize("release", ["032e706"], indirect=True)
@pytest.mark.parametrize("age", [0, 10**7])
def test_the_total_in_a_ledger_still_counts_towards_the_limit(age, files, cache_dir):
    total, _counted_at = map(int, (cache_dir / LEDGER).read_text().split())
    (cache_dir / LEDGER).write_text(f"{total} {int(time.time()) - age}")
    for limit, height, all_stay in ((2 * total, 4, True), (total, 2, False)):
        by_graph(od.compile(tiny_model(), backend="replay", options={"cache_limit_mb": limit / 1e6}), latents(height))
        assert all(file.exists() for file in files) == all_stay
    assert main(["cache", "clear"]) == 0
    assert list(cache_dir.iterdir()) == []


@pytest.mark.parametrize("way", ["option", "setting", "command", "route"])
def test_they_are_evicted_and_cleared(way, release, files, request):
    """A limit applies when an entry is written, so these sizes are new to the cache."""
    webui = request.getfixturevalue("webui") if way in ("setting", "route") else None  # it patches torch's layers
    if way == "option":
        by_graph(od.compile(tiny_model(), backend="replay", options={"cache_limit_mb": 1e-6}), latents(4))
    elif way == "setting":
        webui.opts.onediff_cache_limit_mb = 1e-6
        webui.generate("OneDiff", width=64, height=96)
    elif way == "command":
        assert main(["cache", "clear"]) == 0
    else:
        graphs = sum(row["graphs"] for row in release.surface["GET cache"])  # memos go too, but are not counted
        assert webui.api().delete("cache").json()["deleted"] == graphs
    assert not any(file.exists() for file in files)
