"""The passes and kernels for the work between a transformer's matmuls."""

import functools
import random

import pytest
import torch
from torch.nn import functional

from helpers import error, op_names, record, rewritten, run_graph
from onediff_sd_webui import passes
from onediff_sd_webui.cache.graphs import Graphs
from onediff_sd_webui.engines.registry import ENGINES
from onediff_sd_webui.kernels.declared.tokens import joined_norms, joined_terms
from onediff_sd_webui.passes.tokens import use_token_kernels
from token_samples import in_double, random_parts


def fuse(graph):
    passes.simplify(graph)
    use_token_kernels(graph)


def swapped(x, table):
    even, odd = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return x * table.cos() + torch.stack([-odd, even], -1).flatten(3) * table.sin()


def in_turns(x, table, other=1):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin, out = table[..., 0::2], table[..., 1::2], torch.empty_like(x)
    out[..., 0::2] = even * cos - odd * sin
    out[..., 1::2] = even * sin + odd * cos if other == 1 else odd * cos - even * sin
    return out


def as_numbers(x, table):
    turns = torch.view_as_complex(table.unflatten(-1, (-1, 2)))
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns).flatten(3)


def by_columns(x, table):
    matrices, pairs = torch.cat([table, -table.flip(-1)], -1).unflatten(-1, (-1, 2, 2)), x.unflatten(-1, (-1, 1, 2))
    return (matrices[..., 0] * pairs[..., 0] + matrices[..., 1] * pairs[..., 1]).reshape(x.shape)


def by_halves(x, table):
    first, second = x.chunk(2, -1)
    return x * table.cos() + torch.cat([-second, first], -1) * table.sin()


def of_another(x, table):
    even, odd = x.transpose(0, 1).reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return x * table.cos() + torch.stack([-odd, even], -1).flatten(3) * table.sin()


def the_other_way(x, table):
    even, odd = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return x * table.cos() + torch.stack([-even, odd], -1).flatten(3) * table.sin()


def rms(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def inputs():
    return torch.randn(2, 9, 3, 16), torch.randn(1, 9, 1, 16)


@pytest.mark.parametrize("rotate", [swapped, as_numbers, by_columns])
def test_a_rotation_takes_in_the_norms_and_their_join(rotate):
    def work(x, table):
        return rotate(torch.cat([rms(x[:, :4]) * table[0, 0, 0], rms(x[:, 4:])], 1), table)

    names = rewritten(fuse, work, inputs())
    assert names.count("joined_norms") == 1 and not {"mul", "rsqrt", "add"} & set(names)


@pytest.mark.skipif(torch.__version__ < "2.3", reason="it shows simple indexing only as views")
def test_a_rotation_that_is_written_in_turns():
    assert "with_item" not in rewritten(fuse, in_turns, inputs())


@pytest.mark.parametrize("other", [by_halves, of_another, the_other_way, functools.partial(in_turns, other=-1)])
def test_what_only_looks_like_a_rotation_stays(other):
    assert "joined_norms" not in rewritten(fuse, other, inputs())


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (lambda x, v: functional.layer_norm(x, (16,)) * (1 + v) + v, ["joined_norms"]),
        (lambda x, v: torch.addcmul(v, functional.layer_norm(x, (16,)), 1 + v), ["joined_norms"]),
        (lambda x, v: x + v * (rms(x) * v), ["joined_norms"]),
        (lambda x, v: (rms(x) + v) * v + v + v, ["joined_norms", "add"]),
        (lambda x, v: x + v * x.sin(), ["sin", "joined_terms"]),
        (lambda x, v: functional.silu(x) * x.sin(), ["sin", "joined_terms"]),
        (lambda x, v: torch.cat([x, functional.gelu(x, approximate="tanh")], 3), ["joined_terms"]),
        (lambda x, v: x * torch.rsqrt(x.pow(2).mean(-2, keepdim=True) + 1e-6), ["pow", "mean", "add", "rsqrt", "mul"]),
    ],
)
def test_norms_gates_and_activations(work, expected):
    assert rewritten(fuse, work, inputs()) == expected


@pytest.mark.skipif(not hasattr(functional, "rms_norm"), reason="this torch lacks it")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_an_rms_norm_without_eps_gets_torchs_own(dtype):
    def work(x):
        return functional.rms_norm(x / 3000, (16,))  # so small that eps counts

    x, limit = torch.randn(2, 9, 16).to(dtype), 4 * torch.finfo(dtype).eps
    assert rewritten(fuse, work, [x], [], limit) == ["div", "joined_norms"]


def test_a_result_is_copied_wherever_another_could_share_its_memory():
    def work(x):
        y = x * 2
        return torch.cat([y.clone(), y.clone()])[:1], y.clone(), y.clone(), x.clone(), torch.ones(3) * 2

    for position, is_own in enumerate([False, True, True, False, True]):
        graph, *_ = record(lambda x, position=position: work(x)[position], [x := torch.randn(4, 3)])
        passes.rewrite(graph, is_block=True)
        assert ("own_result" in op_names(graph)) == is_own
        expected = run_graph(graph, [x], []).clone()
        assert torch.equal(expected, work(x)[position])


@pytest.mark.native
def test_the_cpp_kernels_on_any_rows(cache_dir):
    assert ENGINES["native"].load_kernels(Graphs(cache_dir), torch.device("cpu")) is None
    chance = random.Random(0)
    for _ in range(40):
        norms, terms = random_parts(chance, torch.float32)
        assert error(joined_norms.on_its_code(*norms), joined_norms.reference(*in_double(*norms))) < 2e-6
        assert error(joined_terms.on_its_code(*terms), joined_terms.reference(*in_double(*terms))) < 2e-6
