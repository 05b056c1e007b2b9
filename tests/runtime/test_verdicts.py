"""`auto` compares a whole step with the host's own, once, and keeps to the result. The card is simulated."""

import copy
import itertools
import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import onediff_sd_webui as od
from helpers import Block, counting, error, foreign, merge_a_lora, report_of, restart
from onediff_sd_webui.cache import measurements
from onediff_sd_webui.cache.store import Store
from onediff_sd_webui.engines.registry import ENGINES
from onediff_sd_webui.hosts.summary import in_words
from onediff_sd_webui.runtime import job
from simulated_card import Card

STEPS, SLOW = 6, (3.0, 3.0)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(16), nn.Linear(16, 16)

    def forward(self, x):
        return x + 0.1 * self.linear(self.norm(x))


class Transformer(nn.Module):
    def __init__(self, depth=4, kind=Layer):
        super().__init__()
        self.blocks = nn.ModuleList(kind() for _ in range(depth))

    def forward(self, x, timestep):
        x = x + timestep / 100
        for block in self.blocks:
            x = block(x)
        return x


class UNet(nn.Module):
    def __init__(self, depth=4):
        super().__init__()
        self.blocks = nn.ModuleList(Block(16) for _ in range(depth))

    forward = Transformer.forward


@pytest.fixture
def card(monkeypatch):
    return Card(monkeypatch)


def image(model, side=16, steps=STEPS):
    x = torch.randn(1, 16, side, 16, generator=torch.Generator().manual_seed(0))
    for step in range(steps):
        x = x - 0.01 * model(x, torch.tensor(float(steps - step)))
    return x


def compiled(model, **how):
    """As after a restart."""
    restart()
    ENGINES.free_memory()
    return od.compile(copy.deepcopy(model), **how)


def ran_in(card, work):
    card.ran.clear()
    work()
    return set(card.ran)


@pytest.mark.parametrize("kind", [UNet, Transformer])
@pytest.mark.parametrize(
    ("costs", "engine"),
    [
        ({}, "native"),
        ({"native": SLOW}, "replay"),
        ({"native": SLOW, "replay": SLOW}, "eager"),
        ({"native": SLOW, "plain_layout": (0.5, 0.7), "replay": SLOW}, "native"),
        ({"native": (1.2, 0.2), "replay": (1.2, 0.9)}, "native"),
        ({"native": (1.2, 0.2), "replay": (1.2, 0.9), "free": 100 << 20}, "eager"),
        ({"native": (0.9, 0.9), "copying": 9}, "native"),
    ],
    ids=["wins", "kernels lose", "all lose", "layout loses", "captures win", "little VRAM", "captures lose"],
)
def test_every_card_ends_no_slower_and_each_start_gives_the_first_images_bits(kind, costs, engine, card):
    vars(card).update(costs)
    model = kind()
    first = image(fast := compiled(model))
    assert error(first, image(model)) < 1e-4
    assert report_of(fast).engines == {engine} - {"eager"}
    card.ran.clear()
    assert card.seconds(lambda: image(fast)) <= 1.03 * STEPS * card.hosts_step(4)
    assert set(card.ran) == {engine} and card.bytes_in_captures <= 0.1 * card.used
    with counting() as moved:
        assert torch.equal(image(compiled(model)), first)
    assert (moved.compiles, moved.extra_calls) == (0, 0)


@pytest.mark.parametrize("is_hooked", [False, True])
@pytest.mark.parametrize("native", [(0.3, 0.99), (1.5, 0.2), (1.5, 1.5)])
def test_a_model_of_300_pieces_ends_no_slower(native, is_hooked, card):
    card.native = card.replay = native
    card.copying, model = 0.1, Transformer(300)
    if is_hooked:
        model.blocks[0].register_forward_hook(foreign("def hook(*_): pass")["hook"])
    image(fast := compiled(model), steps=4)
    assert card.seconds(lambda: image(fast, steps=2)) <= 1.03 * 2 * card.hosts_step(300)
    assert card.bytes_in_captures <= 0.1 * card.used
    assert native[0] > 1 or report_of(fast).engines == {"native"}


@pytest.mark.parametrize("kind", [UNet, Transformer])
def test_the_figure_is_that_of_the_whole_step_and_costs_two_steps_of_each_kind(kind, card):
    card.native, model = (0.1, 0.5), kind()
    with counting() as moved:
        image(fast := compiled(model), steps=1)
    regions = 1 if kind is UNet else 4
    assert (moved.graph_calls, moved.eager_calls, card.ran.count("eager")) == (regions, 0, 2 * 4)
    assert card.ran.count("native") <= 3 * regions + 2
    for each in (fast, compiled(model)):
        image(each)
        assert od.stats().speedup == pytest.approx(2) and in_words(report_of(each)) == "Sped up: 2.0x on this machine."


def test_stepping_aside_is_said_in_one_line_and_claims_no_figure(card):
    card.native = card.replay = SLOW
    model = UNet()
    fast = compiled(model)
    assert torch.equal(image(fast), image(model))
    line = "OneDiff stepped aside for the UNet, because it was not faster on this machine."
    assert (in_words(report_of(fast)), od.stats().speedup, len(report_of(fast).notices)) == (line, None, 1)
    assert not fast._onediff.executables(whole=True)


def test_a_lora_and_a_size_within_twice_the_pixels_repeat_nothing(card):
    image(fast := compiled(model := UNet()))
    merge_a_lora(fast)
    assert [ran_in(card, lambda side=side: image(fast, side)) for side in (8, 32)] == [{"native"}] * 2
    card.native = card.replay = SLOW
    assert [ran_in(card, lambda: image(fast, 40)) for _ in range(2)][1] == {"eager"}
    fast = compiled(model)
    assert [ran_in(card, lambda side=side: image(fast, side)) for side in (40, 32)] == [{"eager"}, {"native"}]


def test_a_named_engine_and_a_small_model_always_run(card, monkeypatch):
    card.native = card.replay = SLOW
    assert ran_in(card, lambda: image(compiled(UNet(), backend="native"))) == {"native"}
    monkeypatch.setattr(job, "SMALLEST_MODEL", 100 << 20)
    assert ran_in(card, lambda: image(compiled(UNet()))) == {"native"}
    assert od.stats().speedup is None


def test_a_job_that_wants_a_figure_gets_it_for_a_named_engine_and_changes_nothing(card):
    card.native = (1, 2)
    image(fast := compiled(UNet(), backend="native"))
    with fast._onediff.job(fast._onediff.latest.settings._replace(wants_a_figure=True)) as report:
        image(fast)
    assert (report.engines, in_words(report)) == ({"native"}, "Compiled.")
    assert [each.measured.speedup for each in fast._onediff.executables(whole=True)] == [pytest.approx(0.5)]


@pytest.mark.parametrize("wait", [False, True])
def test_after_a_busy_first_start_the_usual_engine_stays_until_the_user_measures(wait, card, monkeypatch):
    card.native, model, options = SLOW, UNet(), {"wait": wait}
    with monkeypatch.context() as patch:
        patch.setattr(measurements, "_processor_seconds_of_others", itertools.count(0, 1e6).__next__)
        first = image(compiled(model, options=options))
    fast = compiled(model, options=options)
    with counting() as moved:
        assert torch.equal(image(fast), first)
    assert (moved.compiles, moved.extra_calls, in_words(report_of(fast))) == (0, 0, "Compiled.")
    assert report_of(fast).engines == {"native"}
    settings = fast._onediff.latest.settings
    with settings.graphs.measurements.again(), fast._onediff.job(settings) as report:
        image(fast)
    assert report.engines == {"replay"} == ran_in(card, lambda: image(compiled(model)))


@pytest.mark.parametrize(("native", "engine"), [((0.1, 0.85), "native"), ((0.1, 0.95), "replay")])
def test_a_job_that_waits_takes_replay_where_that_beats_native_by_a_tenth(native, engine, card):
    card.native, card.replay = native, (0.1, 0.8)
    image(fast := compiled(UNet(), options={"wait": True}))
    assert report_of(fast).engines == {engine}


@pytest.mark.parametrize("kind", [UNet, Transformer])
@pytest.mark.parametrize(("factor", "engine"), [(0.5, "native"), (2, "eager")])
def test_where_a_step_takes_seconds_one_block_decides_and_no_figure_is_shown(kind, factor, engine, card):
    card.host, model = (1, 100), kind(40)
    card.native = card.replay = (1, 100 * factor)
    fast = compiled(model)
    assert card.seconds(lambda: image(fast, steps=1)) < card.hosts_step(40) * (1 + 2 * factor)
    assert ran_in(card, lambda: image(fast, steps=2)) == {engine}
    assert od.stats().speedup is None and not in_words(report_of(fast)).startswith("Sped up")


class Counting(Transformer):
    calls = 0

    def forward(self, x, timestep):
        self.calls += 1
        return Transformer.forward(self, x, timestep + self.calls)


class CountingInABuffer(Transformer):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, timestep):
        return Transformer.forward(self, x, timestep + self.calls.add_(1))


@pytest.mark.parametrize("kind", [Counting, CountingInABuffer])
def test_a_step_that_leaves_state_behind_is_not_repeated(kind, card):
    image(fast := compiled(kind()))
    assert (fast.calls, report_of(fast).engines, od.stats().speedup) == (STEPS, {"native"}, None)


class Calling(Transformer):
    def forward(self, x, timestep):
        return Transformer.forward(self, self.other(x), timestep)


@pytest.mark.parametrize("costs", [Card.native, SLOW])
@pytest.mark.parametrize("where", ["a hook", "a layer's hook", "its forward", "a call", "a UNet's hook"])
def test_foreign_code_runs_once_a_step_and_the_first_image_keeps_its_bits(where, costs, card):
    card.native = card.replay = costs
    model, calls = {"a call": Calling, "a UNet's hook": UNet}.get(where, Transformer)(), []
    code = "def hook(*_): calls.append(1)\ndef other(x): return hook() or x\n"
    code += "def around(inner): return lambda *args: hook() or inner(*args)"
    patch = SimpleNamespace(**foreign(code, calls=calls))

    def patched():
        fast = copy.deepcopy(model)
        if where == "its forward":
            fast.forward = patch.around(fast.forward)
        elif where == "a call":
            fast.other = patch.other
        else:
            (fast.blocks[0].linear if "layer" in where else fast.blocks[2]).register_forward_hook(patch.hook)
        return od.compile(fast)

    first = image(fast := patched())
    assert (len(calls), od.stats().speedup) == (STEPS, None)
    assert bool(report_of(fast).stepped_aside) == (costs == SLOW)
    assert torch.equal(image(patched()), first)


class Noisy(Layer):
    def forward(self, x):
        x += torch.randn_like(x)
        return Layer.forward(self, x)


class Emptying(Transformer):
    def forward(self, x, timestep, residuals, generator):
        x.mul_(2)
        x = x + residuals.pop() + random.random() + torch.rand((), generator=generator)
        return Transformer.forward(self, x, timestep)


@pytest.mark.parametrize("costs", [Card.native, SLOW])
def test_inputs_and_generators_end_as_after_one_call(costs, card):
    card.native = card.replay = costs
    model, found = Emptying(kind=Noisy), []
    for each in (model, compiled(model)):
        torch.manual_seed(1)
        random.seed(1)
        x, residuals, generator = torch.randn(2, 8, 16), [1.0, 2.0, 3.0], torch.Generator().manual_seed(2)
        result = each(x, torch.ones(()), residuals, generator)
        draws = torch.rand(()), torch.rand((), generator=generator), torch.tensor(random.random())
        found.append((result, x, torch.tensor(residuals), *draws))
    assert max(map(error, *found)) < 1e-5 and card.ran.count("eager") >= 2 * 4


@pytest.mark.parametrize("costs", [Card.native, SLOW])
def test_the_step_cache_skips_the_same_steps_in_the_first_image_and_works_where_we_step_aside(costs, card):
    card.native = card.replay = costs
    model, options = Transformer(), {"step_cache": "strong"}
    first = image(fast := compiled(model, options=options), steps=20)
    assert report_of(fast).modes == options and bool(report_of(fast).stepped_aside) == (costs == SLOW)
    assert torch.equal(image(compiled(model, options=options), steps=20), first)


def test_running_out_of_memory_in_the_hosts_own_step_costs_only_the_figure(card, monkeypatch):
    charge = card.charge

    def run_out(*costs):
        if costs == card.host:
            raise torch.cuda.OutOfMemoryError
        charge(*costs)

    monkeypatch.setattr(card, "charge", run_out)
    model = UNet()
    fast = compiled(model)
    assert error(image(fast), image(model)) < 1e-4
    assert (report_of(fast).engines, od.stats().speedup) == ({"native"}, None)


@pytest.mark.parametrize("body", ["", "[]", '{"16": 1}', '{"4096": [["warp", true, true], 2.0, []]}'])
def test_a_verdict_that_cannot_be_read_is_made_again(body, card, cache_dir):
    image(compiled(model := UNet()))
    (entry,) = (each for each in Store(cache_dir).entries() if each.about.engine == "auto")
    Store(cache_dir).write(entry.key, body, entry.about)
    assert ran_in(card, lambda: image(compiled(model))) == {"native", "eager"}
