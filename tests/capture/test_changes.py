"""Whatever changes about a compiled model, the next call gives the new result."""

import contextlib
import contextvars
import copy
import functools
import gc
import os
import threading
import types
import weakref

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional

import onediff_sd_webui as od
from helpers import Block, Net, by_graph, counting, error, net_input
from onediff_sd_webui.capture.snapshot import Snapshot
from onediff_sd_webui.weights import derived

GAIN = 2.0


def conv(net):
    return net.blocks[1].conv


def differs_after(change, net=None):
    """Applies the change to a compiled net and to its eager twin. Returns how the counters moved on the next call."""
    net, x = net or Net(), net_input()
    twin = copy.deepcopy(net)
    before = by_graph(od.compile(net), x)
    for model in (net, twin):
        torch.manual_seed(1)
        change(model)
    with counting() as moved:
        after = net(x)
    assert error(after, twin(x)) < 1e-4
    assert error(after, before) > 1e-3
    return moved


WEIGHT_CHANGES = {
    "in place": lambda net: conv(net).weight.mul_(1.5),
    "one element in place": lambda net: conv(net).weight[3, 5, 1, 2].add_(4),
    "through .data": lambda net: conv(net).weight.data.mul_(1.5),
    "one filter through .data": lambda net: conv(net).weight.data[37].add_(1),
    "one input channel through .data": lambda net: conv(net).weight.data[:, 11].add_(1),
    "one tap through .data": lambda net: conv(net).weight.data[:, :, 2, 0].add_(1),
    "one element through .data": lambda net: conv(net).weight.data[3, 5, 1, 2].add_(4),
    "a block through .data": lambda net: conv(net).weight.data[:32, 32:].zero_(),
    "assigning .data": lambda net: setattr(conv(net).weight, "data", conv(net).weight * 2),
    "load_state_dict": lambda net: net.load_state_dict(Net().state_dict()),
    "load_state_dict by assignment": lambda net: net.load_state_dict(Net().state_dict(), assign=True),
    "a new Parameter": lambda net: setattr(conv(net), "weight", nn.Parameter(conv(net).weight * 2)),
    "a new layout": lambda net: conv(net).to(memory_format=torch.channels_last).weight.mul_(2),
    "a bias": lambda net: conv(net).bias.data.add_(1),
    "a buffer": lambda net: setattr(net, "offset", net.offset * 2),
    "an equal layer": lambda net: setattr(net.blocks[1], "conv", nn.Conv2d(64, 64, 3, padding=1).eval()),
}


@pytest.mark.parametrize("change", WEIGHT_CHANGES)
def test_a_changed_weight_needs_no_recording(change):
    moved = differs_after(WEIGHT_CHANGES[change])
    assert (moved.graph_calls, moved.eager_calls, moved.recordings, moved.compiles) == (1, 0, 0, 0)


@pytest.mark.parametrize("change", ["in place", "one element in place"])
def test_weights_made_in_inference_mode_have_no_version_and_are_still_followed(change):
    with torch.inference_mode():
        assert differs_after(WEIGHT_CHANGES[change]).graph_calls == 1


class Doubled(Block):
    def forward(self, x):
        return super().forward(x) * 2


STRUCTURE_CHANGES = {
    "a number": lambda net: setattr(net.blocks[0], "gain", 0.9),
    "a torch layer's option": lambda net: setattr(conv(net), "padding_mode", "circular"),
    "a bias removed": lambda net: setattr(net.first, "bias", None),
    "a block added": lambda net: net.blocks.append(Block(64).eval()),
    "a block removed": lambda net: net.blocks.__delitem__(0),
    "a class swapped": lambda net: setattr(net.blocks[0], "__class__", Doubled),
    "weights tied": lambda net: setattr(conv(net), "weight", net.blocks[0].conv.weight),
    "a weight's shape": lambda net: setattr(net.offset, "data", torch.randn(1, 32, 1)),
}


@pytest.mark.parametrize("change", STRUCTURE_CHANGES)
def test_a_changed_structure_is_recorded_again(change):
    moved = differs_after(STRUCTURE_CHANGES[change])
    assert (moved.graph_calls, moved.eager_calls, moved.recordings) == (1, 0, 1)


def test_untying_weights_is_noticed():
    net = Net()
    STRUCTURE_CHANGES["weights tied"](net)
    assert differs_after(WEIGHT_CHANGES["a new Parameter"], net).graph_calls == 1


PATCHES = {
    "a hook": lambda net: conv(net).register_forward_hook(lambda layer, args, out: out * 2),
    "a pre-hook": lambda net: conv(net).register_forward_pre_hook(lambda layer, args: args[0] * 2),
    "a layer's forward": lambda net: setattr(conv(net), "forward", torch.tanh),
}


@pytest.mark.parametrize("patch", PATCHES)
def test_only_the_patched_layer_runs_outside_the_graph(patch, caplog):
    moved = differs_after(PATCHES[patch])
    assert (moved.graph_calls, moved.eager_calls) == (
        3 if "forward" in patch else 4,
        0,
    )  # a hook lies outside its layer
    assert len(caplog.messages) == 1
    assert "blocks.1.conv" in caplog.text


def test_blocks_stay_compiled_when_the_models_forward_is_replaced():
    def bypass(net):
        net.forward = lambda x: net.blocks[2](net.blocks[0](net.first(x)))

    moved = differs_after(bypass)
    assert (moved.graph_calls, moved.compiles) == (2, 1)  # equal blocks are one graph


def test_a_hook_runs_on_every_call_and_the_graph_returns_when_it_goes():
    net, x, seen = od.compile(Net()), net_input(), []
    first = by_graph(net, x)
    hook = conv(net).register_forward_hook(lambda *_: seen.append(None))
    for _ in range(3):
        net(x)
    hook.remove()
    assert len(seen) == 3
    assert torch.equal(by_graph(net, x), first)


def test_a_hook_on_all_modules_runs():
    net, x, seen = od.compile(Net()), net_input(), []
    by_graph(net, x)
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        net(x)
    assert conv(net) in seen


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (Block, "forward", lambda self, x: self.conv(x)),
        (nn.GroupNorm, "forward", lambda self, x: x),
        (functional, "silu", lambda x: x),
        (functional, "group_norm", lambda x, *_: x),
    ],
)
def test_a_patched_class_or_function_takes_effect(owner, name, replacement, monkeypatch):
    differs_after(lambda _: monkeypatch.setattr(owner, name, replacement))


class Slotted:
    __slots__ = ("__weakref__", "gain")


class Configured(nn.Module):
    class_gain = 1.0

    def __init__(self):
        super().__init__()
        self.config = {"gains": [1.0], "nested": types.SimpleNamespace(gain=1.0)}
        self.flags = set()
        self.table = numpy.ones(2)
        self.plain = torch.ones(3)
        self.slotted = Slotted()
        self.slotted.gain = 1.0

    def forward(self, x):
        gain = self.config["gains"][-1] * self.config["nested"].gain * self.slotted.gain * float(self.table[0])
        return x * self.plain * gain * GAIN * self.class_gain * (1 + len(self.flags)) * getattr(self, "late", 1)


STATE_CHANGES = {
    "list item": lambda model, _: model.config["gains"].__setitem__(0, 3.0),
    "list grown": lambda model, _: model.config["gains"].append(3.0),
    "object": lambda model, _: setattr(model.config["nested"], "gain", 3.0),
    "slot": lambda model, _: setattr(model.slotted, "gain", 3.0),
    "set": lambda model, _: model.flags.update("ab"),
    "array": lambda model, _: model.table.fill(3),
    "tensor attribute": lambda model, _: setattr(model, "plain", torch.full((3,), 3.0)),
    "new attribute": lambda model, _: setattr(model, "late", 3),
    "class attribute": lambda _, patch: patch.setattr(Configured, "class_gain", 3.0),
    "global": lambda _, patch: patch.setitem(globals(), "GAIN", 6.0),
}


@pytest.mark.parametrize("change", STATE_CHANGES)
def test_state_is_guarded_wherever_it_lies(change, monkeypatch):
    model, x = od.compile(Configured()), torch.ones(3)
    assert by_graph(model, x).tolist() == [2, 2, 2]
    STATE_CHANGES[change](model, monkeypatch)
    assert by_graph(model, x).tolist() == [6, 6, 6]


def test_a_container_replaced_by_an_equal_one_is_still_watched():
    model, x = od.compile(Configured()), torch.ones(3)
    by_graph(model, x)
    model.config = {**model.config, "gains": [1.0]}
    by_graph(model, x)
    model.config["gains"][0] = 3.0
    assert by_graph(model, x).tolist() == [6, 6, 6]


def test_the_order_of_layers_and_of_a_dict_is_guarded():
    layers, steps, x = nn.Sequential(nn.ReLU(), nn.Hardswish(), nn.Sigmoid()), {"a": 2, "b": 3}, torch.tensor([-0.9])

    def function(x):
        for gain in steps.values():
            x = x * gain + 1
        return layers(x)

    compiled, results = od.compile(function), set()
    for table, key in [({0: 0}, 0), (layers._modules, "0"), (steps, "a")]:
        table[key] = table.pop(key)
        results.add(by_graph(compiled, x).item())
        assert compiled(x) == function(x)
    assert len(results) == 3


def test_state_behind_a_property_a_weak_reference_or_a_local_import_is_guarded(monkeypatch):
    by_property, by_static, target = [1], [1], Slotted()
    target.gain = 1

    class Indirect(nn.Module):
        reference = weakref.ref(target)
        first = property(lambda self: by_property[0])
        second = staticmethod(lambda: by_static[0])

        def forward(self, x):
            from math import tau

            return x * self.first * self.second() * self.reference().gain * int(tau)

    model, x = od.compile(Indirect()), torch.ones(1)
    results = [by_graph(model, x).item()]
    for change in (by_property.insert, by_static.insert, lambda *_: setattr(target, "gain", 2)):
        change(0, 2)
        results.append(by_graph(model, x).item())
    monkeypatch.setattr("math.tau", 1)
    assert [*results, by_graph(model, x).item()] == [6, 12, 24, 48, 8]


def test_state_that_cannot_be_guarded_keeps_a_call_eager(monkeypatch, caplog):
    local, variable = threading.local(), contextvars.ContextVar("gain")
    readers = [lambda x: x * local.gain, lambda x: x * variable.get(), lambda x: x * int(os.environ["GAIN"])]
    compiled = [od.compile(reader) for reader in readers]
    for gain in (2, 3):
        local.gain = gain
        variable.set(gain)
        monkeypatch.setenv("GAIN", str(gain))
        assert [each(torch.ones(1)).item() for each in compiled] == [gain] * 3
    assert caplog.text.count("cannot be guarded") == 3


def test_a_functions_closure_is_guarded():
    layer, gain, x = nn.Linear(3, 3), 1.0, torch.ones(2, 3)
    step = od.compile(lambda x: layer(x) * gain)
    by_graph(step, x)
    gain = 2.0
    layer.weight.data.add_(1)
    assert torch.equal(by_graph(step, x), layer(x) * 2)


def test_a_function_that_is_edited_in_place_takes_effect_however_it_is_reached():
    def make():
        return lambda first, gain=2, *, shift=0: gain + shift

    closed, decorated, method, operator, cached = functions = [make() for _ in range(5)]
    cached, decorated = functools.lru_cache(maxsize=0)(cached), torch.no_grad()(decorated)
    helper = type("Helper", (), {"method": functools.partialmethod(method), "__neg__": operator})()
    compiled = od.compile(lambda x: x * (closed(0) + decorated(0) + cached(0) + helper.method() + -helper))
    edits = [
        lambda function: setattr(function, "__defaults__", (3,)),
        lambda function: function.__kwdefaults__.update(shift=1),
        lambda function: setattr(function, "__kwdefaults__", {"shift": 2}),
        lambda function: setattr(function, "__code__", (lambda first, gain=2, *, shift=0: gain * shift).__code__),
    ]
    total = 10
    for edit in edits:
        for function in functions:
            assert [by_graph(compiled, torch.ones(1)).item() for _ in range(2)] == [total] * 2
            edit(function)
            total += 1
    assert by_graph(compiled, torch.ones(1)).item() == 30


@pytest.mark.parametrize(
    ("function", "edited"),
    [
        (functional.silu, lambda input, inplace=False: input),
        (nn.GroupNorm.forward, lambda self, x: x),
        (Block.forward, lambda self, x: self.conv(x)),
    ],
)
def test_so_does_a_method_or_a_function_of_torch(function, edited, monkeypatch):
    differs_after(lambda _: monkeypatch.setattr(function, "__code__", edited.__code__))


def test_a_replaced_weight_is_not_kept_alive():
    net = od.compile(Net())
    by_graph(net, net_input())
    old = weakref.ref(conv(net).weight)
    conv(net).weight = nn.Parameter(torch.zeros(64, 64, 3, 3))
    gc.collect()
    assert old() is None


def test_nothing_stays_derived_from_a_weight_that_the_host_keeps_as_a_backup():
    net, x = od.compile(Net()), net_input()
    before, held, backup = by_graph(net, x), net._onediff.memory.derived.bytes_held, conv(net).weight
    conv(net).weight = nn.Parameter(backup * 2)
    assert error(by_graph(net, x), before) > 0.01
    assert net._onediff.memory.derived.bytes_held == held > 0
    conv(net).weight = backup
    assert torch.equal(by_graph(net, x), before)
    assert net._onediff.memory.derived.bytes_held == held


def test_derived_weights_keep_to_their_budget_and_the_result_stays(monkeypatch):
    net, x = Net(), net_input()
    one_layer = 36 * 64 * 64 * 4
    unlimited = od.compile(net.forward)
    expected = by_graph(unlimited, x)
    assert unlimited.job.memory.derived.bytes_held == 3 * one_layer
    monkeypatch.setattr(derived, "SMALLEST_BUDGET", one_layer + 1)
    limited = od.compile(net.forward)
    assert torch.equal(by_graph(limited, x), expected)
    assert limited.job.memory.derived.bytes_held == one_layer


@pytest.mark.parametrize("fault", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("when", ["after a change", "while recording"])
def test_a_snapshot_that_an_error_cut_short_is_not_relied_on(when, fault, monkeypatch):
    def scaled(x):
        return x.sin() * GAIN

    def add_or_fail(snapshot, container, key, *args, **kwargs):
        if key == "GAIN" and faults:
            raise faults.pop()
        add(snapshot, container, key, *args, **kwargs)

    compiled, x, add, faults = od.compile(scaled), torch.randn(8), Snapshot.add, [fault]
    if when == "after a change":
        by_graph(compiled, x)
        monkeypatch.setitem(globals(), "GAIN", 3.0)
    monkeypatch.setattr(Snapshot, "add", add_or_fail)
    with contextlib.suppress(KeyboardInterrupt):
        assert torch.equal(compiled(x), scaled(x))
    assert not faults
    for gain in (3.0, 4.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        assert torch.equal(by_graph(compiled, x), scaled(x))
