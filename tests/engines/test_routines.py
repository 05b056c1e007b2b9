"""Generated functions, folded views and launch plans."""

import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from helpers import op_names, record
from onediff_sd_webui import passes
from onediff_sd_webui.cache.graphs import Graphs
from onediff_sd_webui.engines.native.cpu_pass import use_cpp_kernels
from onediff_sd_webui.engines.registry import ENGINES
from onediff_sd_webui.engines.routine import Routine
from onediff_sd_webui.graph.nodes import INPUT, Spec, add_call, add_placeholder, placeholders, results_of
from onediff_sd_webui.graph.ops import Kind, Op
from onediff_sd_webui.kernels import plans
from onediff_sd_webui.kernels.cpp.launches import CppLaunches
from onediff_sd_webui.kernels.declared.linear import native_linear


def routine_of(graph):
    return Routine(placeholders(graph), [node for node in graph.nodes if node.op == "call_function"], results_of(graph))


def in_a_row(*functions, arguments=(), keywords=None):
    """Each function takes the value of the one before."""
    graph, of_x = fx.Graph(), Spec.of(torch.empty(1))
    node = add_placeholder(graph, INPUT, of_x)
    for function in functions:
        node = add_call(graph, Op("step", function, Kind.COMPUTE), of_x, node, *arguments, **keywords or {})
    graph.output((node,))
    return routine_of(graph)


class Calls(TorchFunctionMode):
    """The torch calls that give a tensor."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.names += [func.__name__] * torch.is_tensor(result)
        return result


@pytest.fixture
def cpp_kernels(cache_dir):
    assert ENGINES["native"].load_kernels(Graphs(cache_dir), torch.device("cpu")) is None


def test_constants_reach_an_op_as_they_are_and_are_never_code():
    text, constants = "'); raise SystemExit #", (1, 1.0, True, float("inf"), "v0", slice(None, 2))
    routine = in_a_row(lambda _, *args, **kwargs: (args, kwargs), arguments=constants, keywords={text: text})
    assert repr(routine([None])) == repr([(constants, {text: text})])


def test_a_value_is_freed_after_its_last_use():
    made = []

    def step(x):
        assert [each() is not None for each in made] == [each() is x for each in made]
        made.append(weakref.ref(result := x + 1))
        return result

    assert in_a_row(step, step, step, step)([torch.zeros(1)]) == [4]


def test_an_op_may_run_its_own_routine():
    routine = in_a_row(lambda x: x * 2, lambda x: x + routine([x - 1])[0] if x < 6 else x, lambda x: x + 0.5)
    assert routine([torch.tensor(2.0)]) == [4 + 6.5 + 0.5]


def random_view(chance, x):
    axis = chance.randrange(x.dim())
    order, side = chance.sample(range(x.dim()), x.dim()), x.shape[axis]
    return chance.choice(
        [
            lambda x: x.permute(order),
            lambda x: x.chunk(2, axis)[-1],
            lambda x: x.narrow(axis, side // 3, side - side // 3),
            lambda x: x[..., ::2],
            lambda x: x[None].expand(2, *x.shape),
            lambda x: x.reshape(side, -1),
            lambda x: x.split([side - side // 2, side // 2], axis)[0],
            lambda x: x.unsqueeze(0).unbind(0)[0],
        ]
    )


def layouts_of(x):
    """More than one call keeps plans for, and some differ only in their offset."""
    for gap in range(1, 7):
        yield torch.cat([x] * gap, -1)[..., -x.shape[-1] :]
        yield x.repeat_interleave(gap, -1)[..., gap - 1 :: gap]
        yield torch.cat([-x] * gap + [x])[-len(x) :]
    yield x.mT.contiguous().mT


@pytest.mark.parametrize("seed", range(20))
def test_any_chain_of_views_gives_eagers_values_on_any_layout(seed):
    chance, views, x = random.Random(seed), [], torch.randn(4, 6, 8)

    def function(x):
        for view in views:
            x = view(x)
        return x

    for _ in range(4):
        views.append(random_view(chance, function(x)))
    graph, _, eager = record(lambda x: function(x).sin() + function(x), [x])
    passes.simplify(graph)
    routine = routine_of(graph)
    for given in [*layouts_of(x)] * 2:
        torch.testing.assert_close(routine([given])[0], eager, rtol=1e-6, atol=1e-6)


def test_a_chain_of_views_is_one_call():
    graph, _, eager = record(lambda x: x.chunk(2)[1].reshape(2, 3, 4).permute(2, 0, 1).neg(), [x := torch.randn(4, 12)])
    routine = routine_of(graph)
    routine([x])
    with Calls() as calls:
        (result,) = routine([x])
    assert calls.names == ["as_strided", "neg", "empty_strided", "copy_"] and torch.equal(result, eager)


def test_a_plan_gives_an_alias_where_the_function_does():
    wrapper = mock.Mock(side_effect=lambda x: x.narrow(0, 1, 3).data)
    call, x = plans.PlannedCall(wrapper), torch.randn(4)
    call.run(torch.randn(4))
    result = call.run(x)
    assert wrapper.call_count == 1 and result.data_ptr() == x[1:].data_ptr() and result._base is None


def on_cpp_kernels(function, x, weights):
    graph, used, _ = record(function, [x], weights)
    passes.rewrite(graph, is_block=True, of_engine=[use_cpp_kernels])
    assert "linear" not in op_names(graph)
    return routine_of(graph), used


@pytest.mark.native
def test_equal_layers_are_traced_once_and_then_only_allocate(cpp_kernels, monkeypatch):
    weights, traces, run = [*torch.randn(30, 16, 8) / 3], [], plans.Trace.run

    def function(x):
        for weight in weights:
            first, second = functional.linear(x, weight).reshape(4, 16).chunk(2, -1)
            x = functional.linear(first, weight[:8]) + second
        return x

    monkeypatch.setattr(plans.Trace, "run", lambda *given: traces.append(None) or run(*given))
    routine, used = on_cpp_kernels(function, x := torch.randn(4, 8), weights)
    routine([-x, *used])
    monkeypatch.setattr(CppLaunches, "__call__", None)
    with Calls() as calls:
        (result,) = routine([x, *used])
    assert len(traces) == 3 and set(calls.names) == {"empty_strided", "contiguous", "as_strided", "__get__"}  # .data
    torch.testing.assert_close(result, function(x), rtol=1e-3, atol=1e-3)


@pytest.mark.native
def test_a_reshape_that_several_kernels_read_leaves_them_their_plans(cpp_kernels, monkeypatch):
    weight = torch.randn(8, 8)

    def function(x):
        first, second = x.permute(1, 0, 2).reshape(6, 8).split([2, 4])
        return torch.cat([functional.linear(first, weight), functional.linear(second, weight)])

    routine, used = on_cpp_kernels(function, x := torch.randn(2, 3, 8), [weight])
    routine([x, *used])
    monkeypatch.setattr(CppLaunches, "__call__", None)
    torch.testing.assert_close(routine([x, *used])[0], function(x))


@pytest.mark.native
def test_a_plan_keeps_no_tensor_and_takes_no_other_dtype(cpp_kernels):
    call = plans.PlannedCall(lambda x, weight: native_linear(x, weight, None, False, None))
    given = [torch.randn(4, 8), torch.randn(8, 8)]
    call.run(*given)
    doubles = [each.double() for each in given]
    assert torch.equal(call.run(*doubles), functional.linear(*doubles))
    memory = [StorageWeakRef(each.untyped_storage()) for each in given]
    del given
    gc.collect()
    assert all(each.expired() for each in memory)


@pytest.mark.native
def test_threads_share_a_routine_from_its_first_call(cpp_kernels):
    weights = [*torch.randn(8, 96, 96) / 10]

    def function(x):
        for weight in weights:
            x = functional.layer_norm(functional.linear(x, weight) + x, (96,))
        return x

    inputs = [*torch.randn(200, 50, 96)]
    routine, used = on_cpp_kernels(function, inputs[0], weights)
    with ThreadPoolExecutor(4) as threads:
        results = [*threads.map(lambda x: routine([x, *used])[0], inputs)]
    torch.testing.assert_close(torch.stack(results), function(torch.stack(inputs)), rtol=1e-4, atol=1e-4)
