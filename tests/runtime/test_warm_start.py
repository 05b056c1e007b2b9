"""A graph that was verified on this machine is found again without the model's arithmetic, and never by a name."""

import copy
import json

import pytest
import torch
from torch import nn

import onediff_sd_webui as od
from helpers import (
    Net,
    by_graph,
    by_graphs,
    counting,
    diffusers_unet,
    eager_products,
    error,
    foreign,
    ldm_unet,
    net_input,
    restart,
    unet_inputs,
)
from onediff_sd_webui.cache import machine
from onediff_sd_webui.cache.about import MEMO
from onediff_sd_webui.cache.store import Store


def started(model):
    restart()
    return od.compile(copy.deepcopy(model), backend="replay")


def first_call(model, *inputs, graphs=1):
    with counting() as moved, eager_products() as products:
        result = by_graphs(graphs, model, *inputs)
    return getattr(result, "sample", result), moved, len(products)


@pytest.mark.parametrize("make", [ldm_unet, diffusers_unet])
def test_a_new_graph_costs_one_eager_call_and_a_known_one_none(make):
    model, inputs = make(), unet_inputs()
    with eager_products() as in_one_call:
        model(*inputs)
    cold, moved, products = first_call(compiled := started(model), *inputs)
    assert (moved.compiles, moved.extra_calls, products) == (1, 1, len(in_one_call))
    second, moved, products = first_call(compiled, *inputs)
    assert (moved.recordings, moved.extra_calls, products) == (0, 0, 0)
    warm, moved, products = first_call(started(model), *inputs)
    assert (moved.compiles, moved.cache_hits, moved.extra_calls, products) == (0, 1, 0, 0)
    assert torch.equal(cold, warm) and torch.equal(cold, second)


CHANGES = {
    "the order of layers": lambda net: setattr(net, "blocks", nn.ModuleList([*net.blocks, net.blocks[0]])),
    "a padding": lambda net: setattr(net.blocks[2].conv, "padding_mode", "circular"),
    "a number": lambda net: setattr(net.blocks[1], "gain", 0.75),
    "a norm's epsilon": lambda net: setattr(net.blocks[0].norm, "eps", 0.5),
    "a hook": lambda net: net.blocks[1].conv.register_forward_hook(lambda _, args, result: -result),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_misses_and_is_verified(change):
    net, x = Net(), net_input()
    before = started(net)(x)
    CHANGES[change](net)
    result, moved, _ = first_call(started(net), x, graphs=4 if change == "a hook" else 1)
    assert moved.extra_calls == moved.compiles == (3 if change == "a hook" else 1)
    assert error(result, net(x)) < 1e-5 < error(result, before)


def test_another_machine_verifies_for_itself(monkeypatch):
    net, x = Net(), net_input()
    started(net)(x)
    monkeypatch.setattr(machine, "cpu_features", lambda: "another processor")
    _, moved, products = first_call(started(net), x)
    assert (moved.compiles, moved.extra_calls, products) == (0, 1, 4)


def test_patched_models_are_looked_up_layer_by_layer():
    net, x = Net(), net_input()
    for block in net.blocks:
        block.norm.register_forward_hook(lambda _, args, result: result.flip(1))
    cold = started(net)(x)
    warm, moved, products = first_call(started(net), x, graphs=4)
    assert (moved.compiles, moved.extra_calls, products, torch.equal(cold, warm)) == (0, 0, 0, True)
    net.blocks[2].conv.padding_mode = "circular"
    result, moved, products = first_call(started(net), x, graphs=4)
    assert (moved.compiles, products, error(result, net(x)) < 1e-5) == (1, 1, True)


class Remembers(Net):
    def forward(self, x):
        result = super().forward(x)
        if getattr(self, "remembers", False):
            self.seen = result[0]
        if getattr(self, "fails", False):
            raise KeyboardInterrupt
        return result


@pytest.mark.parametrize("fails", [False, True])
def test_what_a_model_stores_has_its_real_values(fails):
    net, x = Remembers(), net_input()
    started(net)(x)
    compiled = started(net)
    compiled.remembers, compiled.fails = True, fails
    try:
        compiled(x)
    except KeyboardInterrupt:
        assert fails
    assert torch.equal(compiled.seen, net(x)[0])


class Peeks(Net):
    def forward(self, x):
        result = super().forward(x)
        return result * self.peek(result) if hasattr(self, "peek") else result


@pytest.mark.parametrize(
    "peek", [lambda x: x.max().item(), foreign("def peek(x): return float(x.numpy().max())")["peek"]]
)
def test_code_that_reads_a_value_finds_it_there(peek):
    net, x = Peeks(), net_input()
    started(net)(x)
    net.peek = peek
    assert torch.equal(started(net)(x), net(x))


def test_a_damaged_memo_is_written_again(cache_dir):
    net, x, store = Net(), net_input(), Store(cache_dir)
    started(net)(x)
    (memo,) = [entry.path for entry in store.entries() if entry.about.engine == MEMO]
    memo.write_bytes(memo.read_bytes()[:-9])
    assert [first_call(started(net), x)[1].extra_calls for _ in range(2)] == [1, 0]
    assert not store.damaged()


def test_a_bad_index_raises_eagers_error_and_costs_no_entry(cache_dir):
    table = nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 8))
    started(table)(torch.tensor([1, 2]))
    entries = {entry.key for entry in Store(cache_dir).entries()}
    with pytest.raises(IndexError):
        started(table)(torch.tensor([1, 7]))
    assert {entry.key for entry in Store(cache_dir).entries()} == entries


@pytest.mark.parametrize("body", ["", "[1, 2, 3]", '[{"a": [[-1], [1], "torch.float32", "cpu"]}, {}, {}]', "[" * 9999])
def test_a_memo_that_makes_no_sense_only_costs_a_verification(body, cache_dir):
    net, x, store = Net(), net_input(), Store(cache_dir)
    cold = started(net)(x)
    (memo,) = [entry for entry in store.entries() if entry.about.engine == MEMO]
    store.write(memo.key, body, memo.about)
    result, moved, _ = first_call(started(net), x)
    assert (moved.compiles, moved.extra_calls, torch.equal(result, cold)) == (0, 1, True)
    assert all(json.loads(store.read(memo.key))[::2])


def test_a_change_that_a_failed_call_made_is_not_forgotten():
    class Spoils(Net):
        def forward(self, x):
            if len(x) == 1:
                self.blocks[0].gain = 3.0
                raise ValueError
            return super().forward(x)

    net, x = Spoils(), net_input()
    compiled = od.compile(net.forward)
    by_graph(compiled, x)
    with pytest.raises(ValueError):
        compiled(x[:1])
    assert error(by_graph(compiled, x), net(x)) < 1e-5
