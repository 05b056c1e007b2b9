"""The GPU's passes where there is no GPU: their values on a CPU, and their shapes and dtypes on fake CUDA tensors."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional

from helpers import (
    as_on_a_gpu,
    diffusers_unet,
    error,
    ldm_unet,
    op_names,
    record,
    recorded_unet,
    rewritten,
    run_graph,
)
from onediff_sd_webui import passes
from onediff_sd_webui.engines.native.gpu_pass import use_cuda_kernels
from onediff_sd_webui.engines.program import Program
from onediff_sd_webui.graph import serialise
from onediff_sd_webui.graph.nodes import Spec, placeholders, spec
from onediff_sd_webui.kernels import projections, upsampling
from onediff_sd_webui.samples.full_size import Part
from onediff_sd_webui.weights.derived import DerivedWeights, Wanted

HALF_LIMITS = {torch.bfloat16: 2e-2, torch.float16: 2e-3}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("shape", "has_bias"), [((2, 6, 32, 32), True), ((1, 3, 27, 41), False), ((1100, 2, 1, 1), True)]
)
def test_upsampling_is_folded(shape, has_bias, layout):
    x, weight = torch.randn(shape).contiguous(memory_format=layout), torch.randn(5, shape[1], 3, 3)
    bias = torch.randn(5) if has_bias else None

    def function(x):
        return functional.conv2d(functional.interpolate(x, scale_factor=2.0), weight, bias, padding=1)

    assert rewritten(passes.fold_upsampling, function, [x], [weight, bias]) == ["folded_filters", "upsampled_conv"]
    kept = upsampling.upsampled_conv(x, weight, upsampling.folded_filters(weight), bias)
    assert torch.equal(upsampling.upsampled_conv(x, weight, None, bias), kept)


@pytest.mark.parametrize("fits", [True, False])
def test_layers_with_one_input_become_one_matmul(fits, monkeypatch):
    weights, biases = [torch.randn(rows, 8) for rows in (8, 8, 8, 3, 5, 8, 8)], [torch.randn(3), torch.randn(5)]
    if not fits:
        monkeypatch.setattr(projections.stacked_weights, "function", lambda *_: None)

    def function(x):
        q, k, v = (functional.linear(x, weight) for weight in weights[:3])
        others = [functional.linear(x, *pair) for pair in zip(weights[3:5], biases, strict=True)]
        return torch.cat([k, v, *others, functional.linear(q, weights[5]), functional.linear(q, weights[6])], -1)

    names = rewritten(passes.merge_projections, function, [torch.randn(2, 7, 8)], [*weights, *biases])
    assert (names.count("merged_linear"), names.count("linear")) == (3, 0)


@pytest.mark.parametrize(
    ("shape", "alpha", "joined"),
    [
        ((2, 4, 5, 5), 1, True),
        ((2, 4, 1, 1), 1, True),
        ((5,), 1, True),
        ((2, 4, 5, 5), 2, False),
        ((3, 2, 4, 5, 5), 1, False),
    ],
)
def test_a_bias_joins_the_sum_after_it(shape, alpha, joined):
    weight, bias = torch.randn(4, 4, 1, 1), torch.randn(4)

    def function(x, other):
        convolved = functional.conv2d(x, weight, bias)
        return other + convolved if alpha == 1 else torch.add(other, convolved, alpha=alpha)

    names = rewritten(
        passes.join_bias_and_residual, function, [torch.randn(2, 4, 5, 5), torch.randn(shape)], [weight, bias]
    )
    assert names == ["conv2d", "add_biased" if joined else "add"]


@pytest.mark.parametrize(
    ("function", "remaining"),
    [
        (lambda x, w: functional.group_norm(x.float(), 2, w.float(), w.float()).to(x), ["wide_group_norm"]),
        (
            lambda x, w: functional.group_norm(x.float(), 2).flatten(2).mT.to(x),
            ["wide_group_norm", "reshape", "permute"],
        ),
        (lambda x, w: functional.silu(functional.group_norm(x.float(), 2)).to(x), ["wide_group_norm", "silu"]),
        (lambda x, w: functional.layer_norm(x.float(), (8,), w.float()).to(x), ["layer_norm"]),
        (lambda x, w: functional.interpolate(x.float(), scale_factor=2).to(x), ["interpolate"]),
        (lambda x, w: functional.layer_norm(x.float(), (8,)).sin().to(x), ["cast", "layer_norm", "sin", "cast"]),
        (lambda x, w: functional.layer_norm(x.float() + 99, (8,)).to(x), ["cast", "add", "layer_norm", "cast"]),
    ],
)
def test_a_norm_is_narrowed_only_between_two_casts(function, remaining):
    x, weight = torch.randn(2, 8, 8, 8).bfloat16(), torch.randn(8).bfloat16()
    assert rewritten(passes.narrow_norms, lambda x: function(x, weight), [x], [weight], 1e-2) == remaining


def test_sdxls_projections_are_merged_only_as_far_as_the_budget_goes():
    part = Part("sdxl").half()
    graph, weights, _ = record(part, [each.to("meta").half() for each in part.inputs(1024, 0)], list(part.parameters()))
    program = Program(as_on_a_gpu(serialise.loads(serialise.dumps(graph).replace('"meta"', '"cpu"'))))
    kept = [each for each in program.derived if not each.inputs]
    assert 0.07 < sum(each.bytes for each in kept) / sum(weight.nbytes for weight in weights) <= 0.075
    assert [each.op.name for each in kept].count("folded_filters") == 2 and max(
        len(each.weights) for each in kept
    ) == 17


def test_forges_spelling_of_silu_is_recognised():
    x = torch.randn(9)
    assert rewritten(passes.spell_silu, lambda x: x * torch.sigmoid(x), [x]) == ["silu"]
    assert rewritten(passes.spell_silu, lambda x: x * torch.sigmoid(-x), [x]) == ["neg", "sigmoid", "mul"]


@pytest.mark.parametrize("make", [diffusers_unet, ldm_unet])
@pytest.mark.parametrize("dtype", HALF_LIMITS)
def test_in_half_precision_a_unet_errs_little_more_than_eager(make, dtype, monkeypatch):
    monkeypatch.setattr(passes.projections, "SHARE_ON_A_GPU", 1)
    graph, inputs, weights, eager, exact = recorded_unet(make, dtype)
    graph = as_on_a_gpu(graph)
    expected = {"merged_linear", "upsampled_conv", "add_biased"}
    if make is diffusers_unet:  # ldm's own attention is a plain softmax, which no WebUI uses
        expected |= {"text_projection", "either"}
    assert expected <= set(op_names(graph))
    assert all(spec(node).dtype == dtype for node in graph.nodes if "group_norm" in getattr(node.target, "name", ""))
    assert error(run_graph(graph, inputs, weights), exact) < 1.5 * error(eager, exact)


def gpu_program(**how):
    graph = recorded_unet(diffusers_unet, torch.bfloat16)[0]
    graph = serialise.loads(serialise.dumps(graph).replace('"cpu"', '"cuda:0"'))
    passes.rewrite(graph, **how)
    return serialise.loads(serialise.dumps(graph))


def moved_to_meta(x):
    return torch.empty(x.shape, dtype=x.dtype, device="meta") if torch.is_tensor(x) else x


@pytest.mark.skipif(
    torch.version.cuda is not None and not torch.cuda.is_available(),
    reason="a CUDA build asks the driver even for fakes",
)
@pytest.mark.skipif(not torch.version.cuda and torch.__version__ < "2.2", reason="this torch cannot fake a GPU")
def test_on_fake_cuda_tensors_each_node_yields_what_it_declares_and_the_step_is_one_capture():
    graph = gpu_program()
    program, checked = Program(graph), []
    assert program.capture_device == torch.device("cuda", 0)
    assert not any(op.name == "halves_are_equal" for way in program.ways.values() for op in way.ops)
    with FakeTensorMode():
        values = {
            node: torch.empty(spec(node).shape, dtype=spec(node).dtype, device="cuda:0") for node in placeholders(graph)
        }
        for node in (node for node in graph.nodes if node.op == "call_function"):
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.target.name == "halves_are_equal":
                values[node] = True
            elif node.target.name in ("first_half", "text_projection", "result") or node.target.__name__ == "getitem":
                # Indexing and copying set the current device, which takes a real one.
                on_meta = torch.fx.node.map_aggregate(args, moved_to_meta)
                result = node.target(*on_meta)
                values[node] = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device="cuda:0")
            else:
                values[node] = node.target(*(*args[:2], None) if node.target.name == "either" else args, **kwargs)
            if node.meta["spec"]:
                checked.append(Spec.of(values[node]) == spec(node))
    assert len(checked) > 200
    assert all(checked)


def test_a_block_on_a_gpu_derives_only_the_texts_values():
    assert {each.op for each in Program(gpu_program(is_block=True)).derived} == {projections.text_projections}


def test_on_a_gpu_derived_values_stay_under_a_tenth_of_the_model():
    kept, weights = DerivedWeights(), [torch.empty(64, 64, device="meta") for _ in range(400)]
    kept.fit_to(weights)
    wanted = [Wanted(projections.stacked_weights, {}, weights[i : i + 2], 2 * 64 * 64 * 4) for i in range(0, 400, 2)]
    texts = [torch.empty(tokens, 64, device="meta") for tokens in range(90, 100)]
    wanted += [Wanted(projections.text_projections, {0: text}, weights[:2], len(text) * 128 * 4) for text in texts]
    values, _ = kept.fetch(wanted, 0, [])
    assert values[0] is not None and values[-1] is not None
    assert 0.09 < kept.bytes_held / kept.model_bytes < 0.1


def test_a_gelu_with_nothing_to_fuse_stays_on_torch():
    def ops_for(function):
        graph, *_ = record(lambda x: function(functional.gelu(x, approximate="tanh"), x), [torch.randn(2, 9, 16)])
        return op_names(as_on_a_gpu(graph, of_engine=[use_cuda_kernels]))[:-1]

    assert ops_for(lambda y, _: y) == ["gelu"]
    assert ops_for(lambda y, x: torch.cat([x, y], -1)) == ["joined_terms"]
