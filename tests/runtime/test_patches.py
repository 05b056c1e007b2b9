"""Other code runs on every call, in order and exactly as often as without graphs, and all around it stays compiled."""

import copy
import functools
import types

import pytest
import torch
from torch import nn
from torch.nn import functional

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
    report_of,
    unet_inputs,
)
from onediff_sd_webui.engines.replay.engine import Replayer

# With a patch in each of its blocks, a Net runs four graphs: its convolutions.
# With a patch in one, it also runs four: its first layer, two whole blocks, and the other one's convolution.
NET = 4


def outcome(model, *inputs):
    torch.manual_seed(int(inputs[0].flatten()[0].abs() * 1000))
    try:
        result = model(*(each.clone() for each in inputs))
    except ValueError as raised:
        return str(raised)
    return getattr(result, "sample", result)


def run_twins(patch, graphs, make=Net, make_inputs=lambda: [net_input()], calls=6, patch_first=False, may_record=False):
    """`patch(model, log)` is applied to both. Returns the compiled one, whose last call runs this many graphs."""
    twin, logs = make(), ([], [])
    model = copy.deepcopy(twin)
    if not patch_first:
        od.compile(model, backend="replay")
    patch(model, logs[0]), patch(twin, logs[1])
    if patch_first:
        od.compile(model, backend="replay")
    for inputs in [make_inputs() for _ in range(calls)]:
        with counting() as moved:
            actual = outcome(model, *inputs)
        state = torch.get_rng_state()
        expected = outcome(twin, *inputs)
        assert actual == expected if isinstance(expected, str) else error(actual, expected) < 2e-5
        assert logs[0] == logs[1] and torch.equal(state, torch.get_rng_state())
    assert logs[0] and (moved.graph_calls, moved.eager_calls) == (graphs, 0)
    assert may_record or not moved.recordings
    return model


def hooks(effect):
    """On each block's convolution. `effect` gets the number of calls so far, the argument and the result."""

    def patch(net, log):
        for number, block in enumerate(net.blocks):

            def hook(_, args, result, number=number):
                log.append(number)
                return effect(len(log), args[0], result)

            block.conv.register_forward_hook(hook)

    return patch


def raise_now_and_then(calls, x, result):
    if calls % 7 == 0:
        raise ValueError(f"call {calls}")


EFFECTS = {
    "state": lambda calls, x, result: result * (1 + 0.1 * calls),
    "it wakes later": lambda calls, x, result: -result if calls > 7 else None,
    "chance": lambda calls, x, result: result + torch.randn_like(result),
    "a write to its result": lambda calls, x, result: result.mul_(2),
    "its argument as its result": lambda calls, x, result: x if calls % 4 else result,
    "another shape": lambda calls, x, result: result.mean(0, keepdim=True) if calls % 5 == 0 else result,
    "another dtype": lambda calls, x, result: result.half() if calls % 4 == 0 else result,
    "other strides": lambda calls, x, result: result.mT.contiguous().mT if calls > 4 else result,
    "an error": raise_now_and_then,
}


@pytest.mark.parametrize("effect", EFFECTS)
def test_a_hook_may_do_anything(effect):
    run_twins(hooks(EFFECTS[effect]), NET, calls=29)


class Skips(nn.Module):
    """What it gives a layer is used again, also through views."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        h = self.first(x)
        left, flat, row = h[:, :4], h.view(-1), x[1]
        y = self.second(h.view(2, 2, 8)).view(4, 8)
        y += h
        z = self.third(x.t().t())
        return (y + z).relu_() + left.sum() + flat[3] + row + x


def test_a_write_to_an_argument_reaches_all_its_views_and_the_caller():
    def patch(net, log):
        def write(_, args):
            log.append(None)
            if len(log) > 4:
                args[0].data.mul_(-2)

        net.second.register_forward_pre_hook(write), net.third.register_forward_pre_hook(write)

    model = run_twins(patch, 3, Skips, lambda: [torch.randn(4, 8)])
    model(x := torch.ones(4, 8))
    assert x.unique().item() == -2


def test_a_tensor_that_a_hook_keeps_is_written_to_as_without_graphs():
    def patch(net, log):
        kept = torch.zeros(2, 2, 8)
        net.second.register_forward_hook(lambda *_: log.append(round(kept.sum().item(), 1)) or kept)

    run_twins(patch, 3, Skips, lambda: [torch.randn(4, 8)])


class Catches(Net):
    def forward(self, x):
        x = self.blocks[0](self.first(x))
        try:
            return self.blocks[1](x)
        except ValueError:
            return -x


def test_the_model_may_catch_a_hooks_error():
    run_twins(hooks(raise_now_and_then), 3, Catches, calls=13)


@pytest.mark.parametrize("from_call", [0, 7])
@pytest.mark.parametrize(
    "change",
    [
        lambda net, log: setattr(net.blocks[2], "gain", 0.1 * len(log)),
        lambda net, log: setattr(net.blocks[0], "gain", 0.1 * len(log)),
        lambda net, log: net.blocks[2].norm.weight.data.mul_(1.1),
        lambda net, log: setattr(net.blocks[2].norm, "weight", nn.Parameter(net.blocks[2].norm.weight * 1.1)),
        lambda net, log: net.blocks[2].norm.register_forward_hook(lambda *_: log.append("later")),
        lambda net, log: net.blocks[0].norm.register_forward_hook(lambda *_: log.append("earlier")),
    ],
)
def test_a_hook_may_change_the_model(change, from_call):
    def patch(net, log):
        net.blocks[0].conv.register_forward_hook(lambda *_: log.append(0))

        def hook(*_):
            log.append(1)
            if len(log) > from_call:
                change(net, log)

        net.blocks[1].conv.register_forward_hook(hook)

    run_twins(patch, NET, calls=8, may_record=True)


class Collects(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.inner, self.last = nn.Identity(), nn.Linear(8, 8)

    def forward(self, x):
        parts = {"all": [super().forward(x)]}
        self.inner(parts)
        return self.last(torch.stack(parts["all"]).sum(0)) * parts.get("gain", 1)


def test_a_hook_may_change_the_lists_and_dicts_that_it_is_given():
    def patch(net, log):
        def hook(_, args):
            log.append(None)
            if len(log) > 2:
                args[0]["all"].append(args[0]["all"][0].cos())
                args[0]["gain"] = len(log)

        net.inner.register_forward_pre_hook(hook)

    run_twins(patch, 1, Collects, lambda: [torch.randn(4, 8)])


class ReadsItsLayer(Net):
    def forward(self, x):
        return super().forward(x) * self.blocks[1].conv.level * getattr(self.blocks[1].conv, "extra", 1)


def test_a_hook_keeps_its_own_state_and_the_model_may_read_it():
    def patch(net, log):
        conv = net.blocks[1].conv
        conv.level, conv.seen = 1.0, []

        def hook(*_):
            log.append(None)
            conv.seen.append(torch.ones(len(log)))
            conv.level += len(log) == 3
            if len(log) == 6:
                conv.extra = 3

        conv.register_forward_hook(hook)

    run_twins(patch, NET, ReadsItsLayer, calls=9, may_record=True)


@pytest.mark.parametrize("failure", [RuntimeError("no kernel"), torch.cuda.OutOfMemoryError("full")])
def test_when_a_graph_fails_no_hook_runs_twice(failure, monkeypatch):
    pieces, run = [], Replayer.__call__

    def fail_once(*args):
        pieces.append(None)
        if len(pieces) == 11:
            raise failure
        return run(*args)

    monkeypatch.setattr(Replayer, "__call__", fail_once)
    run_twins(hooks(EFFECTS["chance"]), NET, calls=14)
    assert len(pieces) > 11


UNETS = {ldm_unet: 37, diffusers_unet: 38}  # graphs, with a patch on each cross-attention


def replace_cross_attention(unet, log):
    extension = foreign("""
        def replace(layer, log):
            def forward(x, *args, **kwargs):
                log.append(x.shape)
                layer.steps = len(log)
                return type(layer).forward(layer, x, *args, **kwargs) * (1 + len(log) / 20)
            layer.forward = forward
    """)
    for name, layer in unet.named_modules():
        if name.endswith("attn2"):
            extension["replace"](layer, log)


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("make", [ldm_unet, diffusers_unet])
def test_a_patch_on_attention_costs_only_itself(make, patch_first):
    unet = run_twins(replace_cross_attention, UNETS[make], make, unet_inputs, calls=3, patch_first=patch_first)
    layers = [name for name, _ in unet.named_modules() if name.endswith("attn2")]
    assert report_of(unet).breaks == {f"{type(unet).__name__}.{name}" for name in layers}
    with eager_products() as products:
        unet(*unet_inputs())
    assert len(products) <= 6 * len(layers)  # four projections, and two products of attention


def test_a_patched_class_leaves_the_rest_compiled(monkeypatch):
    extension = foreign(
        "def forward(self, x): return linear(x, self.weight, self.bias) * 1.1", linear=functional.linear
    )
    twin, inputs = ldm_unet(), unet_inputs()
    unet = od.compile(copy.deepcopy(twin), backend="replay")
    before = by_graph(unet, *inputs)
    with monkeypatch.context() as patch:
        patch.setattr(nn.Linear, "forward", extension["forward"])
        assert error(unet(*inputs), twin(*inputs)) < 2e-5
        with eager_products() as products, counting() as moved:
            unet(*inputs)
        assert "aten::convolution" not in products and moved.graph_calls and moved.eager_calls == 0
    assert torch.equal(by_graph(unet, *inputs), before)


def test_a_foreign_attention_processor_divides_the_model_until_it_is_removed():
    from diffusers.models.attention_processor import AttnProcessor2_0

    extension = foreign(
        """
        class Processor:
            def __init__(self, log):
                self.log, self.plain = log, Plain()
            def __call__(self, attn, hidden_states, **kwargs):
                self.log.append(hidden_states.shape)
                return self.plain(attn, hidden_states, **kwargs) / len(self.log)
    """,
        Plain=AttnProcessor2_0,
    )

    def patch(unet, log):
        names = unet.attn_processors
        unet.set_attn_processor({n: extension["Processor"](log) if "attn2" in n else names[n] for n in names})

    unet = run_twins(patch, UNETS[diffusers_unet], diffusers_unet, unet_inputs, calls=3)
    unet.set_attn_processor(AttnProcessor2_0())
    report_of(unet).breaks.clear()
    by_graph(unet, *unet_inputs())
    assert not report_of(unet).breaks


@pytest.mark.parametrize("patch_first", [False, True])
def test_inside_another_tools_wrappers_the_layers_are_compiled(patch_first):
    """As DeepCache does it: the model, each of its stages, and each block of those."""
    wrap = foreign("""
        def wrap(module, log):
            inner, kept = module.forward, {}
            def forward(*args, **kwargs):
                log.append(type(module).__name__)
                if log.count("UNet2DConditionModel") % 2 or "Mid" not in type(module).__name__:
                    kept["result"] = inner(*args, **kwargs)
                return kept["result"]
            module.forward = forward
    """)["wrap"]

    def patch(unet, log):
        stages = [*unet.down_blocks, unet.mid_block, *unet.up_blocks]
        for each in (unet, *stages, *(b for s in stages for b in (*s.resnets, *getattr(s, "attentions", ())))):
            wrap(each, log)

    graphs = 38 if patch_first else 15  # wrappers that came later call the regions of whole blocks
    unet = run_twins(patch, graphs, diffusers_unet, unet_inputs, calls=4, patch_first=patch_first)
    with eager_products() as products:
        unet(*unet_inputs())
    assert len(products) <= 3


def test_a_hook_runs_under_the_models_own_autocast():
    class Narrow(Net):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return self.first(x)

    net, seen = od.compile(Narrow()), []
    net.first.register_forward_hook(lambda _, args, result: seen.append(result.dtype))
    for _ in range(2):
        by_graph(net, net_input())
    assert seen == [torch.bfloat16] * 2


def test_a_hook_may_call_the_model_again():
    def patch(net, log):
        def hook(_, args, result):
            log.append(None)
            return result + net(torch.ones(2, 4, 32, 32)) if len(log) % 2 else None

        net.blocks[1].conv.register_forward_hook(hook)

    run_twins(patch, 2 * NET)


def test_recording_leaves_nothing_on_the_modules():
    net = Net()
    net.blocks[0].conv.forward = functools.partial(types.MethodType(nn.Conv2d.forward, net.blocks[0].conv))
    before = [set(vars(each)) for each in net.modules()]
    by_graphs(3, od.compile(net), net_input())
    assert [set(vars(each)) for each in od.restore(net).modules()] == before


def test_a_hook_that_replaces_its_own_weights_costs_no_new_snapshot():
    def patch(net, log):
        def offload(layer, _):
            log.append(None)
            layer.weight = nn.Parameter(layer.weight * 0.9)

        net.blocks[1].conv.register_forward_pre_hook(offload)

    net = run_twins(patch, NET)
    guards = net.blocks[1].conv.forward.router.guards
    snapshot = guards.snapshot
    by_graphs(NET, net, net_input())
    assert guards.snapshot is snapshot


def test_a_hook_may_change_which_layers_have_run():
    class Gated(Net):
        skipped = 0

        def forward(self, x):
            x = self.first(x)
            for block in list(self.blocks)[self.skipped :]:
                x = block(x)
            return x

    def skip_the_first_block(calls, x, result):
        Gated.skipped = int(calls >= 5)

    net, x, log = Gated(), net_input(), []
    expected = net(x)
    hooks(skip_the_first_block)(net, log)
    compiled = od.compile(net.forward)
    assert all(error(by_graphs(NET, compiled, x), expected) < 2e-5 for _ in range(2))
    assert error(by_graphs(NET - 1, compiled, x), net(x)) < 2e-5
    assert log == [0, 1, 2, 0, 1, 2, 1, 2, 1, 2] and not any("forward" in vars(each) for each in net.modules())
