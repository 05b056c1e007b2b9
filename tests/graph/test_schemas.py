"""Ops that come from torch's own tags, and those that must not."""

import contextlib
import copy
import json

import pytest
import torch
from torch.nn import functional

import onediff_sd_webui as od
from helpers import by_graph, diffusers_unet, error, report_of, unet_inputs
from onediff_sd_webui.graph import schemas, serialise
from onediff_sd_webui.graph.ops import _OWNERS, OPS, Kind

UNLISTED = {
    "atan2": lambda x: torch.atan2(x, x.cos()),
    "erfinv": lambda x: x.tanh().mul(0.9).erfinv(),
    "expm1_": lambda x: x.clone().expm1_(),
    "hardtanh": functional.hardtanh,
    "special": torch.special.i0e,
    "max over an axis": lambda x: x.max(1).values,
    "any": lambda x: (x > 0).any(1) * 2.0,
    "argmin": lambda x: x.argmin(1) + 1.0,
}


@pytest.mark.parametrize("name", UNLISTED)
def test_a_tagged_op_needs_no_entry(name):
    compiled = od.compile(UNLISTED[name])
    for _ in range(2):
        x = torch.randn(4, 8)
        assert torch.equal(by_graph(compiled, x), UNLISTED[name](x))
    assert not report_of(compiled).breaks


@pytest.mark.parametrize(
    "op", [lambda x: x.cummax(1).values, torch.linalg.inv, lambda x: functional.glu(x), torch.unique]
)
def test_any_other_op_is_a_graph_break(op, caplog):
    def around(x):
        return op(x.sin() * 2).cos() + 1

    compiled = od.compile(around)
    for _ in range(3):
        x = torch.randn(8, 8)
        assert torch.equal(by_graph(compiled, x), around(x))
    assert (len(compiled.executables), "runs outside the graph" in caplog.text) == (2, True)


FORBIDDEN = """torch.from_file torch.save torch.load torch.native_batch_norm torch._native_batch_norm_legit
    torch._reshape_alias Tensor._reshape_alias torch.as_strided Tensor.as_strided torch.empty torch.empty_strided
    Tensor.resize Tensor.resize_ Tensor.set_ Tensor.add_ torch.rand torch.randn torch.native_dropout F.rrelu
    torch.nonzero Tensor.item Tensor.share_memory_ torch.compile torch.hub torch.jit torch.ops os.system
    aten.from_file aten.save torch.__import__ Tensor.__reduce_ex__ torch.manual_seed torch.sym_size"""


@pytest.mark.parametrize("name", FORBIDDEN.split())
def test_a_file_cannot_name_an_impure_op(name):
    with pytest.raises(serialise.MalformedGraph, match="KeyError"):
        serialise.loads(json.dumps([[name, None, ["/etc/passwd"], {}], ["output", None, [[{"node": 0}]], {}]]))


def tagged_ops():
    found = (OPS.find(f"{prefix}.{name}") for prefix, owner in _OWNERS.items() for name in dir(owner))
    return [op for op in found if op and schemas.pure_tags(op.name.replace("special.", "special_").rpartition(".")[2])]


def test_no_tagged_op_takes_a_path_or_writes_or_draws():
    assert len(tagged_ops()) > 200
    called = set()
    for op in tagged_ops():
        for overload in schemas._overloads(op.name.replace("special.", "special_").rpartition(".")[2]):
            assert not {"filename", "path", "generator"} & {each.name for each in overload._schema.arguments}, op
        x = torch.rand(4, 4)
        before, state = x.clone(), torch.get_rng_state()
        for arguments in ((x,), (x, x), (x, x, x), (x, 1)):
            with contextlib.suppress(TypeError, RuntimeError, ValueError, IndexError):
                result = op(*arguments)
                called.add(op)
                if op.kind is Kind.POINTWISE and isinstance(result, torch.Tensor) and op.__name__ != "where":
                    half = op(*(each[:2] if each is x else each for each in arguments))
                    torch.testing.assert_close(half, result[:2], equal_nan=True)
            assert torch.equal(x, before) and torch.equal(torch.get_rng_state(), state), op
    assert len(called) > 150


def classic(unet):
    from diffusers.models.attention_processor import AttnProcessor

    unet.set_attn_processor(AttnProcessor())


@pytest.mark.parametrize(
    "change",
    [classic, lambda unet: unet.set_attention_slice("auto"), lambda unet: unet.enable_freeu(0.9, 0.2, 1.2, 1.4)],
)
def test_sliced_and_classic_attention_and_freeu_are_one_graph(change):
    change(twin := diffusers_unet())
    unet = od.compile(copy.deepcopy(twin))
    for _ in range(2):
        inputs = unet_inputs(16, 16)
        assert error(by_graph(unet, *inputs).sample, twin(*inputs).sample) < 2e-5
    assert not report_of(unet).breaks


def test_a_write_to_a_slice_reaches_the_whole():
    def write(x):
        y = x.clone()
        y[1].add_(1)
        y[:, 2:5][0] = x[0, :3] * 2
        y[..., ::2] *= 3
        return y

    compiled = od.compile(write)
    for _ in range(2):
        x = torch.randn(4, 8)
        assert torch.equal(by_graph(compiled, x), write(x))
