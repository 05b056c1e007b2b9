"""What the cache does for a first call with hundreds of small graphs. File accesses are counted, not timed."""

import collections
import json
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import onediff_sd_webui as od
from helpers import counting, error, foreign
from onediff_sd_webui.cache import memos
from onediff_sd_webui.cache.about import About, Subject
from onediff_sd_webui.cache.graphs import Graphs
from onediff_sd_webui.cache.store import Store, make_key


@pytest.fixture
def accesses(monkeypatch, cache_dir):
    counted, scandir = collections.Counter(), os.scandir
    for name, method in (("_read", Store._read), ("write", Store.write)):

        def counting_method(*args, name=name, method=method):
            counted[name] += 1
            return method(*args)

        monkeypatch.setattr(Store, name, counting_method)

    def listing(folder):
        counted["listing"] += isinstance(folder, Path) and folder == cache_dir
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", listing)
    return counted


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, x):
        return x + self.linear(self.norm(x))


def patched_blocks(count):
    """Its forward is replaced, so each block is a region."""
    model = nn.Sequential(*(Block() for _ in range(count))).eval()
    source = "def forward(x):\n    for block in model:\n        x = block(x)\n    return x"
    model.forward = foreign(source, model=model)["forward"]
    return model


@pytest.mark.parametrize("backend", ["replay", pytest.param("native", marks=pytest.mark.native)])
def test_more_regions_with_the_same_graph_touch_no_more_files(backend, accesses, tmp_path):
    def first_call(blocks, folder):
        model, x = patched_blocks(blocks), torch.randn(2, 8)
        expected = model(x)
        accesses.clear()
        with counting() as moved:
            result = od.compile(model, backend=backend, options={"cache_dir": tmp_path / folder})(x)
        assert error(result, expected) < 1e-5 and (moved.graph_calls, moved.eager_calls) == (blocks, 0)
        return accesses["_read"], accesses["write"]

    assert first_call(3, "few") == first_call(60, "many")
    few, many = first_call(3, "few"), first_call(60, "many")  # as after a restart
    assert few == many and many[0] > 0 and many[1] == 0


def test_the_folder_is_listed_for_the_first_store_only(accesses, cache_dir):
    Graphs(cache_dir).save(make_key("first"), "[]", About())
    assert accesses["listing"] > 0
    accesses.clear()
    for number in range(40):
        Graphs(cache_dir).save(make_key(str(number)), "[]", About())
    assert (accesses["write"], accesses["listing"]) == (40, 0)


def test_an_unchanged_memo_is_neither_serialised_nor_written(accesses, cache_dir, monkeypatch):
    graphs, key = Graphs(cache_dir), make_key("memo")
    graphs.memo(key).numbers["calls"] = [0.5]
    graphs.keep_memo(key, graphs.memo(key), Subject(), "")
    monkeypatch.setattr(memos, "json", spy := mock.Mock(wraps=json))
    for each in (graphs, Graphs(cache_dir)):
        each.memo(key).numbers["calls"] = [0.5]
        each.keep_memo(key, each.memo(key), Subject(), "")
    assert (accesses["write"], spy.dumps.call_count) == (1, 0)
    graphs.memo(key).numbers["calls"][0] = None
    graphs.keep_memo(key, graphs.memo(key), Subject(), "")
    assert Graphs(cache_dir).memo(key).numbers == {"calls": [None]}


def test_a_memo_that_learns_what_its_file_holds_is_not_written(accesses, cache_dir):
    for graphs in (Graphs(cache_dir), Graphs(cache_dir)):
        graphs.memo(key := make_key("memo")).numbers["calls"] = [(1, 2)]  # which comes back from JSON as a list
        graphs.keep_memo(key, graphs.memo(key), Subject(), "")
    assert accesses["write"] == 1


def test_a_ledger_that_cannot_be_written_stops_neither_storing_nor_eviction(cache_dir, caplog):
    (cache_dir / "onediff-usage.txt").mkdir(parents=True)
    graphs = Graphs(cache_dir, limit_mb=1e-9)
    for name in "ab":
        graphs.save(make_key(name), name, About())
    assert ([entry.key for entry in graphs.store.entries()], caplog.messages) == ([make_key("b")], [])
