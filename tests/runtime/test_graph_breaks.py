"""Torch calls that no graph can hold, and the tensors that pass from one piece to the next or to the caller."""

import contextlib
import functools
import signal

import pytest
import torch
from torch import nn

import onediff_sd_webui as od
from helpers import by_graph, counting, error, report_of
from onediff_sd_webui.engines.replay.engine import Replayer


@pytest.mark.parametrize("draw", [lambda x: x + torch.randn_like(x), lambda x: x.clone().normal_() * 2])
def test_a_random_op_is_a_break(draw):
    compiled, x = od.compile(draw), torch.ones(8)
    torch.manual_seed(1)
    actual = [by_graph(compiled, x) for _ in range(3)]
    torch.manual_seed(1)
    assert all(torch.equal(each, draw(x)) for each in actual)


def test_a_break_whose_shape_never_settles_stops_being_recorded(caplog):
    compiled = od.compile(lambda x: (x * 2).nonzero() + 1)
    with counting() as moved:
        for length in range(1, 30):
            x = (torch.arange(32) < length).float()
            assert torch.equal(compiled(x), x.nonzero() + 1)
    assert moved.recordings <= 10 and "keeps changing what follows" in caplog.text


@pytest.mark.parametrize(
    "rows", [torch.repeat_interleave, lambda counts: torch.arange(4).repeat_interleave(repeats=counts)]
)
def test_counts_of_repeats_decide_a_shape_on_every_call(rows):
    def mean(x, counts):
        return x[(chosen := rows(counts))].sum(0) / len(chosen)

    compiled, x = od.compile(mean), torch.randn(4, 8)
    for counts in map(torch.tensor, ([1, 1, 1, 1], [3, 2, 1, 0], [1, 1, 1, 1])):
        assert error(by_graph(compiled, x, counts), mean(x, counts)) < 1e-6


@pytest.mark.parametrize("name", ["gt_", "le_", "eq_", "ne_", "logical_and_", "logical_xor_"])
def test_a_comparison_in_place_keeps_its_dtype(name):
    def votes(x, y):
        return getattr(x * 2, name)(y) + getattr(x * 3, name)(y)

    compiled = od.compile(votes)
    for x, y in [(torch.zeros(64), torch.zeros(64)), torch.randint(3, (2, 64)).float()]:
        assert torch.equal(by_graph(compiled, x, y), votes(x, y))


def last_tokens(x, mask):
    """Each index is valid only with the real result of the break before it."""
    lengths = mask.cumsum(1).sort().values[:, -1] + torch.randint(1, (4,))
    last = (x * 2).gather(1, (lengths - 1)[:, None])
    written = x * 3
    written[torch.arange(4), lengths.reciprocal().reciprocal().round().long() - 1] = 0
    return (written * last)[:, : int(lengths.max())]


def test_resuming_computes_nothing_from_made_up_values():
    compiled, x = od.compile(last_tokens), torch.randn(4, 8)
    for length in (8, 5, 3, 5):
        mask = (torch.arange(8) < length).long().repeat(4, 1)
        assert torch.equal(by_graph(compiled, x, mask), last_tokens(x, mask))


def test_a_new_branch_resumes_where_only_a_view_of_a_layers_result_is_alive():
    def heads(x, weight, bias, count):
        split = torch.nn.functional.linear(x, weight, bias).view(2, 3, 2, 4)
        return split[:, : int(count)] * 2

    compiled, given = od.compile(heads), (torch.randn(2, 3, 8), torch.randn(8, 8), torch.randn(8))
    for count in map(torch.tensor, (3, 2, 3)):
        assert error(by_graph(compiled, *given, count), heads(*given, count)) < 1e-6


def noisy(x, counter):
    counter.add_(1)
    return ((x * 2 + torch.randn_like(x)).sin() + torch.rand_like(x)).cos()


def test_when_a_piece_fails_no_break_is_made_twice(monkeypatch):
    compiled, x, counter, pieces, run = od.compile(noisy, backend="replay"), torch.ones(8), torch.zeros(1), [], None
    by_graph(compiled, x, counter)
    run = Replayer.__call__

    def fail_once(*args):
        pieces.append(None)
        if len(pieces) == 2:
            raise RuntimeError("no kernel")
        return run(*args)

    monkeypatch.setattr(Replayer, "__call__", fail_once)
    results = []
    for function in (compiled, noisy):
        torch.manual_seed(0)
        results += [function(x, counter), torch.rand(1)]
    assert len(pieces) == 2 and counter.item() == 3 and all(map(torch.allclose, results[:2], results[2:]))


@functools.lru_cache
def table(theta):
    return (torch.arange(8.0) * theta).sin()


@pytest.mark.parametrize("stop", [ValueError, KeyboardInterrupt])
def test_no_lazy_tensor_outlives_an_exception(stop):
    def code(x, theta, is_valid):
        y = x + table(theta)
        if not is_valid:
            raise stop
        return y

    table.cache_clear()
    compiled = od.compile(code)
    by_graph(compiled, torch.ones(8), 1.5, True)  # so that the next recording is lazy
    with pytest.raises(stop):
        compiled(torch.ones(8), 2.5, False)
    assert torch.equal(table(2.5), table.__wrapped__(2.5))


def test_a_tensor_that_is_kept_from_before_a_break_keeps_the_call_eager(caplog):
    def code(x):
        return (x + table(0.5))[: int((x > 0).sum())]

    table.cache_clear()
    compiled = od.compile(code)
    for x in (torch.ones(8), torch.arange(8.0)):
        assert torch.equal(compiled(x), code(x))
    assert "keeps a tensor from before a graph break" in caplog.text


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="no timer signal on Windows")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_ctrl_c_never_leaves_the_recorder_on(monkeypatch):
    # An interrupt can leave a lock inside filelock held, on which other tests' threads would wait for ever.
    monkeypatch.setattr("filelock.FileLock", lambda *_, **__: contextlib.nullcontext())
    net, x, interrupted = nn.Sequential(nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 8)), torch.ones(4, 8), 0
    expected, before = net(x), signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for attempt in range(200):
            od.compile(net, backend="replay")
            try:
                try:
                    signal.setitimer(signal.ITIMER_REAL, 3e-5 * (1 + attempt))
                    net(x)
                finally:
                    signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupted += 1
            assert torch._C._len_torch_function_stack() == torch._C._len_torch_dispatch_stack() == 0
    finally:
        signal.signal(signal.SIGALRM, before)
    assert interrupted and error(by_graph(od.compile(net), x), expected) < 1e-6


def test_results_are_the_views_that_they_are_without_graphs():
    compiled = od.compile(lambda x: ((h := x * 2), h[:2], h.t(), x[1], (x + 1)[1:]))
    for _ in range(2):
        whole, part, turned, row, alone = by_graph(compiled, x := torch.ones(4, 8))
        whole.add_(1), row.zero_()
        assert [each.unique().item() for each in (part, turned, x[1], alone)] == [3, 3, 0, 2]


@pytest.mark.parametrize("backend", ["replay", pytest.param("native", marks=pytest.mark.native)])
@pytest.mark.parametrize("rows", [4, 4096])
def test_a_layers_result_takes_gradients_in_place_and_can_be_resized(rows, backend):
    net, offset = nn.Sequential(nn.Linear(64, 64)).requires_grad_(False), torch.ones(64, requires_grad=True)
    net[0].register_forward_hook(lambda *_: None)
    od.compile(net, backend=backend)
    for calls in range(1, 4):
        with torch.enable_grad():
            result = by_graph(net, torch.ones(rows, 64))
            result += offset
            result.sum().backward()
        assert offset.grad.unique().item() == rows * calls
        assert len(by_graph(net, torch.ones(rows, 64)).resize_(3 * rows, 64)) == 3 * rows


def test_a_break_is_reported():
    by_graph(compiled := od.compile(lambda x: x.sort().values + torch.rand(1)), torch.ones(4))
    assert len(report_of(compiled).breaks) == 1
