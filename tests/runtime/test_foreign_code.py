"""Small networks that show what foreign code finds, and what it costs."""

import copy
import functools
import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import onediff_sd_webui as od
from helpers import (
    by_graph,
    by_graphs,
    counting,
    error,
    foreign,
)
from onediff_sd_webui.capture.watchlist import Watchlist


class Small(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.a, self.b, self.c, self.same = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Identity()
        self.code, self.scale = code, 1.0

    def forward(self, x, *others):
        return self.code(self, x, *others)


def chain(net, x):
    return net.c(net.b(net.a(x)) * net.scale)


def same_as_eager(scenario, graphs):
    """`scenario(compile)` yields tensors."""
    results = []
    for compile in (lambda net: net, functools.partial(od.compile, backend="replay")):
        torch.manual_seed(0)
        with counting() as moved:
            results.append(list(scenario(compile)))
    assert all(error(actual, expected) < 1e-5 for expected, actual in zip(*results, strict=True))
    assert (moved.graph_calls, moved.eager_calls) == (graphs, 0)


def test_a_hook_and_the_model_share_the_callers_dict():
    def code(net, x, options):
        for options["block"], layer in enumerate((net.a, net.b)):
            x = layer(x)
        return x * options["scale"]

    def scenario(compile):
        net, options = Small(code), {}
        net.b.register_forward_hook(lambda *_: options.update(scale=options["scale"] + options["block"]))
        compile(net)
        for scale in range(3):
            options.update(scale=scale, block=-1)
            yield net(torch.randn(4, 8), options)

    same_as_eager(scenario, 3 * 2)


def test_a_tensor_keeps_the_tag_that_a_hook_gave_it():
    def scenario(compile):
        net = Small(chain)
        net.a.register_forward_hook(lambda _, __, result: setattr(result, "gain", 2.0))
        net.b.register_forward_pre_hook(lambda _, args: args[0] * args[0].gain)
        yield compile(net)(torch.randn(4, 8))

    same_as_eager(scenario, 3)


def test_foreign_code_finds_nothing_of_a_recording_that_runs_into_it():
    seen = []
    look = foreign(
        """
        def look(x):
            modes = torch._C._len_torch_function_stack() + torch._C._len_torch_dispatch_stack()
            seen.append((modes, sys.getprofile(), gc.isenabled(), x.sum().item()))
            return x
        """,
        seen=seen,
        sys=sys,
        gc=gc,
    )["look"]
    net, x = Small(lambda net, x, looks: net.b(look(net.a(x)) if looks else net.a(x))), torch.randn(4, 8)
    net(x, True)
    by_graph(od.compile(net), x, False)  # so that the next recording is lazy
    by_graphs(1, net, x, True), by_graphs(2, net, x, True)
    assert seen[0] == seen[1] and seen[2] == pytest.approx(seen[0], abs=1e-5)


@pytest.mark.parametrize("is_a_hook", [False, True])
def test_other_code_may_wait_for_a_call_on_another_thread(is_a_hook):
    wait = foreign("""
        def wait(net, x, pool, once):
            return x + pool.submit(torch.no_grad()(net), x).result(timeout=20) if once and once.pop() else x
    """)["wait"]

    def scenario(compile):
        with ThreadPoolExecutor(1) as pool:
            waiting = foreign("def call(x): return wait(net[0], x, pool, once)", wait=wait, pool=pool, once=[1], net=[])
            net = Small(chain if is_a_hook else lambda net, x, call=waiting["call"]: net.c(call(net.b(net.a(x)))))
            waiting["net"].append(net)
            if is_a_hook:
                net.b.register_forward_hook(lambda _, __, result: waiting["call"](result))
            yield compile(net)(torch.randn(4, 8))

    same_as_eager(scenario, 6 if is_a_hook else 4)


@pytest.mark.parametrize("duplicate", [copy.copy, nn.Module._replicate_for_data_parallel])
def test_a_shallow_copy_runs_its_own_forward(duplicate):
    net, x = od.compile(Small(chain)), torch.randn(4, 8)
    other = duplicate(net)
    other.scale = 3.0
    assert torch.equal(other(x), chain(other, x)) and error(by_graph(net, x), chain(net, x)) < 1e-5
    od.restore(other)
    by_graph(net, x)
    assert error(copy.copy(net).forward(x), chain(net, x)) == 0


def test_the_guards_work_grows_linearly_with_the_hooks(monkeypatch):
    def entries_checked(count):
        net, checked, check = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3 * count))), [], Watchlist.tensors
        for layer in net[::3]:
            layer.register_forward_hook(lambda *_: None)
        with monkeypatch.context() as patch:
            patch.setattr(Watchlist, "tensors", lambda self: checked.extend(self.tensor_ids) or check(self))
            for _ in range(2):
                by_graphs(3 * count, od.compile(net) if not checked else net, torch.randn(4, 8))
        return len(checked)

    assert entries_checked(40) == 10 * entries_checked(4) > 0
