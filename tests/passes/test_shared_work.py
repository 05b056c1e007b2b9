"""Work that is shared between cond and uncond, or between steps, must never outlive the equality that allowed it."""

import random

import pytest
import torch
from torch.nn import functional

import onediff_sd_webui as od
from helpers import (
    by_engine,
    by_graph,
    counting,
    diffusers_unet,
    error,
    merge_a_lora,
    op_names,
    record,
    run_graph,
    seed_parameters,
    unet_inputs,
)
from onediff_sd_webui import passes
from onediff_sd_webui.graph import ops
from onediff_sd_webui.kernels import halves, projections
from onediff_sd_webui.kernels.projections import text_projections
from onediff_sd_webui.samples.full_size import Part
from onediff_sd_webui.weights import derived, equality
from onediff_sd_webui.weights.derived import DerivedWeights, Wanted


def guided(batch=1, size=16):
    latents, timestep, _ = unet_inputs(size, size, batch)
    return latents.repeat(2, 1, 1, 1), timestep.repeat(2), torch.randn(2 * batch, 77, 48)


class TwoAttentions(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(4, 48, 3, padding=1)

    def forward(self, latents, timestep, text):
        image = functional.group_norm(self.conv(latents) + timestep.sin()[:, None, None, None], 4)
        x = image.flatten(2).mT[:, None]
        x = functional.silu(x + functional.scaled_dot_product_attention(x, x, x))
        return functional.silu(x + functional.scaled_dot_product_attention(x, text[:, None], text[:, None]))


def spy(monkeypatch, op, note):
    seen, real = [], op.function
    monkeypatch.setattr(op, "function", lambda *args: seen.append(note(*args)) or real(*args))
    return seen


@pytest.mark.parametrize("first_is_guided", [True, False])
def test_halves_are_shared_exactly_when_they_are_equal(first_is_guided, monkeypatch):
    unet = diffusers_unet()
    compiled = od.compile(unet.forward, backend="replay")
    by_graph(compiled, *(guided(2) if first_is_guided else unet_inputs(16, 16, 4)))
    batches = spy(monkeypatch, ops.attention, lambda q, *_: len(q))
    with counting() as moved:
        for spoiled in (None, 0, None, 1):
            inputs = guided(2)
            if spoiled is not None:
                inputs[spoiled].view(-1)[-1] += 50
            batches.clear()
            assert error(by_graph(compiled, *inputs).sample, unet(*inputs).sample) < 2e-5
            assert batches == [2 if spoiled is None else 4] + [4] * (len(batches) - 1)
    assert moved.recordings == 0


@pytest.mark.parametrize(
    "engine", ["replay", *(pytest.param(n, marks=getattr(pytest.mark, n)) for n in ("native", "inductor"))]
)
def test_the_first_call_gives_the_bits_of_later_ones_either_way(engine):
    unet = TwoAttentions().eval()
    for inputs in (guided(), unet_inputs(16, 16)):
        compiled = od.compile(unet.forward, backend=engine, options={"wait": True})
        first, later = (by_engine(engine, compiled, *inputs) for _ in range(2))
        whole_way, half_way = (
            [op.name for op in way.ops] for way in compiled.executables[0].runner.program.ways.values()
        )
        assert "first_half" not in whole_way
        assert sum("attention" in name for name in half_way) == 2
        assert torch.equal(first, later)
        assert error(first, unet(*inputs)) < 2e-5


def test_one_timestep_for_the_whole_batch_is_shared_too():
    unet, (latents, _, text) = diffusers_unet(), guided()
    compiled = od.compile(unet.forward, backend="replay")
    for timestep in torch.tensor([900, 5]):
        assert error(by_graph(compiled, latents, timestep, text).sample, unet(latents, timestep, text).sample) < 2e-5
    assert compiled.executables[0].runner.program.halved_inputs == [0]


def test_sdxl_shares_nothing_since_its_first_block_reads_the_pooled_text():
    part = Part("sdxl", narrow=True).to_empty(device="cpu")
    compiled = od.compile(seed_parameters(part).model, backend="replay")
    by_graph(part, *part.inputs(64, 0))
    (executable,) = compiled._onediff.executables(whole=True)
    assert (executable.runner.program.halved_inputs, len(executable.runner.program.derived)) == ([], 1)


STEPS = [
    lambda x, w: x.sin() * 2,
    lambda x, w: x + w[0],
    lambda x, w: functional.linear(x, w[0, 0]),
    lambda x, w: functional.layer_norm(x, x.shape[1:]),
    lambda x, w: x.transpose(1, 3),
    lambda x, w: torch.cat([x, -x], 2)[:, :, 1:5],
    lambda x, w: x.reshape(2, -1).cos().reshape(x.shape),
    # These tell the images apart, or mix them.
    lambda x, w: x + w,
    lambda x, w: x.transpose(0, 1),
    lambda x, w: x + x.flip(0).cumsum(0),
    lambda x, w: functional.layer_norm(x, x.shape),
    lambda x, w: torch.cat([x, -x])[1:5],
    lambda x, w: x + x.flatten()[:4],
    lambda x, w: x[[1, 0, 0, 0]],
    lambda x, w: functional.linear(x, x[1, 0]),
]


def test_no_op_that_tells_the_images_apart_is_shared():
    shared = 0
    for seed in range(120):
        steps, weight = random.Random(seed).choices(STEPS, k=2), torch.randn(4, 4, 4, 4)

        def function(x, text, steps=steps, weight=weight):
            x = functional.scaled_dot_product_attention(x, x, x)
            for step in steps:
                x = step(x, weight)
            return functional.scaled_dot_product_attention(x, text, text)

        inputs = [torch.randn(2, 4, 4, 4).repeat(2, 1, 1, 1), torch.randn(4, 4, 4, 4)]
        graph, weights, expected = record(function, inputs, [weight])
        passes.share_halves(graph)
        shared += op_names(graph).count("first_half") > 0
        assert error(run_graph(graph, inputs, weights), expected) < 1e-5
    assert shared == 120


def test_a_half_that_differs_from_the_whole_rejects_the_graph_even_if_it_is_not_taken(monkeypatch, caplog):
    monkeypatch.setattr(halves, "first_half", lambda x: 2 * x[: len(x) // 2])
    unet, inputs = diffusers_unet(), unet_inputs(16, 16)
    with counting() as moved:
        od.compile(unet.forward, backend="replay")(*inputs)
    assert (moved.graph_calls, moved.eager_calls) == (0, 1)
    assert "half of its batch gave another result" in caplog.text


@pytest.fixture
def prompts(monkeypatch):
    """A compiled UNet, a step that checks it against eager, and the text of each projection that was made."""
    unet, projected = diffusers_unet(), spy(monkeypatch, projections.text_projections, lambda text, *_: text)
    compiled = od.compile(unet.forward, backend="replay")

    def step(text):
        latents, timestep, _ = unet_inputs(8, 8, len(text))
        assert error(by_graph(compiled, latents, timestep, text).sample, unet(latents, timestep, text).sample) < 2e-5

    return unet, compiled, step, projected


def test_the_text_is_projected_again_only_when_it_or_a_weight_has_changed(prompts):
    (unet, _, step, projected), text = prompts, torch.randn(2, 77, 48)
    for change, total in [
        (lambda: None, 1),
        (lambda: None, 1),
        (lambda: text.data[1, 76, 47].add_(30), 2),
        (lambda: merge_a_lora(unet), 3),
        (lambda: unet.mid_block.attentions[0].transformer_blocks[0].attn2.to_v.weight[3, 9].add_(5), 4),
        (lambda: None, 4),
    ]:
        change()
        step(text)
        step(text.clone())
        assert len(projected) == total


def test_two_texts_that_were_equal_once_do_not_share_their_projections():
    to_k, to_v = (torch.nn.Linear(8, 8, bias=False) for _ in range(2))

    def guided_by(x, *texts):
        return torch.cat([functional.scaled_dot_product_attention(x, to_k(text), to_v(text)) for text in texts])

    compiled, x = od.compile(guided_by), torch.randn(1, 5, 8)
    by_graph(compiled, x, torch.ones(1, 3, 8), torch.ones(1, 3, 8))
    texts = torch.randn(2, 1, 3, 8)
    assert error(by_graph(compiled, x, *texts), guided_by(x, *texts)) < 1e-5
    assert len(compiled.job.memory.derived._entries) == 2


def test_prompts_of_two_lengths_take_turns_and_keep_their_addresses(prompts):
    _, compiled, step, projected = prompts
    texts = [torch.randn(1, tokens, 48) for tokens in (77, 154)]
    for text in texts * 3:
        step(text)
    assert len(projected) == 2
    addresses = {entry.value.data_ptr() for entry in compiled.job.memory.derived._entries.values()}
    with torch.inference_mode():
        step(-texts[0])
    step(-texts[1])
    assert {entry.value.data_ptr() for entry in compiled.job.memory.derived._entries.values()} == addresses


def test_old_prompts_make_way_and_a_huge_one_is_not_kept(prompts, monkeypatch):
    _, compiled, step, projected = prompts
    step(torch.randn(1, 100, 48))
    budget = 2.5 * compiled.job.memory.derived.bytes_held
    monkeypatch.setattr(derived, "SMALLEST_BUDGET", 0)
    monkeypatch.setattr(derived, "SHARE_FOR_PROMPTS", budget / compiled.job.memory.derived.model_bytes)
    for tokens in (101, 102, 103, 200):
        step(torch.randn(1, tokens, 48))
        assert 0 < compiled.job.memory.derived.bytes_held <= budget
    assert [text.shape[1] for text in projected] == [100, 101, 102, 103]


def test_all_of_a_steps_comparisons_share_one_read(monkeypatch):
    monkeypatch.setattr(equality, "reads_are_free", lambda _: False)
    unet, (latents, timestep, text) = diffusers_unet(), guided(size=32)
    compiled = od.compile(unet.forward, backend="replay")
    by_graph(compiled, latents, timestep, text)
    reads = []
    for owner, name in [(torch, "equal"), *((torch.Tensor, each) for each in ("tolist", "item", "__bool__"))]:
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, real=real, name=name: reads.append(name) or real(*args))
    for change in (lambda: None, text.neg_, lambda: merge_a_lora(unet), latents[0].neg_):
        change()
        reads.clear()
        (actual,) = compiled.executables[0](compiled.job, [latents, timestep, text], compiled.router.guards.check())
        assert reads == ["tolist"]
        assert error(actual, unet(latents, timestep, text).sample) < 2e-5


@pytest.mark.parametrize(("version", "is_kept"), [(1, True), (None, False)])
def test_on_a_gpu_a_steps_blocks_compare_their_text_once_or_do_without_its_values(version, is_kept, monkeypatch):
    monkeypatch.setattr(equality, "reads_are_free", lambda _: False)
    reads, tolist = [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda flags: reads.append(flags) or tolist(flags))
    kept, weights, text = DerivedWeights(), list(torch.randn(5, 8, 8)), torch.randn(1, 7, 8)
    for change in (torch.clone, torch.clone, torch.neg, torch.Tensor.neg_):
        text = change(text)
        reads.clear()
        for weight in weights:
            (value,), _ = kept.fetch([Wanted(text_projections, {0: text}, [weight], 224)], version, [], is_part=True)
            assert torch.equal(value, text_projections(text, weight)) if is_kept else value is None
        assert len(reads) <= is_kept
