"""What a graph cannot replay stays eager and right on every call, and the user is told why."""

import cProfile
import gc
import itertools
import random
import subprocess
import sys
import time

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional

import onediff_sd_webui as od
from helpers import Net, by_graph, counting, error, foreign, graph_entries, net_input
from onediff_sd_webui import passes
from onediff_sd_webui.engines.replay.engine import Replayer
from onediff_sd_webui.graph.nodes import calls

CALLS = 0
LATEST = torch.zeros(1)


def write_through_a_complex_view(x):
    y = torch.stack([x, x], -1)
    torch.view_as_complex(y).mul_(2)
    return y + 1


def swap_data(x):
    y = x.clone()
    y.data = x * 2
    return y


def swap_storage(x):
    y = x.clone()
    y.set_(x * 2)
    return y


def catch_error(x):
    try:
        return torch.arange(2.0).index_select(0, (x[0] * 9).abs().long())
    except (IndexError, RuntimeError):
        return x


def count_of(x):
    return (x > 0).sum()


VALUE_DEPENDENT = {
    "item": (lambda x: x * x.sum().item(), "item"),
    "float": (lambda x: x * float(x[0, 0]), "__float__"),
    "tolist": (lambda x: x * x.tolist()[0][0], "tolist"),
    "numpy": (lambda x: x * float(x.numpy().max()), "numpy"),
    "equal": (lambda x: x + torch.equal(x, x.abs()), "equal"),
    "format": (lambda x: x * len(f"{x[0, 0]}"), "__format__"),
    "where": (lambda x: x * len(torch.where(x > 0)[0]), "tensor's value"),
    "arange": (lambda x: x * len(torch.arange(count_of(x))), "tensor's value"),
    "repeat": (lambda x: x * len(x.repeat(count_of(x) + 1, 1)), "tensor's value"),
    "view": (lambda x: x * len(x.view(count_of(x).clamp(1, 2), -1)), ""),
    "caught error": (catch_error, "raised"),
    "write through a complex view": (write_through_a_complex_view, "another dtype"),
    "out": (lambda x: torch.add(x, 1, out=torch.zeros_like(x)), "out="),
    ".data": (swap_data, "replaces a tensor's data"),
    "set_": (swap_storage, "set_"),
    "unknown tensor": (lambda x: x + torch.from_numpy(numpy.ones(3, "float32")), ""),
}


def write_under_a_mask(x):
    y = x + 1
    y[x > 0] = 7
    return y * 2


FOLLOWED = {
    "if": lambda x: x * 2 if x.sum() > 0 else x - 1,
    "count": lambda x: x * count_of(x).item(),
    "lengths": lambda x: x[:, : max((x > 0).sum(1).tolist()) + 1] * 2,
    "mask": lambda x: x * len(x[x > 0]),
    "slice": lambda x: x * len(x.flatten()[: count_of(x)]),
    "write": write_under_a_mask,
}


@pytest.mark.parametrize("case", FOLLOWED)
def test_a_count_or_a_truth_value_is_read_on_every_call_and_chooses_the_graph(case):
    function, inputs = FOLLOWED[case], (torch.full((2, 3), 1.25), torch.full((2, 3), -0.0625), torch.randn(2, 3))
    compiled = od.compile(function)
    for _ in range(2):
        with counting() as moved:
            assert all(torch.equal(compiled(x), function(x)) for x in inputs)
    is_unheard = case == "mask" and torch.__version__ < "2.2"  # there it reaches the recorder too late for a break
    assert (moved.graph_calls, moved.eager_calls, moved.recordings) == ((0, 3, 0) if is_unheard else (3, 0, 0))


def remember(x, cache, position):
    before = cache[position[0]]
    cache[position[0]] = "seen" if before is None else x * 2
    position[0] += 1
    return x + 1


def test_changes_to_the_lists_that_it_is_given_are_made_again():
    compiled = od.compile(remember)
    for _ in range(2):
        cache, position, x = [None, "seen"], [0], torch.randn(3)
        for _ in range(2):
            assert torch.equal(by_graph(compiled, x, cache, position), x + 1)
        assert (cache[0], position) == ("seen", [2]) and torch.equal(cache[1], x * 2)


def test_one_list_given_twice_is_not_taken_for_two():
    def step(x, first, second):
        first[0] += 1
        return x * second[0]

    compiled, x, both = od.compile(step), torch.randn(3), [1]
    assert torch.equal(by_graph(compiled, x, [1], [1]), x)
    assert torch.equal(compiled(x, both, both), x * 2) and both == [2]


def test_a_write_to_an_input_reaches_the_caller_and_the_inputs_views():
    def step(x, part):
        x += part.sum().sin()
        return x, part * 2

    compiled = od.compile(step)
    for _ in range(3):
        twin = (x := torch.randn(4, 3)).clone()
        (same, doubled), (_, expected) = by_graph(compiled, x, x[0]), step(twin, twin[0])
        assert same is x and torch.equal(x, twin) and torch.equal(doubled, expected)


@pytest.mark.parametrize("case", VALUE_DEPENDENT)
def test_a_value_is_never_frozen(case, caplog):
    function, reason = VALUE_DEPENDENT[case]
    compiled = od.compile(function)
    with counting() as moved:
        for x in (torch.full((2, 3), 1.25), torch.full((2, 3), -0.0625), torch.randn(2, 3)):
            assert torch.equal(compiled(x), function(x))
    assert (moved.graph_calls, moved.eager_calls, moved.recordings) == (0, 3, 1)
    reads_an_index_first = case in ("repeat", "view") and torch.__version__ < "2.2"  # a break, with its own notice
    assert len(caplog.messages) == 1 + reads_an_index_first
    assert "runs eagerly because" in caplog.text
    assert reason in caplog.text


def counts_in_a_global(x):
    global CALLS
    CALLS += 1
    return x * CALLS


def make_counter(counter):
    return lambda x: x * next(counter)


class Counts(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


class RemembersATensor(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = torch.ones(64)

    def forward(self, x):
        self.last = self.last + x
        return self.last


class WritesABuffer(RemembersATensor):
    def forward(self, x):
        return self.last.add_(x).clone()


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda x: functional.dropout(x, 0.5),
        lambda: lambda x: x * random.random(),
        lambda: lambda x: x * random.uniform(1, 2),
        lambda: lambda x: x * numpy.random.rand(),
        lambda: lambda x: x * (time.perf_counter_ns() % 1000003),
        lambda: lambda x, draw=numpy.random.rand: x * draw(),
        lambda: counts_in_a_global,
        lambda: make_counter(itertools.count(1)),
        WritesABuffer,
    ],
)
def test_chance_and_state_give_a_new_result_on_every_call(make):
    compiled = od.compile(make())
    with counting() as moved:
        results = {tuple(compiled(torch.ones(64)).tolist()) for _ in range(40)}
    assert (len(results), moved.graph_calls) == (40, 0)
    assert moved.recordings <= 6


@pytest.mark.parametrize(("make", "graph_calls", "recordings"), [(Counts, 8, 9), (RemembersATensor, 38, 3)])
def test_a_stored_value_is_never_stale_and_one_that_is_always_new_stops_being_recorded(make, graph_calls, recordings):
    compiled, twin = od.compile(make()), make()
    with counting() as moved:
        assert all(torch.equal(compiled(torch.ones(64)), twin(torch.ones(64))) for _ in range(40))
    assert (moved.graph_calls, moved.recordings) == (graph_calls, recordings)


def test_a_module_that_is_imported_on_first_use_is_seen():
    script = """import numpy, torch, onediff_sd_webui as od
noisy = od.compile(lambda x: x * numpy.random.rand())
print(len({noisy(torch.ones(1)).item() for _ in range(5)}))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "5"


def test_a_tensor_stored_in_a_global_is_stored_on_every_call():
    def keep(x):
        global LATEST
        LATEST = x + 1
        return x * 2

    compiled = od.compile(keep)
    for value in range(4):
        compiled(torch.full((1,), float(value)))
        assert LATEST.item() == value + 1


def test_a_write_to_an_input_happens():
    compiled, x = od.compile(lambda x: x.add_(1) * 2), torch.zeros(2)
    for _ in range(3):
        compiled(x)
    assert x.tolist() == [3, 3]


def test_a_list_argument_that_is_consumed_is_consumed_on_every_call():
    compiled = od.compile(lambda skips: skips.pop() * 2)
    for _ in range(3):
        skips = [torch.ones(1), torch.ones(1)]
        compiled(skips)
        assert len(skips) == 1


def test_a_weight_passed_as_the_input_is_not_confused_with_it():
    layer = nn.Linear(3, 3, bias=False)
    compiled, x = od.compile(layer.forward), torch.randn(3, 3)
    compiled(layer.weight)
    assert torch.equal(by_graph(compiled, x), layer(x))


def test_a_value_set_once_on_first_use_does_not_bar_a_graph():
    class Lazy(nn.Module):
        def forward(self, x):
            if not hasattr(self, "ramp"):
                self.ramp = torch.arange(3.0)
            return x + self.ramp

    model = od.compile(Lazy())
    model(torch.ones(3))
    assert by_graph(model, torch.zeros(3)).tolist() == [0, 1, 2]


def test_foreign_code_that_wakes_later_is_never_frozen(caplog):
    extension = foreign("def patch(x):\n    return x * 2 if step > 1 else x", step=0)
    patch = extension["patch"]
    compiled, results = od.compile(lambda x: patch(x + 1)), []
    for extension["step"] in range(3):
        results.append(compiled(torch.zeros(1)).item())
    assert results == [1, 1, 2]
    assert "patch in some_extension" in caplog.text


def test_gradients_flow(caplog):
    net, x = od.compile(Net()), net_input()
    by_graph(net, x)
    with torch.enable_grad():
        net(x).sum().backward()
    assert net.first.weight.grad.abs().sum() > 0
    assert "torch.no_grad()" in caplog.text


def test_a_python_number_that_keeps_changing_a_shape_stops_being_recorded(caplog):
    compiled = od.compile(lambda x, length: x.repeat(length))
    with counting() as moved:
        assert [len(compiled(torch.ones(1), step)) for step in range(1, 30)] == list(range(1, 30))
    assert moved.recordings == 8
    assert "pass it as a tensor" in caplog.text


def test_a_back_off_ends_with_its_cause():
    net, x = od.compile(Net(width=8)), torch.randn(1, 4, 8, 8)
    with counting() as moved:
        for step in range(40):
            net.repeats = step
            net(x)
    assert moved.recordings < 20 < moved.eager_calls  # the blocks' recordings included
    by_graph(net, x)


@pytest.mark.parametrize("spoiled", [0.501, float("nan")])
def test_a_graph_that_disagrees_with_eager_gives_way_to_the_recorded_one_and_is_not_stored(
    spoiled, monkeypatch, cache_dir, caplog
):
    def bad_pass(graph):
        for node in calls(graph, "mul"):
            node.update_arg(1, spoiled)

    monkeypatch.setattr(passes, "drop_no_ops", bad_pass)
    compiled, x = od.compile(lambda x: x * 0.5), torch.ones(4)
    with counting() as moved:
        assert [compiled(x).tolist() for _ in range(2)] == [[0.5] * 4] * 2
    assert (moved.graph_calls, moved.recordings) == (2, 1)
    assert "torch's own kernels" in caplog.text and "differed from eager's" in caplog.text
    assert graph_entries(cache_dir) == []


def test_a_recorded_graph_that_disagrees_with_eager_is_not_used(monkeypatch, cache_dir, caplog):
    run = Replayer.__call__
    monkeypatch.setattr(Replayer, "__call__", lambda *given: [each + 0.001 for each in run(*given)])
    compiled, x = od.compile(lambda x: x * 0.5, backend="replay"), torch.ones(4)
    with counting() as moved:
        assert [compiled(x).tolist() for _ in range(2)] == [[0.5] * 4] * 2
    assert (moved.graph_calls, moved.recordings) == (0, 1)
    assert "runs eagerly because its graph's result differed" in caplog.text and graph_entries(cache_dir) == []


def test_a_nan_in_the_first_input_only_delays_the_graph():
    compiled = od.compile(lambda x: x * 2)
    with counting() as moved:
        assert compiled(torch.tensor([float("nan")])).isnan()
    assert moved.graph_calls == 0
    assert by_graph(compiled, torch.ones(1)).item() == 2


@pytest.mark.parametrize("failure", [RuntimeError("no kernel"), torch.cuda.OutOfMemoryError("full")])
def test_eager_answers_when_a_graph_fails(failure, monkeypatch, caplog):
    def fail(*_):
        raise failure

    net, x = Net(), net_input()
    compiled = od.compile(net.forward)
    by_graph(compiled, x)
    with monkeypatch.context() as patch:
        patch.setattr(Replayer, "__call__", fail)
        assert torch.equal(compiled(x), net(x))
    assert "its graph" in caplog.text
    with counting() as moved:
        for _ in range(8):
            compiled(x)
    assert (moved.eager_calls, moved.recordings) == (8, 0)
    assert error(by_graph(compiled, x), net(x)) < 1e-4


def test_eagers_own_error_reaches_the_caller_and_leaves_nothing_behind():
    net = od.compile(Net())
    with pytest.raises(RuntimeError, match="channels"):
        net(torch.ones(2, 5, 8, 8))
    assert sys.getprofile() is None
    by_graph(net, net_input())


def test_a_profiler_keeps_working_through_a_recording():
    names = []
    sys.setprofile(hook := lambda frame, event, arg: names.append(frame.f_code.co_name))
    try:
        by_graph(od.compile(count_of), torch.ones(1))
        assert sys.getprofile() is hook
    finally:
        sys.setprofile(None)
    assert "count_of" in names

    with cProfile.Profile() as profile:
        by_graph(od.compile(count_of), torch.ones(2))
        swap_data(torch.ones(1))
    assert swap_data.__code__ in [entry.code for entry in profile.getstats()]


def test_other_peoples_finalisers_are_not_taken_for_patches():
    namespace = {"__name__": "someone_else"}
    exec("def on_collection(phase, info): pass", namespace)
    thresholds = gc.get_threshold()
    gc.callbacks.append(namespace["on_collection"])
    gc.set_threshold(1, 1_000_000, 1_000_000)
    try:
        by_graph(od.compile(nn.Linear(2, 2)), torch.ones(2))
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(namespace["on_collection"])


class ConvertsItself(nn.Linear):
    """As A1111's layers do on cards without autocast."""

    def forward(self, x):
        stored = self.weight.dtype
        self.to(x.dtype)
        result = super().forward(x)
        self.to(stored)
        return result


def test_weights_that_are_widened_for_a_call_are_recorded():
    layer, x = od.compile(ConvertsItself(4, 4).half()), torch.randn(2, 4)
    for _ in range(2):
        layer.weight.add_(1)
        assert error(by_graph(layer, x), functional.linear(x, layer.weight.float(), layer.bias.float())) < 1e-6


def test_weights_that_are_narrowed_for_a_call_are_not(caplog):
    with counting() as moved:
        od.compile(ConvertsItself(4, 4).double())(torch.randn(2, 4))
    assert (moved.graph_calls, "converts its weights" in caplog.text) == (0, True)


def test_weights_that_a_host_keeps_on_the_cpu_are_not_recorded(caplog):
    class Uploads(nn.Linear):
        def forward(self, x):
            return functional.linear(x, self.weight.to(x.device))

    with counting() as moved:
        od.compile(Uploads(4, 4))(torch.empty(2, 4, device="meta"))
    assert (moved.recordings, "offloaded to the CPU" in caplog.text) == (0, True)
