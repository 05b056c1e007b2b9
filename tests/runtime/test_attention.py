"""The race between the ways of attention, with stand-ins for a card's kernels and its clock."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional

from helpers import as_on_a_gpu, by_graph, counting, error, op_names, record
from onediff_sd_webui.cache import measurements
from onediff_sd_webui.cache.graphs import Graphs
from onediff_sd_webui.capture.attention import AttentionSpan, HostAttention, Method
from onediff_sd_webui.engines.program import Program
from onediff_sd_webui.graph import attention_order, ops, serialise
from onediff_sd_webui.graph.attention_order import call_under, order_in_force
from onediff_sd_webui.hosts.python.host import PythonHost
from onediff_sd_webui.kernels import attention as kernels
from onediff_sd_webui.kernels.cuda import cards
from onediff_sd_webui.passes.attention_ways import ANY_SHAPE, UNCAPTURED_HOST
from onediff_sd_webui.runtime import attention
from onediff_sd_webui.runtime.job import Settings
from onediff_sd_webui.runtime.model import CompiledModel

USUAL_ORDER = order_in_force()
CUDNN_FIRST = ("cudnn", "efficient", "math")
needs_priorities = pytest.mark.skipif(torch.__version__ < "2.6", reason="this torch's order is fixed")


def cudnn_first():
    from torch.nn.attention import SDPBackend, sdpa_kernel

    return sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH], set_priority=True)


def sdpa(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v)


class Layer(nn.Module):
    def __init__(self, around_attention=contextlib.nullcontext):
        super().__init__()
        self.around_attention = around_attention
        self.q, self.k, self.v, self.out = (nn.Linear(32, 32, bias=False) for _ in range(4))
        self.gain = 1.0

    def forward(self, x, text):
        return self.attend(self.attend(x, x), text)

    def attend(self, x, context):
        q, k, v = (each.unflatten(2, (2, 16)).transpose(1, 2) for each in (self.q(x), self.k(context), self.v(context)))
        with self.around_attention():
            attended = sdpa(q * self.gain, k, v)
        return self.out(attended.transpose(1, 2).flatten(2))


class Card(PythonHost):
    """A host, and the card that it runs on."""

    has_spans = True

    def __init__(self, cache_dir):
        self.cache_dir, self.seconds, self.ran, self.method, self.upcast = cache_dir, {}, [], None, False

    def way(self, name, gain=1.0):
        def run(q, k, v, scale=None):
            self.ran.append((name, k.shape[2]))
            self.dtype = q.dtype
            if self.seconds.get(name) is None:
                raise RuntimeError(f"{name} was not enabled for this build")
            return sdpa(q * gain, k, v) * (1.1 if self.seconds[name] == "wrong" else 1)

        return run

    def by_torchs_choice(self, function):
        def run(*arguments):
            self.ran.append((order_in_force(), arguments[1].shape[2]))
            return function(*arguments)

        return run

    def timed(self, work, _devices):
        work()
        name, keys = self.ran[-1]
        return None, self.seconds.get((name, keys), self.seconds[name])

    def is_attention(self, code):
        return self.has_spans and code is Layer.attend.__code__

    def attention_span(self, frame):
        layer = frame.f_locals["self"]
        own = self.method and HostAttention(self.method.name, self.method, self.way("host", layer.gain))
        return AttentionSpan((layer.q.weight, layer.k.weight, layer.v.weight), layer.out.weight, 2, self.upcast, own)

    def ways_of_a_step(self, layer=None, dtype=torch.float32, graphs=None):
        layer, inputs = (
            (layer or Layer()).to(dtype),
            (torch.randn(2, 20, 32).to(dtype), torch.randn(2, 7, 32).to(dtype)),
        )
        expected, random_state = layer(*inputs), torch.get_rng_state()
        with CompiledModel(layer, self).job(Settings(graphs or Graphs(self.cache_dir), "replay")):
            by_graph(layer, *inputs)
            self.raced, self.ran = {name for name, _ in self.ran}, []
            assert error(by_graph(layer, *inputs), expected) < (1e-5 if dtype == torch.float32 else 2e-2)
        assert torch.equal(torch.get_rng_state(), random_state)
        ways, self.ran = [name for name, _ in self.ran], []
        return ways


@pytest.fixture
def card(cache_dir, monkeypatch):
    card = Card(cache_dir)
    for name in kernels.FUSED:
        monkeypatch.setitem(kernels.FUSED, name, lambda *qkv, scale, name=name: (card.way(name)(*qkv),))
    for op in (ops.attention, ops.grouped_attention):
        monkeypatch.setattr(op, "function", card.by_torchs_choice(op.function))
    monkeypatch.setattr(attention, "may_try", lambda *_: True)
    monkeypatch.setattr(cards, "is_nvidia", lambda _: True)
    monkeypatch.setattr(cards, "has_room", lambda *_: True)
    monkeypatch.setattr(measurements, "timed", card.timed)
    monkeypatch.setattr(measurements.Load, "was_high", lambda _: False)
    return card


@pytest.mark.parametrize(
    ("method", "seconds", "ways"),
    [
        (None, {"flash": 1, "efficient": 0.5, ("efficient", 7): 3}, ["efficient", "flash"]),
        (None, {"flash": 1, "efficient": 0.95}, ["flash"] * 2),
        (None, {"flash": "wrong", "efficient": 2}, ["efficient"] * 2),
        (None, {}, [USUAL_ORDER] * 2),
        (Method.FUSED, {"host": 1, "efficient": 0.95, ("efficient", 7): 0.5}, ["host", "efficient"]),
        (Method.CHUNKED, {"host": 0.95, "efficient": 1, ("host", 7): 0.5}, ["efficient", "host"]),
        (Method.CHUNKED, {"host": 9}, ["host"] * 2),
    ],
)
def test_each_shape_gets_the_fastest_way_that_is_right(card, method, seconds, ways):
    card.method, card.seconds = method, seconds
    assert card.ways_of_a_step() == ways


def test_the_verdict_outlives_a_restart_and_another_clock(card):
    card.seconds = {"flash": 2, "efficient": 1}
    card.ways_of_a_step()
    card.seconds = {"flash": 0.1, "efficient": 1}
    with counting() as moved:
        assert card.ways_of_a_step() == ["efficient"] * 2
    assert card.raced == {"efficient"} and moved.compiles == 0


@needs_priorities
@pytest.mark.parametrize("has_spans", [True, False])
@pytest.mark.parametrize(
    ("seconds", "way"),
    [
        ({"flash": 0.1, "efficient": 0.95, "cudnn": 1}, "cudnn"),
        ({"flash": 0.1, "efficient": 0.5, "cudnn": 1}, "efficient"),
        ({"flash": 0.1, "efficient": 2, "cudnn": "wrong"}, "efficient"),
        ({"flash": 0.1}, CUDNN_FIRST),
    ],
)
def test_the_hosts_order_names_the_usual_way_and_what_it_disables_never_runs(card, has_spans, seconds, way):
    card.has_spans, card.seconds = has_spans, seconds
    assert card.ways_of_a_step(Layer(cudnn_first)) == [way] * 2 and "flash" not in card.raced
    assert card.ways_of_a_step() == ["flash"] * 2  # another order has its own race


@pytest.mark.filterwarnings("ignore:.*sdp_kernel:FutureWarning")
def test_a_host_that_allows_only_math_gets_it(card):
    card.seconds = {"flash": 1, "efficient": 1}
    with torch.backends.cuda.sdp_kernel(enable_flash=False, enable_mem_efficient=False):
        order = order_in_force()
        assert order[0] == "math" and card.ways_of_a_step() == [order] * 2


@needs_priorities
@pytest.mark.parametrize(
    ("trouble", "method", "way"),
    [
        ("a busy machine", None, "cudnn"),
        ("a busy machine", Method.CHUNKED, "cudnn"),
        ("a busy machine", Method.FUSED, "host"),
        ("little VRAM", None, CUDNN_FIRST),
        ("little VRAM", Method.CHUNKED, "host"),
        ("little VRAM", Method.FUSED, "host"),
    ],
)
def test_without_a_clear_race_the_hosts_way_stands_after_a_restart(card, trouble, method, way, monkeypatch):
    card.method, card.seconds = method, {"host": 3, "cudnn": 2, "efficient": 1}
    with monkeypatch.context() as patch:
        patch.setattr(cards, "has_room", lambda *_: trouble != "little VRAM")
        patch.setattr(measurements.Load, "was_high", lambda _: trouble == "a busy machine")
        assert card.ways_of_a_step(Layer(cudnn_first)) == [way] * 2
    with counting() as moved:
        assert card.ways_of_a_step(Layer(cudnn_first)) == [way] * 2
    assert card.raced == {way} and moved.compiles == 0
    with (graphs := Graphs(card.cache_dir)).measurements.again():
        assert card.ways_of_a_step(Layer(cudnn_first), graphs=graphs) == ["efficient"] * 2


@needs_priorities
@pytest.mark.parametrize("kind", ["masked", "causal", "grouped"])
def test_what_cannot_race_runs_under_the_hosts_order_which_is_then_put_back(card, kind):
    class Attend(nn.Module):
        def forward(self, q, k, mask):
            how = {"masked": {"attn_mask": mask}, "causal": {"is_causal": True}, "grouped": {"enable_gqa": True}}
            with cudnn_first():
                return functional.scaled_dot_product_attention(q, k, k, **how[kind])

    layer, card.seconds = Attend(), {"efficient": 1, "cudnn": 2}
    inputs = torch.randn(2, 4, 9, 8), torch.randn(2, 2 if kind == "grouped" else 4, 9, 8), torch.randn(9, 9)
    expected = layer(*inputs)
    with CompiledModel(layer, card).job(Settings(Graphs(card.cache_dir), "replay")):
        assert all(torch.equal(by_graph(layer, *inputs), expected) for _ in range(2))
    assert card.ran == [(CUDNN_FIRST, 9)] * 2 and order_in_force() == USUAL_ORDER


def test_the_order_is_put_back_after_an_error():
    assert call_under(("math",), order_in_force) == ("math",)
    with pytest.raises(ZeroDivisionError):
        call_under(("math",), divmod, 1, 0)
    assert order_in_force() == USUAL_ORDER


def test_torch_makes_its_first_choice_before_a_recording_on_a_card_notes_the_order(monkeypatch):
    asked, choose = [], torch._fused_sdp_choice
    monkeypatch.setattr(torch, "_fused_sdp_choice", lambda *qkv: asked.append(choose(*(x.float() for x in qkv))))
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    attention_order.settle_order.cache_clear()
    for _ in range(2):
        record(lambda x: x + len(asked), [torch.ones(1)])
        assert len(asked) == 1


@pytest.mark.parametrize("is_nvidia", [True, False])
def test_a_function_that_the_user_chose_is_honoured(card, is_nvidia, monkeypatch):
    monkeypatch.setattr(cards, "is_nvidia", lambda _: is_nvidia)
    card.method, card.seconds, layer = Method.CHOSEN, {"host": 9, "flash": 1}, Layer()
    layer.gain = 3.0  # which exact attention would not give
    assert card.ways_of_a_step(layer) == ["host"] * 2 and card.raced == {"host"}


def test_upcast_attention_gives_the_fused_kernel_the_models_own_precision(card):
    card.upcast, card.seconds = True, {"efficient": 1}
    assert card.ways_of_a_step(dtype=torch.bfloat16) == ["efficient"] * 2 and card.dtype == torch.bfloat16


def attention_on(device):
    graph = record(lambda x: sdpa(x, x, x), [torch.randn(1, 2, 5, 8)])[0]
    return serialise.loads(serialise.dumps(graph).replace('"cpu"', f'"{device}"'))


@pytest.mark.parametrize("device", ["cuda:0", "mps:0", "xpu:0", "privateuseone:0"])
@pytest.mark.parametrize(("method", "way"), [(Method.CHUNKED, UNCAPTURED_HOST), (Method.FUSED, kernels.HOST)])
def test_on_another_makers_device_the_hosts_function_stays(device, method, way, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.2")
    assert attention.choose_ways(attention_on(device), HostAttention("its", method, sdpa), None) == {ANY_SHAPE: way}
    orders = attention.choose_ways(attention_on(device), None, None).values()
    assert [*orders] == ([USUAL_ORDER] if device == "cuda:0" else [])


@pytest.mark.parametrize(
    ("way", "is_captured"), [(UNCAPTURED_HOST, False), (kernels.HOST, True), ("flash", True), (CUDNN_FIRST, True)]
)
def test_a_function_that_looks_at_free_memory_is_never_captured(way, is_captured):
    graph = as_on_a_gpu(attention_on("cpu"), attention={ANY_SHAPE: way})
    assert "attention" not in op_names(graph)
    on_gpu = serialise.loads(serialise.dumps(graph).replace('"cpu"', '"cuda:0"'))
    assert (Program(on_gpu).capture_device is not None) is is_captured


@pytest.mark.parametrize("backend", kernels.FUSED)
def test_this_torch_accepts_the_calls_of_its_fused_kernels(backend):
    if backend == "cudnn" and not hasattr(torch.backends.cuda, "can_use_cudnn_attention"):
        pytest.skip("this torch has no attention by cuDNN")
    q, k = (torch.empty(2, tokens, 8, 40, device="meta").half().transpose(1, 2) for tokens in (64, 77))
    assert kernels.fused_attention(q, k, k, 0.1, backend).shape == q.shape
    if not torch.version.cuda:  # which would ask the driver
        assert kernels.may_try(backend, q, k, k) is (backend != "cudnn")
