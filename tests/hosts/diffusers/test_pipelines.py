"""`compile_pipe` on diffusers' own pipelines. Each is compared with a copy that was never compiled."""

import copy
import gc
import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch

import onediff_sd_webui as od
import small_pipelines as small
from helpers import counting, error, restart
from onediff_sd_webui.samples import sample_models
from small_pipelines import draw, matches, picture

PARTS = ("text_encoder", "unet", "vae.encoder", "vae.decoder")
REDRAW = {"image": picture(), "strength": 0.7}
INPAINT = {**REDRAW, "mask_image": picture(1).convert("L"), "width": 32, "height": 32}
VIDEO = {"height": 32, "width": 32, "num_frames": 9, "max_sequence_length": 16}


def compiled_parts(pipe):
    models = (model for model in pipe.components.values() if isinstance(model, torch.nn.Module))
    return {part._onediff.name for model in models for part in model.modules() if "_onediff" in vars(part)}


@pytest.mark.parametrize(
    ("make", "kind", "arguments", "calls"),
    [
        (small.sd15, "StableDiffusionPipeline", {}, 6),
        (small.sd15, "StableDiffusionImg2ImgPipeline", REDRAW, 6),
        (small.sd15, "StableDiffusionInpaintPipeline", INPAINT, 7),
        (small.sdxl, "StableDiffusionXLPipeline", {}, 6),
        (small.sdxl, "StableDiffusionXLImg2ImgPipeline", REDRAW, 6),
        (small.sdxl, "StableDiffusionXLInpaintPipeline", INPAINT, 7),
    ],
)
def test_every_model_of_a_pipeline_runs_as_one_graph(make, kind, arguments, calls):
    pipe, plain = small.pair(make(getattr(diffusers, kind)), **arguments)
    first, moved = matches(pipe, plain, **arguments)
    assert moved.graph_calls == calls
    other, moved = matches(pipe, plain, **arguments, prompt="two dogs", seed=1)
    assert moved.recordings == 0 and error(other, first) > 0.05


def test_a_pipeline_from_a_single_file(tmp_path):
    file, config = small.single_file(tmp_path)
    pipe = diffusers.StableDiffusionPipeline.from_single_file(str(file), config=str(config), local_files_only=True)
    matches(*small.pair(pipe))


@pytest.mark.parametrize("units", [1, 2])
def test_controlnet(units):
    nets, several = [small.controlnet() for _ in range(units)], (lambda each: [each] * 2 if units > 1 else each)
    pipe = small.sd15(diffusers.StableDiffusionControlNetPipeline, controlnet=nets if units > 1 else nets[0])
    pipe, plain = small.pair(pipe, image=several(picture()))
    first, moved = matches(pipe, plain, image=several(picture()))
    assert moved.graph_calls == 6 + 3 * units
    other, moved = matches(pipe, plain, image=several(picture(1)))
    weaker, _ = matches(pipe, plain, image=several(picture()), controlnet_conditioning_scale=several(0.3))
    assert moved.recordings == 0 and min(error(other, first), error(weaker, first)) > 0.01


def test_schedulers_are_switched_on_a_live_pipeline():
    """Their timesteps are int64, float32 or float64."""
    pipe, plain = small.pair(small.sd15())
    seen = []
    for name in ("PNDM", "DDIM", "EulerDiscrete", "LMSDiscrete", "DPMSolverMultistep"):
        for each in (pipe, plain):
            each.scheduler = getattr(diffusers, f"{name}Scheduler").from_config(each.scheduler.config)
        seen.append(matches(pipe, plain, num_inference_steps=4)[0])
    assert error(seen[0], seen[-1]) > 0.01


def test_a_video_transformer():
    pipe, plain = small.pair(small.cogvideox(), {"ignores": ["vae"]}, **VIDEO)
    assert matches(pipe, plain, **VIDEO)[1].graph_calls == 2 + 3 * (2 + 5)  # two texts; each step's blocks and 5 layers
    od.compile_pipe(pipe)  # the VAE too, whose older versions keep state between calls
    for arguments in (VIDEO, {**VIDEO, "width": 48}):
        with counting() as moved:
            assert error(draw(pipe, **arguments), draw(plain, **arguments)) < 2e-4
        assert moved.graph_calls >= 5


def test_the_trained_model():
    try:
        unet = sample_models.trained_unet()
    except OSError:
        pytest.skip("the trained model cannot be downloaded")
    pipe = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler())

    def sample():
        return pipe(num_inference_steps=10, generator=torch.Generator().manual_seed(0), output_type="np").images

    expected = sample()
    od.compile_pipe(pipe, backend="replay")
    with counting() as moved:
        assert abs(sample() - expected).max() < 1 / 255 < expected.std() / 10
    assert (moved.graph_calls, moved.eager_calls) == (10, 0)


def test_it_keeps_its_config_its_outputs_and_its_files(tmp_path):
    pipe, plain = small.pair(small.sd15())
    assert (pipe.config, pipe.unet.config, type(pipe.unet)) == (plain.config, plain.unet.config, type(plain.unet))
    inputs = torch.randn(1, 4, 16, 16), torch.tensor(5), torch.randn(1, 77, small.WIDTH)
    for part, given in (("unet", inputs), ("text_encoder", [torch.randint(54, (1, 77))])):
        with counting() as moved:
            actual, expected = (getattr(each, part)(*given) for each in (pipe, plain))
        assert (type(actual), list(actual), moved.graph_calls) == (type(expected), list(expected), 1)
    pipe.save_pretrained(tmp_path / "saved")
    assert torch.equal(draw(type(pipe).from_pretrained(tmp_path / "saved")), draw(plain))


def test_to_another_dtype_and_back():
    pipe, plain = small.pair(small.sd15())
    for dtype in (torch.bfloat16, torch.float32):
        assert pipe.unet._onediff.memory.derived.bytes_held > 0
        assert pipe.to(dtype) is pipe and pipe.unet.dtype == dtype
        assert pipe.unet._onediff.memory.derived.bytes_held == 0
        matches(pipe, plain.to(dtype), tolerance=0.1 if dtype == torch.bfloat16 else 2e-4)


def test_a_deep_copy_has_its_own_weights_and_can_be_compiled():
    pipe, plain = small.pair(small.sd15())
    twin = copy.deepcopy(pipe)
    twin.unet.to(torch.float64)
    assert pipe.unet.dtype == twin.unet.float().dtype
    twin.unet.conv_in.weight.mul_(2)
    assert error(draw(twin), matches(pipe, plain)[0]) > 0.01
    matches(*small.pair(twin))


@pytest.mark.parametrize("offloads_first", [False, True])
def test_model_offload(offloads_first):
    pipe = small.sd15()
    plain = copy.deepcopy(pipe)
    steps = [lambda: od.compile_pipe(pipe), lambda: pipe.enable_model_cpu_offload(device="cpu")]
    for step in steps[:: -1 if offloads_first else 1]:
        step()
    assert matches(pipe, plain)[1].graph_calls == 6
    assert matches(pipe, plain)[1].recordings == 0 and hasattr(pipe.unet, "_hf_hook")
    assert torch.equal(draw(copy.deepcopy(pipe)), draw(plain))
    with counting() as moved:
        assert torch.equal(draw(od.restore(pipe)), draw(plain))
    assert moved.graph_calls == 0


def test_inference_mode():
    pipe, plain = small.pair(small.sd15())
    with torch.inference_mode():
        matches(pipe, plain)
    matches(pipe, plain)


def test_threads_share_the_models():
    pipe, plain = small.pair(small.sd15())
    together = threading.Barrier(3)

    def work(seed):
        own = type(pipe)(
            **{**pipe.components, "scheduler": copy.deepcopy(pipe.scheduler)}, requires_safety_checker=False
        )
        own.tokenizer = copy.deepcopy(pipe.tokenizer)
        together.wait()
        return draw(own, seed, prompt="abc"[seed])

    with counting() as moved, ThreadPoolExecutor(3) as pool:
        images = list(pool.map(work, range(3)))
    assert (moved.graph_calls, moved.eager_calls) == (18, 0)
    assert all(error(image, draw(plain, seed, prompt="abc"[seed])) < 2e-4 for seed, image in enumerate(images))


def test_with_gradients_wanted_it_runs_eagerly():
    pipes = small.pair(small.sd15())
    inputs = torch.randn(1, 4, 16, 16), torch.tensor(5), torch.randn(1, 77, small.WIDTH)
    with torch.enable_grad(), counting() as moved:
        for each in pipes:
            each.unet(*inputs).sample.square().sum().backward()
    assert moved.graph_calls == 0 and torch.equal(*(each.unet.conv_in.weight.grad for each in pipes))


def test_restoring_leaves_no_trace_and_a_dropped_pipeline_is_freed():
    pipe, plain = small.pair(small.sd15())
    draw(plain)
    assert od.restore(pipe) is pipe
    for name in ("unet", "vae", "text_encoder"):
        assert [set(vars(x)) for x in getattr(pipe, name).modules()] == [
            set(vars(x)) for x in getattr(plain, name).modules()
        ]
    draw(od.compile_pipe(pipe))
    unet = weakref.ref(pipe.unet)
    del pipe
    gc.collect()
    assert unet() is None


@pytest.mark.parametrize(
    ("ignores", "left_out"),
    [(["vae"], PARTS[2:]), ("unet", ["unet"]), (("vae.decoder", "image_processor"), ["vae.decoder"]), ((), [])],
)
def test_ignores(ignores, left_out):
    assert compiled_parts(od.compile_pipe(small.sd15(), ignores=ignores)) == set(PARTS) - set(left_out)


def test_the_options_of_onediffx_are_accepted():
    options = json.dumps({"mode": "max-optimize:max-autotune", "memory_format": "channels_last", "dynamic": True})
    matches(*small.pair(small.sd15(), {"options": options, "fuse_qkv_projections": True}))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda pipe: od.compile_pipe(pipe, ignores=["unte"]), "unknown part 'unte'"),
        (lambda pipe: od.compile_pipe(pipe.unet), "for a single model, use compile"),
        (lambda pipe: od.compile_pipe(pipe, options={"mode": 3}), "mode must be"),
        (lambda pipe: od.compile_pipe(pipe, options="{mode"), "options must be"),
        (od.save_pipe, "call compile_pipe first"),
        (od.load_pipe, "call compile_pipe first"),
        (lambda pipe: od.save_pipe(od.compile_pipe(pipe), __file__), "is a file"),
    ],
)
def test_bad_arguments_name_the_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(small.sd15())


@pytest.mark.parametrize("backend", ["auto", pytest.param("native", marks=pytest.mark.native)])
def test_a_saved_pipeline_compiles_nothing_elsewhere(backend, tmp_path, monkeypatch, caplog):
    saved, plain = tmp_path / "saved graphs", small.sd15()
    pipe = od.compile_pipe(copy.deepcopy(plain), backend=backend)
    od.load_pipe(pipe, saved)  # as programs do before their first run
    assert "holds no graphs" in caplog.text
    first, _ = matches(pipe, plain)
    od.save_pipe(pipe, saved)
    files = {file: file.stat().st_mtime_ns for file in saved.iterdir()}
    od.save_pipe(pipe, dir=saved, overwrite=False)
    assert len(files) == 2 * 3 + (backend == "native")

    restart()
    monkeypatch.setenv("ONEDIFF_CACHE_DIR", str(tmp_path / "empty"))
    pipe = od.compile_pipe(copy.deepcopy(plain), backend=backend)
    od.load_pipe(pipe, saved)
    again, moved = matches(pipe, plain)
    assert (moved.compiles, moved.cache_hits, moved.extra_calls < 3) == (0, 3, True) and torch.equal(again, first)
    assert matches(pipe, plain, width=48, height=32)[1].compiles == 2
    assert files == {file: file.stat().st_mtime_ns for file in saved.iterdir()}


def test_a_controlnets_strength_costs_no_compile_after_its_first_change():
    pipe = small.sd15(diffusers.StableDiffusionControlNetPipeline, controlnet=small.controlnet())
    pipe, plain = small.pair(pipe, image=picture())
    for number, strength in enumerate([0.3, 0.4, *(each / 12 for each in range(1, 13))]):
        _, moved = matches(pipe, plain, image=picture(), controlnet_conditioning_scale=strength)
        assert (moved.compiles, moved.extra_calls) == (0, 0) or number < 2
