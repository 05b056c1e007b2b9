"""The decisions around CUDA graphs, on a simulated device. `test_gpu.py` holds what only a real one can show."""

import contextlib
import gc
import math
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from helpers import record
from onediff_sd_webui.engines.program import Program
from onediff_sd_webui.engines.replay import cuda_device, cuda_graphs
from onediff_sd_webui.engines.replay.cuda_graphs import CapturedRoutine, CapturePool
from onediff_sd_webui.graph import serialise
from onediff_sd_webui.graph.nodes import Spec, add_call, add_placeholder
from onediff_sd_webui.graph.numbers import lift_numbers
from simulated_card import SimulatedGraph


class SimulatedDevice:
    free = 8 << 30
    failure, idle = None, True
    launching, step, replay = 0.038, 0.04, 0.02  # seconds

    def __init__(self):
        self.graphs = []

    def free_bytes(self):
        return self.free

    def used_bytes(self):
        return 0

    def is_idle(self):
        return self.idle

    def return_cached_memory(self):
        pass

    def timed(self, work):
        self.spent = None
        result = work()
        return result, self.launching, self.spent or self.step

    @contextlib.contextmanager
    def replaying(self):
        yield
        self.spent = self.replay

    def warm_up(self, work):
        return work()

    def capture(self, work, sibling):
        if self.failure:
            raise self.failure
        self.spent = 2 * self.step
        graph = SimulatedGraph(work, sibling.pool if sibling else object())
        self.graphs.append(graph)
        return graph, graph.outputs


class Layer:
    def __init__(self, pool):
        self.weight, self.captures, self.notices = torch.randn(3, 3), [], []
        graph = record(lambda x: functional.linear(x, self.weight), [torch.ones(2, 3)], [self.weight])[0]
        captures = self.captures
        self.routine = CapturedRoutine(Program(graph).body, pool, lambda: captures.append(None), self.notices.append)

    def step(self, times=1, lasts=math.inf):
        kept = []
        for _ in range(times):
            x = torch.randn(2, 3)
            kept.append((self.routine([x], [self.weight], lasts)[0], functional.linear(x, self.weight)))
        assert all(torch.equal(*pair) for pair in kept)  # at the end, so that an overwritten result shows


@pytest.fixture
def pool():
    return CapturePool(SimulatedDevice())


def test_one_capture_serves_every_step_and_follows_writes_in_place(pool):
    layer = Layer(pool)
    layer.step(5)
    layer.weight.mul_(2)
    layer.step(5)
    assert len(layer.captures) == 1
    assert layer.routine.capture.replays == 8


def test_a_weight_that_moved_is_captured_again(pool):
    layer = Layer(pool)
    layer.step(8)
    layer.weight = torch.randn(3, 3)
    layer.step(8)
    layer.weight = layer.weight.T  # the same address
    layer.step(6)
    assert len(layer.captures) == 3


@pytest.mark.parametrize(("steps_in_place", "most_captures"), [(2, 0), (3, 1), (5, 1), (8, 20)])
def test_weights_that_keep_moving_run_uncaptured(steps_in_place, most_captures, pool):
    layer, weights = Layer(pool), [torch.randn(3, 3) for _ in range(20)]
    for layer.weight in weights:
        layer.step(steps_in_place)
    assert len(layer.captures) == most_captures


def test_a_step_that_the_gpu_bounds_is_never_captured(pool):
    pool.device.launching = 0.01
    layer = Layer(pool)
    layer.step(100)
    assert (layer.captures, layer.notices) == ([], [])


@pytest.mark.parametrize(("steps", "replay", "captures"), [(8, 0.02, 0), (20, 0.02, 6), (20, 0.039, 1)])
def test_under_medvram_an_image_is_captured_only_if_that_repays_itself_within_it(steps, replay, captures, pool):
    layer, pool.device.replay = Layer(pool), replay
    for _ in range(6):
        layer.weight = layer.weight.clone()
        layer.step(steps, lasts=steps)
    assert len(layer.captures) == captures


@pytest.mark.parametrize(
    ("name", "stop"),
    [
        ("_cuda_endAllocateCurrentStreamToPool", lambda _device: None),
        ("_cuda_endAllocateCurrentStreamToPool", lambda _device, _pool: None),
        ("_cuda_endAllocateToPool", lambda _device, _pool: None),
    ],
)
def test_a_spoiled_capture_does_not_leave_the_allocator_capturing(name, stop, monkeypatch):
    def spoiled():
        raise RuntimeError("operation failed due to a previous error during capture")

    def noted(*arguments):
        stop(*arguments)
        done.append("stopped")

    done, device = [], object.__new__(cuda_device.CudaDevice)
    device._device = torch.device("cuda", 1)
    monkeypatch.setattr(cuda_device, "torch", SimpleNamespace(_C=SimpleNamespace(**{name: noted})))
    cuda_device.torch._C._cuda_releasePool = lambda *arguments: done.append(arguments)
    with pytest.raises(RuntimeError, match="previous error"):
        device._end(SimpleNamespace(capture_end=spoiled), (0, 7))
    assert done == ["stopped", (1, (0, 7))]


def test_captures_share_a_pool_and_a_dead_pool_is_not_reused(pool):
    first, second = Layer(pool), Layer(pool)
    first.step(6)
    second.step(6)
    shared = first.routine.capture.graph.pool
    assert second.routine.capture.graph.pool is shared
    del first, second
    gc.collect()
    third = Layer(pool)
    third.step(3)
    assert third.routine.capture.graph.pool is not shared


@pytest.mark.parametrize("how", ["released", "collected", "moved"])
def test_no_graph_is_destroyed_while_another_is_in_use(how, pool):
    first, second = Layer(pool), Layer(pool)
    first.step(6)
    second.step(6)
    graphs = [weakref.ref(each.routine.capture.graph) for each in (first, second)]
    if how == "released":
        first.routine.release()
    elif how == "moved":
        first.weight = first.weight.clone()
        first.step()
    del first
    gc.collect()
    assert all(each() for each in graphs)
    del second
    gc.collect()
    assert not any(each() for each in graphs)


def test_the_graphs_of_dropped_captures_do_not_pile_up(pool, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_MOST_GRAPHS", 4)
    staying, moving = Layer(pool), Layer(pool)
    for _ in range(10):
        moving.weight = moving.weight.clone()
        staying.step(20)
        moving.step(20)
        assert len(pool.device.graphs) <= 4
    assert len(moving.captures) == 10


def test_a_piece_that_finds_the_card_busy_is_neither_timed_nor_captured(pool):
    layer, pool.device.idle, pool.device.timed = Layer(pool), False, None
    layer.step(10)
    assert (layer.captures, layer.notices) == ([], [])


def test_the_buffers_of_all_captures_have_a_budget(pool, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_FEW_BYTES", 3 * 48)
    layers = [Layer(pool) for _ in range(5)]
    for layer in layers:
        layer.step(10)
    assert [len(each.captures) for each in layers] == [1, 1, 1, 0, 0]


def test_a_capture_that_saves_nothing_is_dropped_for_good(pool):
    layer, pool.device.replay = Layer(pool), 0.05
    layer.step(3)
    pool.device.failure = AssertionError("it was captured again")
    layer.step(100)
    assert (layer.captures, layer.notices, pool.device.graphs) == ([], [], [])


def test_the_least_recently_used_capture_goes_first(pool, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MAX_LIVE_CAPTURES", 2)
    layers = [Layer(pool) for _ in range(3)]
    for number in (0, 1, 0, 2):
        layers[number].step(3)
    assert [layer.routine.capture is not None for layer in layers] == [True, False, True]


def test_nothing_is_captured_until_vram_is_free(pool):
    layer = Layer(pool)
    pool.device.free = 100 << 20
    layer.step(10)
    assert (layer.captures, layer.notices) == ([], ["too little VRAM is free"])
    pool.device.free = 8 << 30
    layer.step(40)
    assert len(layer.captures) == 1


def test_captures_are_released_only_when_vram_is_tight(pool):
    layer = Layer(pool)
    layer.step(6)
    pool.release(unless_free_bytes=1 << 30)
    assert layer.routine.capture is not None
    pool.release(unless_free_bytes=9 << 30)
    assert layer.routine.capture is None


@pytest.mark.parametrize("failure", [RuntimeError("not permitted"), torch.cuda.OutOfMemoryError()])
def test_a_failed_capture_costs_no_result(failure, pool):
    layer = Layer(pool)
    pool.device.failure = failure
    layer.step(20)
    assert (len(layer.captures), len(layer.notices)) == (0, 1)


def test_a_capture_that_replays_wrongly_is_not_used(pool, monkeypatch):
    monkeypatch.setattr(SimulatedGraph, "replay", lambda graph: None)
    layer = Layer(pool)
    layer.step(10)
    assert layer.captures == []
    assert "differed" in layer.notices[0]


def gpu_graph(back_to_cpu=False, index=None):
    """As SDXL's embedding does: frequencies made on the CPU and moved over, times a timestep from the CPU."""
    cpu, gpu, graph = torch.device("cpu"), torch.device("cuda", 0), torch.fx.Graph()
    on_cpu, on_gpu = Spec((4,), torch.float32, cpu), Spec((4,), torch.float32, gpu)
    timestep = add_placeholder(graph, "input", on_cpu)
    weight = add_placeholder(graph, "weight", on_gpu)
    frequencies = add_call(graph, "cast", on_gpu, add_call(graph, "torch.arange", on_cpu, 4.0), torch.float32, gpu)
    moved = add_call(graph, "cast", on_gpu, add_call(graph, "torch.neg", on_cpu, timestep), torch.float32, gpu)
    value = add_call(graph, "torch.add", on_gpu, add_call(graph, "torch.mul", on_gpu, moved, frequencies), weight)
    if index is not None:
        value = add_call(graph, "Tensor.__getitem__", on_gpu, value, index)
    if back_to_cpu:
        value = add_call(graph, "cast", on_cpu, value, torch.float32, cpu)
    graph.output((add_call(graph, "result", value.meta["spec"], value, (1,)),))
    return serialise.loads(serialise.dumps(graph))


def test_copies_from_the_cpu_stay_outside_the_capture():
    program = Program(gpu_graph())
    assert program.capture_device == torch.device("cuda", 0)
    assert [op.__name__ for op in program.body.ops] == ["mul", "add", "result"]


def test_a_graph_that_returns_to_the_cpu_is_not_captured():
    assert Program(gpu_graph(back_to_cpu=True)).capture_device is None


@pytest.mark.parametrize(("index", "captured"), [([3, 2, 1, 0], False), ((..., [3, 2, 1, 0]), False), ((...,), True)])
def test_a_list_as_an_index_is_not_captured(index, captured):
    assert (Program(gpu_graph(index=index)).capture_device is not None) is captured


def test_a_number_reaches_a_capture_as_a_number_and_a_new_one_drops_it():
    graph, seen = record(lambda x: x * 0.5, [torch.ones(3)])[0], {}
    lift_numbers(record(lambda x: x * 0.25, [torch.ones(3)])[0], seen)
    assert len(lift_numbers(graph, seen)) == 1
    on_a_gpu = serialise.dumps(graph).replace('float32"},{"device":"cpu"', 'float32"},{"device":"cuda:0"')
    program, captures = Program(serialise.loads(on_a_gpu)), []
    assert program.capture_device == torch.device("cuda:0")
    routine = CapturedRoutine(program.body, CapturePool(SimulatedDevice()), lambda: captures.append(None), print)
    for strength in [0.5] * 40 + [0.75] * 40:
        x = torch.randn(3)
        fresh = program.fresh_values([x, torch.tensor(strength, dtype=torch.float64)], [])
        assert torch.equal(routine(fresh, [], math.inf)[0], x * strength)
    assert len(captures) == 2
