"""Writes in place: through views, to a call's inputs, and by another library's ops. Eager is the reference."""

import itertools
import random

import pytest
import torch
from torch import nn

import onediff_sd_webui as od
from helpers import by_graph, by_graphs, counting, error, report_of
from onediff_sd_webui.capture.footprints import Footprint
from onediff_sd_webui.engines.replay.engine import Replayer


def one_piece(compiled, *args):
    """The result, which must have come from one graph with no break."""
    report = report_of(compiled)
    runs = report.graph_runs
    result = by_graph(compiled, *args)
    assert report.graph_runs == runs + 1 and not report.breaks
    return result


def random_view(draw):
    """A function that takes some view of a contiguous tensor of shape (4, 6, 4)."""
    shape = draw.choice([(4, 6, 4), (4, 3, 8), (24, 2, 2), (2, 12, 4)])
    order, axis, half = draw.sample(range(3), 3), draw.randrange(3), draw.randrange(2)
    part = draw.choice(
        [
            lambda x: x,
            lambda x: x.chunk(2, axis)[half],
            lambda x: x.unbind(axis)[half],
            lambda x: x[half::2],
            lambda x: x[:, half:, :1],
            lambda x: x.narrow(axis, half, 1),
        ]
    )
    return lambda x: part(x.view(shape).permute(order))


def test_footprints_never_miss_an_overlap():
    draw, positions, apart = random.Random(0), torch.arange(96).view(4, 6, 4), 0
    for one, other in itertools.combinations([random_view(draw)(positions) for _ in range(80)], 2):
        own, others = set(one.flatten().tolist()), set(other.flatten().tolist())
        if not Footprint.of(one).may_overlap(Footprint.of(other)):
            apart += 1
            assert own.isdisjoint(others)
        assert Footprint.of(one).has_the_elements_of(Footprint.of(other)) == (own == others)
    assert apart > 100


@pytest.mark.parametrize("seed", range(30))
def test_any_writes_through_any_views_give_eagers_values_and_aliasing(seed):
    draw = random.Random(seed)
    takes = [(draw.randrange(2), random_view(draw)) for _ in range(5)]
    steps = [(draw.randrange(5), draw.randrange(5)) for _ in range(4)]

    def step(x):
        bases = x, x * 2
        views = [take(bases[base]) for base, take in takes]
        for target, source in steps:
            views[target].mul_(0.5).add_(views[source].sum().sin())
        return *views, bases[1].cos()

    compiled = od.compile(step, backend="replay")
    for _ in range(2):
        twin = (x := torch.randn(4, 6, 4).double()).clone()
        found, expected = (x, *one_piece(compiled, x)), (twin, *step(twin))
        for each, wanted in zip(found, expected, strict=True):
            assert torch.allclose(each, wanted, atol=1e-9)
        for results in (found, expected):
            results[1].fill_(7)
        assert all(torch.equal(each == 7, wanted == 7) for each, wanted in zip(found, expected, strict=True))


class Block(nn.Module):
    """Adds to both of its streams in place."""

    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, image, text):
        image += self.linear(self.norm(image))
        text[:, :2] += image.mean() * self.linear.bias
        return image, text


def streams(seed=0):
    return torch.randn(2, 1, 4, 8, generator=torch.Generator().manual_seed(seed)).clone().unbind()


def assert_as_eager(compiled, function, make, run=one_piece):
    given, twins = make(), make()
    found, expected = run(compiled, *given), function(*twins)
    for each, wanted in zip((*found, *given), (*expected, *twins), strict=True):
        assert error(each, wanted) < 1e-5
    assert [[a is b for a in given] for b in found] == [[a is b for a in twins] for b in expected]


def test_a_block_writes_to_its_inputs_once_on_a_cold_start_a_warm_start_and_a_warm_call():
    block = Block()
    for extra_calls in (1, 0):
        compiled = od.compile(block.forward)
        with counting() as moved:
            for seed in range(3):
                assert_as_eager(compiled, block, lambda seed=seed: streams(seed))
        assert (moved.recordings, moved.extra_calls) == (1, extra_calls)


@pytest.mark.parametrize("first", ["apart", "overlapping"])
def test_inputs_that_overlap_see_each_others_writes(first):
    def overlapping():
        whole = torch.arange(48.0).view(1, 6, 8).sin()
        return whole[:, :4], whole[:, 2:]

    def apart():
        return tuple(torch.empty(1, 6, 8)[:, :4].copy_(each) for each in overlapping())

    block = Block()
    compiled, cases = od.compile(block.forward), [apart, overlapping]
    with counting() as moved:
        for make in (cases if first == "apart" else cases[::-1]) * 3:
            assert_as_eager(compiled, block, make, by_graph)
    assert moved.recordings == (2 if first == "apart" else 1)


def test_an_input_that_is_a_view_of_a_weight_changes_that_weight():
    block, twin = Block(), Block()
    twin.load_state_dict(block.state_dict())
    compiled = od.compile(block.forward)
    for take in (lambda _: torch.ones(1, 1, 8), lambda each: each.linear.bias.view(1, 1, 8)):
        found, expected = compiled(take(block), torch.ones(1, 4, 8)), twin(take(twin), torch.ones(1, 4, 8))
        assert error(found[1], expected[1]) < 1e-5


def test_inputs_may_trade_their_values():
    def swap(x, y):
        old = x.clone()
        return x.copy_(y), y.copy_(old)

    compiled = od.compile(swap)
    for seed in range(2):
        assert_as_eager(compiled, swap, lambda seed=seed: streams(seed))


def test_a_write_before_a_break_is_made_once_when_a_new_branch_is_recorded():
    def step(x, y):
        x += 1
        y = y * 2 if x.sum() > 0 else y - x
        x *= 3
        return x, y

    compiled = od.compile(step)
    for value in (1.0, -5.0, 2.0, -7.0):
        assert_as_eager(compiled, step, lambda value=value: (torch.full((3,), value), torch.ones(3)), by_graph)


@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_graph_that_fails_leaves_the_write_to_eager(is_recorded, monkeypatch):
    def fail(*given):
        run(*given)
        raise RuntimeError("no kernel")

    block, run = Block(), Replayer.__call__
    one_piece(compiled := od.compile(block.forward, backend="replay"), *streams())
    compiled = compiled if is_recorded else od.compile(block.forward, backend="replay")
    monkeypatch.setattr(Replayer, "__call__", fail)
    with counting() as moved:
        assert_as_eager(compiled, block, streams, lambda function, *args: function(*args))
    assert moved.eager_calls == 1


def test_a_write_before_an_error_reaches_the_caller():
    def step(x, fails):
        x += 1
        return x * (1 / (not fails))

    by_graph(compiled := od.compile(step), torch.zeros(2), False)
    with pytest.raises(ZeroDivisionError):
        compiled(x := torch.zeros(2), True)
    assert x.tolist() == [1, 1]


@pytest.mark.parametrize("asked", ["input", "view", "weight"])
def test_requires_grad_may_be_read_and_is_guarded(asked):
    def step(x):
        tensor = {"input": x, "view": x[0], "weight": layer.weight}[asked]
        return layer(x) * (2 if tensor.requires_grad or (x * 2).requires_grad else 3)

    layer, x = nn.Linear(3, 3), torch.randn(2, 3)
    compiled = od.compile(step)
    with counting() as moved:
        for flag in (False, False, True, True):
            (layer.weight if asked == "weight" else x).requires_grad_(flag)
            assert error(one_piece(compiled, x), step(x)) < 1e-6
    assert moved.recordings == 2


class Gate:
    __slots__ = ("data", "repeats")

    def __init__(self, data, repeats):
        self.data, self.repeats = data, repeats


class Mixer(nn.Module):
    """It has no norm layer of its own."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.ModuleDict({"linear": nn.Linear(8, 8)}) for _ in range(2))

    def forward(self, x, gate):
        x += self.first.linear(nn.functional.layer_norm(x, (8,))) * gate.data.repeat(gate.repeats)
        return x.add_(self.second.linear(x))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Mixer() for _ in range(3))

    def forward(self, x, timestep):
        for block in self.blocks:
            block(x, Gate(timestep, 8 // len(timestep)))
        return x


def test_a_block_without_a_norm_layer_that_is_given_an_object_with_slots_is_one_graph():
    model = Stack()
    timesteps = torch.rand(2), torch.rand(2), torch.rand(4)
    expected = [model(streams()[0], each) for each in timesteps]
    od.compile(model)
    for timestep, wanted in zip(timesteps, expected, strict=True):
        assert error(by_graphs(3, model, streams()[0], timestep), wanted) < 1e-5
    assert not report_of(model).breaks
