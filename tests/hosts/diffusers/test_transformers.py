"""Today's transformers in their real pipelines: compiled, as people load them, and under other caches."""

import contextlib
import copy
import functools
import weakref

import accelerate
import diffusers
import peft
import pytest
import torch
from torch.utils import flop_counter
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import onediff_sd_webui as od
import transformer_pipelines as small
from helpers import counting, error, merge_a_lora, report_of
from onediff_sd_webui.engines.program import Program
from onediff_sd_webui.runtime.executable import Executable
from transformer_pipelines import FAMILIES, draw


def compiled_pair(pipe, **how):
    plain = copy.deepcopy(pipe)
    return od.compile_pipe(pipe, **how), plain


def matches(pipe, plain, arguments, **changes):
    with counting() as moved:
        actual = draw(pipe, arguments, **changes)
    assert error(actual, draw(plain, arguments, **changes)) < 1e-4 and moved.graph_calls > 0
    return moved


class Counter(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if count := flop_counter.flop_registry.get(func.overloadpacket):
            self.total += count(*args, **kwargs or {}, out_val=result)
        elif "scaled_dot_product" in str(func):
            self.total += 4 * args[0].numel() * args[1].shape[-2]
        return result


def operations(work, monkeypatch):
    """Those of the products, convolutions and attention that run outside any graph."""
    counter, run_graph = Counter(), Executable.outputs

    def uncounted(*given):
        with _disable_current_modes():
            return run_graph(*given)

    with monkeypatch.context() as patch:
        patch.setattr("onediff_sd_webui.runtime.router.another_tracer_is_active", lambda: False)
        patch.setattr(Executable, "outputs", uncounted)
        with counter:
            work()
    return counter.total


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_equals_eager_with_nearly_all_its_arithmetic_compiled(family, monkeypatch):
    small.named("FluxControlPipeline")
    pipe, prompt = FAMILIES[family]()
    pipe, plain = compiled_pair(pipe)
    matches(pipe, plain, prompt(10))
    matches(pipe, plain, prompt(10), seed=1)
    assert matches(pipe, plain, prompt(10), seed=2).recordings == 0
    outside, total = (operations(lambda each=each: draw(each, prompt(10)), monkeypatch) for each in (pipe, plain))
    print(f"{family}: {1 - outside / total:.1%} compiled")
    assert outside <= 0.05 * total
    moved = matches(pipe, plain, prompt(13), width=64, output_type="latent")
    assert moved.eager_calls == 0, od.stats().notices[-3:]


@pytest.mark.native
@pytest.mark.parametrize("family", ["flux", "flux2", "wan", "qwen_image", "z_image", "lumina2", "sd3"])
def test_native_has_kernels_for_all_their_norms_and_rotations(family):
    pipe, prompt = FAMILIES[family]()
    pipe, plain = compiled_pair(pipe, backend="native")
    matches(pipe, plain, prompt(10), height=64, output_type="latent")
    regions = pipe.transformer._onediff._regions.values()
    first = next(each for each in regions if each.name.endswith(".0") and each.executables).executables[0]
    names = {op.__name__ for op in first.runner.program.body.ops}
    assert {"joined_norms", "joined_terms"} <= names and report_of(pipe.transformer).engines == {"native"}
    assert not names & {"rms_norm", "rsqrt", "neg", "as_complex", "with_item", "gelu"}


def test_neither_the_build_nor_a_new_length_of_prompt_grows_with_depth(tmp_path):
    costs = []
    for depth in (2, 5):
        pipe, prompt = small.flux(small.flux_transformer(depth, 2 * depth))
        pipe, plain = compiled_pair(pipe, options={"cache_dir": tmp_path / str(depth)})
        moves = [matches(pipe, plain, prompt(length), output_type="latent") for length in (10, 11)]
        costs.append([(moved.compiles, moved.extra_calls, moved.eager_calls) for moved in moves])
    assert costs[0] == costs[1]


def test_a_masks_length_is_followed_through_many_prompts():
    pipe, prompt = small.lumina2()
    pipe, plain = compiled_pair(pipe)
    for length in [*range(4, 15), 4]:
        moved = matches(pipe, plain, prompt(length), output_type="latent")
        assert moved.eager_calls == 0
    assert moved.recordings == 0


def test_wans_two_experts_share_their_graphs():
    small.named("WanAnimatePipeline")
    alone, prompt = small.wan()
    expected = matches(*compiled_pair(alone), prompt(10), output_type="latent").compiles
    pipe, plain = compiled_pair(small.wan(transformer_2=small.wan_transformer(), boundary_ratio=0.5)[0])
    moved = matches(pipe, plain, prompt(10), output_type="latent", num_inference_steps=4)
    assert expected > 0 and (moved.compiles, moved.extra_calls) == (0, 0) and report_of(pipe.transformer_2).engines


def test_text_and_positions_are_worked_on_once_for_each_prompt_and_follow_every_change(monkeypatch):
    pipe, prompt = small.wan()
    pipe, plain = compiled_pair(pipe)
    calls, compute = [], Program.of_the_prompt
    monkeypatch.setattr(Program, "of_the_prompt", lambda *given: (calls.append(1), compute(*given))[1])
    arguments = {**prompt(10), "output_type": "latent", "num_inference_steps": 4}
    matches(pipe, plain, arguments)
    assert len(calls) == 2 * 3  # cond and uncond; the text's embedder and each block
    matches(pipe, plain, arguments, seed=1)
    assert len(calls) == 2 * 3
    arguments["prompt_embeds"].data.neg_()
    matches(pipe, plain, arguments)
    for each in (pipe, plain):
        torch.manual_seed(1)
        merge_a_lora(each.transformer)
    assert matches(pipe, plain, arguments).recordings == 0


# As people load them


def in_gguf(folder):
    """Flux's linear layers, through a real file and diffusers' own reader."""
    gguf = pytest.importorskip("gguf")
    config, transformer = small.named("GGUFQuantizationConfig"), small.flux_transformer()
    writer = gguf.GGUFWriter(folder / "flux.gguf", "flux")
    for position, (name, weight) in enumerate(transformer.state_dict().items()):
        kind = [gguf.GGMLQuantizationType.Q8_0, gguf.GGMLQuantizationType.Q4_0][position % 4 // 2]
        if weight.dim() == 2 and weight.shape[1] % 32 == 0:
            writer.add_tensor(name, gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, weight.numpy())
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    transformer.save_config(folder)
    how = {"config": str(folder), "quantization_config": config(compute_dtype=torch.float32)}
    return diffusers.FluxTransformer2DModel.from_single_file(str(folder / "flux.gguf"), **how)


def in_fp8(_folder):
    small.named("FluxControlPipeline")
    transformer = small.flux_transformer()
    transformer.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    return transformer


def offloaded(kind, folder, to_disk=True):
    """To disk, where a weight that is used while it is away holds garbage."""
    small.named("FluxControlPipeline")
    transformer, cpu = small.flux_transformer(2, 2), torch.device("cpu")
    transformer.enable_group_offload(
        cpu, cpu, kind, num_blocks_per_group=2, offload_to_disk_path=str(folder) if to_disk else None
    )
    return transformer


LOADINGS = {
    "gguf": in_gguf,
    "fp8": in_fp8,
    "groups": functools.partial(offloaded, "block_level"),
    "groups in memory": functools.partial(offloaded, "block_level", to_disk=False),
    "layers": functools.partial(offloaded, "leaf_level"),
    "accelerate": lambda _folder: small.flux_transformer(),
}


def loaded_pair(loading, folder):
    pipes = []
    for name in ("ours", "plain"):
        torch.manual_seed(0)
        (folder / name).mkdir()
        pipe, prompt = small.flux(LOADINGS[loading](folder / name))
        if loading == "accelerate":
            for model in (pipe.transformer, pipe.vae):
                accelerate.cpu_offload(model, torch.device("cpu"))
        pipes.append(pipe)
    return od.compile_pipe(pipes[0]), pipes[1], {**prompt(10), "output_type": "latent"}


def add_a_lora(pipe, name, rank):
    torch.manual_seed(rank)
    state = {}
    for path, layer in small.flux_transformer().named_modules():
        if path.endswith(("to_q", "to_v")):
            state[f"transformer.{path}.lora_A.weight"] = torch.randn(rank, layer.in_features) / 9
            state[f"transformer.{path}.lora_B.weight"] = torch.randn(layer.out_features, rank) / 3
    pipe.load_lora_weights(state, adapter_name=name)


@pytest.mark.parametrize("loading", LOADINGS)
def test_however_it_is_loaded_it_gives_eagers_result(loading, tmp_path):
    pipe, plain, arguments = loaded_pair(loading, tmp_path)
    assert matches(pipe, plain, arguments).eager_calls == 0, od.stats().notices[-3:]
    moved = matches(pipe, plain, arguments, seed=1)
    assert (moved.recordings, moved.eager_calls) == (0, 0)
    memory = pipe.transformer._onediff.memory
    assert memory.derived.bytes_held == memory.merged_bytes == 0


@pytest.mark.parametrize("loading", ["gguf", "groups in memory"])
def test_loras_on_packed_layers_swap_with_no_compile_and_no_copy(loading, tmp_path):
    pipe, plain, arguments = loaded_pair(loading, tmp_path)
    before = draw(pipe, arguments)
    for name, rank in (("first", 2), ("second", 4)):
        for each in (pipe, plain):
            add_a_lora(each, name, rank)
        compiles = matches(pipe, plain, arguments).compiles
        # The first LoRA of an offloaded block cuts its graph at other layers.
        assert compiles == 0 or (loading, name) == ("groups in memory", "first")
        assert error(draw(pipe, arguments), before) > 1e-2
    moves = [matches(pipe, plain, arguments, joint_attention_kwargs={"scale": each}) for each in (0.5, 0.5, 0.25)]
    assert moves[-1].compiles == 0
    assert pipe.transformer._onediff.memory.merged_bytes == 0


def test_loras_on_plain_blocks_swap_with_no_compile():
    pipe, prompt = small.flux()
    (pipe, plain), arguments = compiled_pair(pipe), {**prompt(10), "output_type": "latent"}
    before = draw(pipe, arguments)
    for each in (pipe, plain):
        add_a_lora(each, "first", 2)
    assert matches(pipe, plain, arguments).compiles == 0 and error(draw(pipe, arguments), before) > 1e-2
    moves = [matches(pipe, plain, arguments, joint_attention_kwargs={"scale": each}) for each in (0.5, 1.0, 0.25)]
    assert [moved.compiles for moved in moves[1:]] == [0, 0]
    assert any(isinstance(each, peft.tuners.lora.Linear) for each in pipe.transformer.modules())


def test_each_weight_is_unpacked_once_for_each_call_and_only_one_lives_at_a_time(tmp_path, monkeypatch):
    pipe, plain, arguments = loaded_pair("gguf", tmp_path)
    from diffusers.quantizers.gguf import utils

    unpacked, unpack = [], utils.dequantize_gguf_tensor

    def watched(tensor):
        weight = unpack(tensor)
        assert all(each() is None for each in unpacked)
        unpacked.extend([weakref.ref(weight)] * (weight is not tensor))
        return weight

    monkeypatch.setattr(utils, "dequantize_gguf_tensor", watched)
    counts = []
    for each in (plain, pipe, pipe):
        draw(each, arguments)
        counts.append(len(unpacked))
        unpacked.clear()
    assert counts[0] == counts[2] > 0
    assert counts[0] < counts[1] <= 1.5 * counts[0]  # the first of the two steps is also recorded


# Under other caches


@contextlib.contextmanager
def diffusers_cache(name, config, pipe):
    pipe.transformer.enable_cache(small.named(name)(**config))
    yield


@contextlib.contextmanager
def cache_dit(pipe):
    library = pytest.importorskip("cache_dit")
    config = library.DBCacheConfig(Fn_compute_blocks=1, residual_diff_threshold=0.9, max_warmup_steps=2)
    library.enable_cache(pipe, cache_config=config)
    try:
        yield
    finally:
        library.disable_cache(pipe)  # it patches the pipeline's class


CACHES = {
    "first block": functools.partial(diffusers_cache, "FirstBlockCacheConfig", {"threshold": 0.9}),
    "TaylorSeer": functools.partial(diffusers_cache, "TaylorSeerCacheConfig", {"taylor_factors_dtype": torch.float}),
    "cache-dit": cache_dit,
}


@pytest.mark.parametrize("comes_first", [False, True])
@pytest.mark.parametrize("cache", CACHES)
def test_other_caches_skip_what_they_would_without_us(cache, comes_first):
    pipe, prompt = small.flux(small.flux_transformer(2, 2))
    plain, arguments = copy.deepcopy(pipe), {**prompt(10), "output_type": "latent", "num_inference_steps": 8}
    exact = draw(plain, arguments)
    with CACHES[cache](plain):
        expected = draw(plain, arguments)
    with CACHES[cache](pipe if comes_first else od.compile_pipe(pipe)):
        pipe = od.compile_pipe(pipe) if comes_first else pipe
        for _ in range(3):
            with counting() as moved:
                assert error(draw(pipe, arguments), expected) < 1e-4 < error(expected, exact)
    assert moved.graph_calls >= 8 and moved.compiles == 0


def test_restore_leaves_the_hooks_as_they_were(tmp_path):
    pipe, plain, arguments = loaded_pair("groups", tmp_path)
    draw(pipe, arguments)
    with counting() as moved:
        assert torch.equal(draw(od.restore(pipe), arguments), draw(plain, arguments))
    link = pipe.transformer.transformer_blocks[0]._diffusers_hook._fn_refs[0]
    assert moved.graph_calls == 0 and link.forward.__func__ is type(pipe.transformer.transformer_blocks[0]).forward


# Beside torch.compile


def test_blocks_that_torch_compile_runs_are_left_to_it(caplog):
    small.named("WanAnimatePipeline")
    pipe, prompt = small.flux()
    (pipe, plain), arguments = compiled_pair(pipe), {**prompt(10), "output_type": "latent"}
    with_blocks = matches(pipe, plain, arguments).graph_calls
    pipe.transformer.compile_repeated_blocks(backend="eager", fullgraph=True)
    moved = matches(pipe, plain, arguments)
    assert (moved.graph_calls, moved.eager_calls) == (with_blocks - 2 * 3, 0)  # two steps of three blocks
    assert caplog.text.count("torch.compile runs it") == 1


def test_only_the_attention_is_left_out_for_flex_attention(caplog):
    small.named("WanAnimatePipeline")
    pipe, prompt = small.flux()
    (pipe, plain), arguments = compiled_pair(pipe), {**prompt(10), "output_type": "latent"}
    with diffusers.attention_backend("flex"):
        assert matches(pipe, plain, arguments).eager_calls == 0
    assert {name.rpartition(".")[2] for name in report_of(pipe.transformer).breaks} == {"attn"}
    assert caplog.text.count("flex_attention, which") == 1
