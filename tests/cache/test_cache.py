"""The cache's folder and its entries."""

import contextlib
import os
import random
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

import onediff_sd_webui as od
from helpers import OUT_OF_MEMORY, Net, by_graph, counting, graph_entries, net_input, restart
from onediff_sd_webui.cache import catalogue
from onediff_sd_webui.cache.about import About, Subject
from onediff_sd_webui.cache.folder import cache_folder
from onediff_sd_webui.cache.store import DamagedEntry, Store, make_key
from onediff_sd_webui.engines.program import Routine


def after_a_restart(function, *inputs, **options):
    restart()
    with counting() as moved:
        result = by_graph(od.compile(function, **options), *inputs)
    return result, (moved.compiles, moved.cache_hits)


def test_a_restart_compiles_nothing_and_gives_the_same_bits():
    net, x = Net(), net_input()
    cold, counted = after_a_restart(net, x)
    assert counted == (1, 0)
    warm, counted = after_a_restart(net, x)
    assert counted == (0, 1)
    assert torch.equal(cold, warm)


def test_other_weights_share_an_entry_and_it_holds_none(cache_dir):
    after_a_restart(Net(), net_input())
    assert after_a_restart(Net(), net_input())[1] == (0, 1)
    (entry,) = (each.path for each in graph_entries(cache_dir))
    assert len(entry.read_text("ascii")) < 10_000


DIFFERENT = [
    lambda x: x * 2,
    lambda x: x * 2.0000002,
    lambda x: x + 2,
    lambda x: (x * 2).T,
    lambda x: -x[[0, 1]],
    lambda x: -x[0, 1],
    lambda x: -x[[1, 0]],
    lambda x: x.long() * 2,
    lambda x: x.long() * 2.0,
    lambda x: x.softmax(dim=0),
    lambda x: x.softmax(dim=1),
]


@pytest.mark.parametrize("order", [1, -1])
def test_different_computations_never_share_an_entry(order):
    x = torch.randn(2, 2) * 5
    for expected_counts in [(1, 0), (0, 1)]:
        for function in DIFFERENT[::order]:
            result, counted = after_a_restart(function, x)
            assert torch.equal(result, function(x))
            assert counted == expected_counts


def test_every_truncation_and_flipped_bit_is_detected(tmp_path):
    store, key = Store(tmp_path), make_key("a")
    store.write(key, "[1, 2]", About())
    assert store.read(key) == "[1, 2]"
    (entry,) = tmp_path.iterdir()
    whole, flip = entry.read_bytes(), random.Random(0)
    for n in range(len(whole)):
        for damaged in (whole[:n], whole[:n] + bytes([whole[n] ^ 1 << flip.randrange(8)]) + whole[n + 1 :]):
            entry.write_bytes(damaged)
            with contextlib.suppress(DamagedEntry):
                assert store.read(key) is None
                assert store.foreign_files() == [entry]  # the flip made it look like another format


@pytest.mark.parametrize("damage", ["truncated", "empty", "another graph's", "well-formed but wrong"])
def test_a_damaged_entry_is_rebuilt(damage, cache_dir, tmp_path, caplog, monkeypatch):
    keys, write = [], Store.write
    monkeypatch.setattr(Store, "write", lambda store, key, *rest: write(store, keys.append(key) or key, *rest))
    x = torch.ones(2)
    after_a_restart(torch.sin, x)
    (entry,) = (each.path for each in graph_entries(cache_dir))
    whole = entry.read_bytes()
    if damage == "another graph's":
        after_a_restart(torch.cos, x, options=od.Options(cache_dir=tmp_path / "other"))
        shutil.copy(graph_entries(tmp_path / "other")[0].path, entry)
    elif damage == "well-formed but wrong":
        Store(cache_dir).write(keys[0], Store(cache_dir).read(keys[0]).replace("sin", "cos"), About())
    else:
        entry.write_bytes(whole[:-9] if damage == "truncated" else b"")
    result, counted = after_a_restart(torch.sin, x)
    assert torch.equal(result, x.sin())
    assert counted == (1, 0)
    assert "damaged cache entry was rebuilt" in caplog.text
    assert entry.read_bytes() == whole


@pytest.mark.parametrize("fault", OUT_OF_MEMORY, ids=repr)
def test_running_out_of_memory_is_not_taken_for_damage(fault, monkeypatch, caplog):
    x, compiled = torch.ones(2), od.compile(torch.sin)
    after_a_restart(torch.sin, x)
    with counting() as moved:
        with monkeypatch.context() as patch:
            patch.setattr(Routine, "__call__", mock.Mock(side_effect=fault))
            assert torch.equal(compiled(x), x.sin())
        by_graph(compiled, x)
    assert (moved.compiles, moved.cache_hits) == (0, 1)
    assert "ran out of memory" in caplog.text and "damaged" not in caplog.text


@pytest.mark.parametrize(("first_limit", "second_limit", "entries"), [(1e-9, 1000, 1), (1000, 1e-9, 3)])
def test_each_compile_keeps_its_own_limit(first_limit, second_limit, entries, cache_dir):
    first = od.compile(torch.sin, options={"cache_limit_mb": first_limit})
    od.compile(torch.cos, options={"cache_limit_mb": second_limit})
    for size in (1, 2, 3):
        by_graph(first, torch.ones(size))
    assert len(graph_entries(cache_dir)) == entries


@pytest.mark.parametrize("name", ["file", "file/below", "nul\0byte"])
def test_an_unwritable_folder_warns_once(name, tmp_path, caplog):
    (tmp_path / "file").write_text("mine")
    compiled = od.compile(torch.sin, options={"cache_dir": f"{tmp_path}/{name}"})
    for size in (1, 2, 3):
        assert torch.equal(by_graph(compiled, torch.ones(size)), torch.ones(size).sin())
    assert len(caplog.messages) == 1
    assert f"the cache folder {tmp_path / name} cannot be written" in caplog.text
    assert (tmp_path / "file").read_text() == "mine"


def test_a_full_disk_leaves_no_half_entry(cache_dir, monkeypatch, caplog):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    by_graph(od.compile(torch.sin), torch.ones(1))
    assert list(cache_dir.iterdir()) == []
    assert "No space left on device" in caplog.text


@pytest.mark.parametrize(
    "typed", ["my gräphs", " my gräphs ", '"my gräphs"', "'my gräphs/' ", "./my gräphs/", "~/my gräphs"]
)
def test_the_folder_as_people_type_it(typed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    assert cache_folder(typed) == tmp_path / "my gräphs"


@pytest.mark.parametrize("blank", [None, "", "  ", '""'])
def test_a_blank_folder_is_the_default(blank, cache_dir, monkeypatch):
    assert cache_folder(blank, Path("host")) == cache_dir
    monkeypatch.delenv("ONEDIFF_CACHE_DIR")
    assert cache_folder(blank, Path("host")) == Path("host")
    assert cache_folder(blank).name == "onediff-sd-webui"


def test_a_label_changes_nothing_else_and_entries_are_grouped_by_what_they_serve(tmp_path):
    store, unet = Store(tmp_path), About(Subject("SD1", "UNet", "512x512", 1), "replay")
    for name, about in (("a", unet), ("b", unet), ("c", About())):
        store.write(make_key(name), name, about)
    for label in ("two\nlines", "../up", "../up"):
        store.label(make_key("a"), label)
    assert store.read(make_key("a")) == "a"
    found = {row.subject: (len(row.entries), row.labels) for row in catalogue.rows(store)}
    assert found == {unet.subject: (2, ["../up", "two\nlines"]), Subject(): (1, [])}


def test_only_entries_of_this_format_are_listed(tmp_path):
    (tmp_path / "notes.odgraph").write_text("mine")
    (tmp_path / f"{make_key('newer')}.odgraph").write_text("onediff-graph 2\n")
    (tmp_path / f"{make_key('folder')}.odgraph").mkdir()
    (tmp_path / f"{make_key('damaged')}.odgraph").write_bytes(b"\xff")
    assert [(entry.key, entry.about.subject.part) for entry in Store(tmp_path).entries()] == [
        (make_key("damaged"), "damaged")
    ]
