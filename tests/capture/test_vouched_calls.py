"""What the host vouches for is a node of the graph: fetched weights, quantised layers, and other libraries' ops."""

import pytest
import torch
from torch import nn

from helpers import Net, counting, eager_products, error, net_input
from onediff_sd_webui.cache.graphs import Graphs
from onediff_sd_webui.capture.host import Host
from onediff_sd_webui.capture.vouched import Vouched, Way, weights_of
from onediff_sd_webui.engines.replay.engine import Replayer
from onediff_sd_webui.runtime.job import Settings
from onediff_sd_webui.runtime.model import CompiledModel

BACKENDS = ["replay", pytest.param("native", marks=pytest.mark.native)]


class Lender(Host):
    """It hands out copies of each layer's weights, and overwrites them when they come back."""

    op_libraries = frozenset({"for_a_test"})

    def __init__(self):
        self.events, self.out, self.change = [], {}, lambda weight: weight.clone()

    def vouch_for(self, module):
        is_a_layer = isinstance(module, (nn.Conv2d, nn.GroupNorm, nn.Linear))
        return Vouched(Way.FETCH, fetch=self.fetch, release=self.release) if is_a_layer else None

    def fetch(self, layer):
        assert not self.out
        self.events.append(layer)
        self.out[layer] = tuple(self.change(each.data) for each in weights_of(layer).values())
        return self.out[layer]

    def release(self, layer):
        for each in self.out.pop(layer):
            each.fill_(torch.nan)


@pytest.fixture
def lend(cache_dir):
    def lend(model, backend="replay"):
        CompiledModel(model, host := Lender()).begin(Settings(Graphs(cache_dir), backend))
        return host

    return lend


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_weight_is_fetched_once_in_order_and_feeds_the_graphs_own_kernels(lend, backend):
    net, x = Net(), net_input()
    expected, host = net(x), lend(net, backend)
    assert error(net(x), expected) < 2e-5
    host.events.clear()
    with counting() as moved, eager_products() as products:
        assert error(net(x), expected) < 2e-5
    assert (moved.graph_calls, moved.eager_calls, moved.recordings, products) == (1, 0, 0, [])
    assert host.events == [each for each in net.modules() if each._parameters] and not host.out
    assert net._onediff.latest.report.breaks == set()


def test_what_the_host_fetches_is_never_kept(lend):
    net, x = nn.Sequential(nn.Linear(8, 8)), torch.ones(4, 8)
    host = lend(net)
    before, host.change = net(x), lambda weight: weight * 2
    with counting() as moved:
        assert error(net(x), 2 * before) < 1e-6
    assert (moved.graph_calls, moved.recordings) == (1, 0)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, torch.cuda.OutOfMemoryError])
def test_a_weight_is_released_after_an_error_or_a_cancel(lend, failure, monkeypatch):
    net, x = Net(), net_input()
    expected, host = net(x), lend(net)
    net(x)

    def fail_after_a_fetch(_runner, _arguments):
        monkeypatch.undo()
        net.forward.executables[0]._binding.host_functions.callees[0]()
        raise failure

    monkeypatch.setattr(Replayer, "__call__", fail_after_a_fetch)
    if failure is KeyboardInterrupt:
        with pytest.raises(failure):
            net(x)
    else:
        assert error(net(x), expected) < 2e-5
    assert not host.out


def test_a_weight_with_other_strides_is_taken_and_another_dtype_is_recorded_anew(lend):
    class Casting(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, self.weight.to(x), self.bias.to(x))

    net, x = nn.Sequential(Casting(8, 8)), torch.ones(4, 8)
    expected, host = net(x), lend(net)
    net(x)
    for host.change, recordings in ((lambda weight: weight.t().contiguous().t().clone(), 0), (torch.Tensor.double, 1)):
        with counting() as moved:
            assert error(net(x), expected) < 1e-6
        assert (moved.graph_calls, moved.recordings) == (1, recordings)


def test_a_graph_that_was_verified_on_other_values_is_tried_again(lend):
    net, x = nn.Sequential(nn.Linear(8, 8)), torch.ones(4, 8)
    host = lend(net)
    host.change = lambda weight: weight * (1.1 if len(host.events) == 1 else 1)  # as until a weight is resident
    with counting() as moved:
        net(x), net(x)
    assert (moved.graph_calls, moved.eager_calls) == (1, 1)


def test_no_view_of_a_weight_is_read_after_its_release(lend, caplog):
    class Leaking(nn.Linear):
        def forward(self, x):
            return self.weight[0]

    class Model(nn.Sequential):
        def forward(self, x):
            return self[0](x) + x

    lend(net := Model(Leaking(8, 8)))
    with counting() as moved:
        net(torch.ones(8))
    assert moved.graph_calls == 0


def test_a_cache_file_names_nothing_of_the_hosts(lend, cache_dir):
    lend(net := Net())
    net(net_input())
    bodies = [Graphs(cache_dir).read(key) for key in net._onediff.latest.report.keys]
    assert any("host_call" in each for each in bodies) and not any("Lender" in each for each in bodies)


class Packed(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


class Quantised(nn.Linear):
    """As bitsandbytes' does, it keeps notes on each call."""

    def __init__(self):
        super().__init__(8, 8, bias=False)
        self._parameters["weight"], self.notes = self.weight.data.as_subclass(Packed), []

    def forward(self, x):
        self.notes.append(x.dtype)
        return torch.from_numpy(x.numpy() @ self.weight.numpy().T)


def test_a_quantised_layer_is_called_once_by_a_node_and_may_keep_notes(cache_dir):
    net = nn.Sequential(nn.Linear(8, 8), Quantised(), nn.SiLU())
    inputs = torch.randn(3, 4, 8)
    expected = list(map(net, inputs))
    with CompiledModel(net, Host()).job(Settings(Graphs(cache_dir), "replay")) as report:
        net(inputs[0]), net[1].notes.clear()
        with counting() as moved:
            assert max(map(error, map(net, inputs), expected)) < 1e-6
    assert (moved.graph_calls, moved.recordings, len(net[1].notes), report.breaks) == (3, 0, 3, {"Sequential.1"})


LIBRARIES = {name: torch.library.Library(name, "DEF") for name in ("for_a_test", "unknown_in_a_test")}
for _library in LIBRARIES.values():
    _library.define("scaled(Tensor x, float by) -> Tensor")
    _library.define("scale_(Tensor(a!) x, float by) -> Tensor(a!)")
    _library.impl("scaled", lambda x, by: x * by, "CPU")
    _library.impl("scale_", lambda x, by: x.mul_(by), "CPU")


@pytest.mark.parametrize("name", ["scaled", "scale_"])
@pytest.mark.parametrize("library", LIBRARIES)
def test_only_a_pure_op_of_a_vouched_library_is_no_break(library, name, lend):
    op = getattr(getattr(torch.ops, library), name)

    class Model(nn.Module):
        def forward(self, x):
            return op(x + 1, 3.0).sin()

    lend(model := Model())
    with counting() as moved:
        assert all(torch.equal(model(x), ((x + 1) * 3).sin()) for x in torch.randn(2, 8))
    is_a_node = (library, name) == ("for_a_test", "scaled")
    assert (moved.graph_calls, len(model.forward.executables)) == (2, 1 if is_a_node else 2)
