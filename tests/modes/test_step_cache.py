"""The step cache: its two graphs, its schedule, and that no call gets another's features."""

import copy
import itertools
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch

import onediff_sd_webui as od
import small_pipelines as small
from helpers import (
    Net,
    by_graph,
    counting,
    diffusers_unet,
    error,
    ldm_unet,
    merge_a_lora,
    net_input,
    report_of,
    restart,
    sdxl_layout,
)
from onediff_sd_webui.hosts.samplers import adds_noise
from onediff_sd_webui.modes.step_cache import tracks as step_cache
from onediff_sd_webui.modes.step_cache.denoised import Denoised, Noised
from onediff_sd_webui.runtime.executable import Executable
from small_pipelines import draw

BALANCED = {"step_cache": "balanced"}


@pytest.fixture
def steps(monkeypatch):
    """Gives the calls since it was last called: F for a full one, and a dot for a shallow one."""
    seen, call, outputs = [], Executable.__call__, Executable.outputs

    def spy_on_call(self, *args):
        self.is_answering = True
        if self.shortcut:
            self.shortcut.executable.is_shallow = True
        return call(self, *args)

    def spy_on_outputs(self, *args):
        if getattr(self, "is_shallow", False) or (self.shortcut and getattr(self, "is_answering", False)):
            seen.append("F" if self.shortcut else ".")
        return outputs(self, *args)

    def taken():
        text = "".join(seen)
        seen.clear()
        return text

    monkeypatch.setattr(Executable, "__call__", spy_on_call)
    monkeypatch.setattr(Executable, "outputs", spy_on_outputs)
    return taken


def noise(seed, *shape):
    return torch.randn(shape or (1, 4, 16, 16), generator=torch.Generator().manual_seed(seed))


def call(unet, step, image=0, prompt=0, **more):
    """On a smooth way from noise to a picture."""
    latents = noise(image) + 0.05 * step * noise(100 + image)
    text = noise(200 + prompt, 1, 77, 48)
    result = by_graph(unet, latents, torch.tensor([900.0 - 10 * step]), [text, text] if more else text, **more)
    return getattr(result, "sample", result)


@pytest.fixture
def unet(steps):
    unet = od.compile(ldm_unet(model_channels=32), options=BALANCED)
    call(unet, 80, image=9)
    return unet


@pytest.mark.parametrize(
    ("make", "backend"),
    [
        (ldm_unet, "replay"),
        (sdxl_layout, "replay"),
        (diffusers_unet, "replay"),
        pytest.param(ldm_unet, "native", marks=pytest.mark.native),
    ],
)
def test_full_steps_are_exact_and_the_steps_between_are_near(make, backend, steps):
    plain, more = make(), {"y": torch.randn(1, 24)} if make is sdxl_layout else {}
    cached, exact = od.compile(copy.deepcopy(plain), backend=backend, options=BALANCED), od.compile(plain)
    errors = [error(call(cached, step, **more), call(exact, step, **more)) for step in range(7)]
    assert steps() == ".F..F."
    full, shallow = ([errors[step] for step in kind] for kind in ((0, 2, 5), (1, 3, 4, 6)))
    assert max(full) < 1e-5 < 1e-4 < min(shallow) and max(shallow) < 0.5


def test_features_are_extrapolated_along_the_timestep():
    sampling, given = step_cache.SamplingPass(), []
    for step, timestep in enumerate([900.0, 850.0, 700.0, 600.0, 570.0, 400.0, 380.0]):
        track = sampling.follow(step_cache.Call(None, noise(0) + step * noise(1) / 9, torch.tensor(timestep), []), None)
        given.append(sampling.features(track, 3))
        if given[-1] is None:
            sampling.keep(track, torch.tensor(timestep**2 / 100))
    assert [None if each is None else round(float(each)) for each in given] == [
        None,
        8100,
        None,
        3300,
        2820,
        None,
        1444,
    ]


@pytest.mark.parametrize(("level", "pattern"), [("light", ".F.F.F.F"), ("strong", ".F....F."), ("off", "")])
def test_the_levels(level, pattern, steps):
    unet = od.compile(ldm_unet(model_channels=32), options={"step_cache": level})
    for step in range(9):
        call(unet, step)
    assert steps() == pattern


def test_an_image_depends_on_nothing_before_it_and_a_restart_compiles_nothing(unet):
    alone = [call(unet, step) for step in range(5)]
    for earlier in ([(0, 0), (1, 0)], [(-2, 1), (-1, 1)], [(0, 1)], [(7, 0), (8, 0)]):
        for step, image in earlier:
            call(unet, step, image)
        assert all(torch.equal(call(unet, step), alone[step]) for step in range(5))
    restart()
    od.compile(unet, options=BALANCED)
    with counting() as moved:
        assert all(torch.equal(call(unet, step), alone[step]) for step in range(5))
    assert (moved.compiles, moved.cache_hits) == (0, 2)


@pytest.mark.parametrize("others", [{"prompt": 1}, {"image": 1}], ids=["uncond", "tile"])
def test_calls_that_take_turns_keep_their_own_features(others, unet, steps):
    alone = [[call(unet, step, **each) for step in range(5)] for each in ({}, others)]
    steps()
    for step in range(5):
        for expected, each in zip(alone, ({}, others), strict=True):
            assert torch.equal(call(unet, step, **each), expected[step])
    assert steps() == "FF..FF...."


def test_threads_keep_their_own_features(unet):
    alone = [call(unet, step) for step in range(5)]
    with ThreadPoolExecutor(1) as other:
        for step in range(5):
            other.submit(torch.no_grad()(call), unet, step - 7).result()
            assert torch.equal(call(unet, step), alone[step])


def test_an_edited_prompt_and_new_weights_take_effect_on_their_step(unet, steps):
    for step, prompt in enumerate([0, 1, 1, 0, 0]):
        call(unet, step, prompt=prompt)
    assert steps() == "FF.F."
    weights = copy.deepcopy(unet)
    merge_a_lora(weights)
    unet.load_state_dict(weights.state_dict())
    assert error(call(unet, 5), call(od.compile(weights), 5)) < 1e-5


def test_too_many_tiles_turn_it_off(unet, steps, caplog):
    for step, tile in itertools.product(range(3), range(7)):
        call(unet, step, tile)
    assert set(steps()) == {"F"} and "as with tiles" in caplog.text


@pytest.mark.parametrize(
    ("scheduler", "pattern"),
    [
        ("EulerDiscrete", "F.F..F..F..F"),
        ("DPMSolverMultistep", "F.F..F..F..F"),
        ("HeunDiscrete", "F." + "F.." * 7),
        ("KDPM2Discrete", "F." + "F.." * 7),
        ("EulerAncestralDiscrete", "F" * 7),
    ],
)
def test_samplers_in_a_pipeline(scheduler, pattern, steps, caplog):
    pipe = small.sd15()
    pipe.scheduler = getattr(diffusers, f"{scheduler}Scheduler").from_config(pipe.scheduler.config)
    pipe, plain = small.pair(pipe, {"options": BALANCED})
    steps(), caplog.clear()
    image = draw(pipe, num_inference_steps=12)
    assert steps() == pattern
    assert "step cache" not in caplog.text and report_of(pipe.unet).modes == BALANCED
    assert 1e-4 < error(image, draw(plain, num_inference_steps=12)) < (0.5 if "." in pattern else 1.5)


@pytest.mark.parametrize("fresh", [0, 0.7])
def test_fresh_noise_is_seen_beside_an_inpainting_models_constant_channels(fresh):
    sampling, shallow_steps = step_cache.SamplingPass(), 0
    latents = noise(0)
    for step in range(6):
        latents = (1 - fresh**2) ** 0.5 * latents + fresh * noise(10 + step) + 0.05 * noise(1)
        given = torch.cat([latents, 3 * noise(2)], 1)
        track = sampling.follow(step_cache.Call(None, given, torch.tensor(900.0 - step), []), None)
        if sampling.features(track, 3) is None:
            sampling.keep(track, given)
        else:
            shallow_steps += 1
    assert (shallow_steps, sampling.is_noisy) == ((0, True) if fresh else (3, False))


def test_a_pipelines_next_image_starts_afresh_even_where_the_last_one_ended(steps):
    pipe, plain = small.pair(
        small.sd15(diffusers.StableDiffusionImg2ImgPipeline), {"options": BALANCED}, image=small.picture()
    )
    draw(pipe, image=small.picture(), num_inference_steps=10, strength=0.2)
    small.matches(pipe, plain, image=small.picture(), num_inference_steps=10, strength=0.1)


class Guided(torch.nn.Module):
    """Its first arguments have the shapes of latents and of a timestep, and are neither."""

    def __init__(self):
        super().__init__()
        self.unet = ldm_unet(model_channels=32)

    def forward(self, hint, strength, sample, timestep, text):
        return self.unet(sample, timestep, text) + strength * hint


def test_the_timestep_is_the_argument_that_the_host_names(steps):
    model, hint, text = od.compile(Guided().eval(), options=BALANCED), noise(5), noise(6, 1, 77, 48)
    for step in range(7):
        by_graph(model, hint, torch.ones(1), noise(0) + 0.05 * step * noise(1), torch.tensor([900.0 - step]), text)
    assert steps() == ".F..F."


def test_a_wrapper_need_not_name_it(steps):
    unet = ldm_unet(model_channels=32)
    compiled = od.compile(lambda *given: unet(*given), options=BALANCED)
    for step in range(4):
        call(compiled, step)
    assert steps() == ".F."


def test_where_nothing_names_an_input_as_the_timestep_it_is_off_and_says_so(caplog):
    unet = ldm_unet(model_channels=32)
    compiled = od.compile(lambda first, second, third: unet(first, 1000 - second, third), options=BALANCED)
    for step in range(3):
        call(compiled, step)
    assert report_of(compiled).modes == {} and "by names such as sample and timestep" in caplog.text


def test_it_is_reported_only_once_a_step_was_cached():
    unet, reported = od.compile(ldm_unet(model_channels=32), options=BALANCED), []
    for step, image in [(0, 0), (0, 1), (1, 1)]:
        call(unet, step, image)
        reported.append(dict(report_of(unet).modes))
    assert reported == [{}, {}, BALANCED]


def test_controlnets_residuals_reach_the_shallow_steps_and_its_end_starts_afresh(steps):
    pipe = small.sd15(diffusers.StableDiffusionControlNetPipeline, controlnet=small.controlnet())
    job = {"image": small.picture(), "num_inference_steps": 12, "control_guidance_end": 0.5}
    pipe, plain = small.pair(pipe, {"options": BALANCED}, **job)
    steps()
    cached, exact = draw(pipe, **job), draw(plain, **job)
    assert steps() == "F.F..F" * 2
    assert error(cached, exact) < error(draw(plain, **{**job, "controlnet_conditioning_scale": 0.0}), exact) / 2


def around_its_blocks(unet, scale=None):
    """As sd-webui-controlnet does."""
    forward = unet.forward
    unet.forward = lambda *given: forward(*given)

    def scaled(self, x, *others):
        return type(self).__base__.forward(self, x * scale, *others)

    if scale:
        unet.output_blocks[-1].__class__ = type("Scaling", (type(unet.output_blocks[-1]),), {"forward": scaled})
    return od.compile(unet, options=BALANCED)


def test_a_unet_that_runs_block_by_block_skips_the_same_layers(steps):
    plain = ldm_unet(model_channels=32)
    whole, apart = od.compile(copy.deepcopy(plain), options=BALANCED), around_its_blocks(plain)
    blocks = []
    for step in range(7):
        given = noise(0) + 0.05 * step * noise(100), torch.tensor([900.0 - 10 * step]), noise(200, 1, 77, 48)
        apart.current_sampling_percent = step / 7  # as sd-webui-controlnet notes it
        with counting() as moved:
            result = apart(*given)
        blocks.append(moved.graph_calls)
        assert error(result, whole(*given)) < 1e-4
    assert [each > max(blocks) / 2 for each in blocks] == [each == "F" for each in "F.F..F."]
    assert report_of(apart).modes == BALANCED


def test_where_a_patch_changes_the_deep_features_on_their_way_it_is_off_and_says_so(caplog):
    unet = around_its_blocks(ldm_unet(model_channels=32), scale=1.1)
    for step in range(5):
        unet(noise(0) + 0.05 * step * noise(100), torch.tensor([900.0 - 10 * step]), noise(200, 1, 77, 48))
    assert report_of(unet).modes == {} and "a patch keeps the UNet's deep layers" in caplog.text


def test_equal_prompts_that_take_turns_keep_their_own_tracks():
    sampling, seen = step_cache.SamplingPass(), []
    for step, _ in itertools.product(range(4), range(2)):
        call = step_cache.Call(None, noise(0) + step * noise(1) / 9, torch.tensor(900.0 - step), [noise(2)])
        seen.append(sampling.follow(call, None))
    assert seen[0] is not seen[1] and seen == seen[:2] * 4


@pytest.mark.parametrize("predicts_v", [False, True])
def test_under_fresh_noise_the_forecast_learns_what_a_gaussians_exact_denoiser_does(predicts_v):
    last = ()
    sigmas, x, known, errors = torch.linspace(0.01, 5, 1000), 5 * noise(0, 8, 4, 16, 16), None, []
    for step, timestep in enumerate(range(900, 300, -50)):
        sigma, after = float(sigmas[timestep]), float(sigmas[timestep - 50])
        noised = Noised.of(x / (1 + sigma**2) ** 0.5, timestep, sigmas, predicts_v)
        clean = x * 4 / (4 + sigma**2)
        output = (x - clean) / sigma
        output = (output - sigma * clean) / (1 + sigma**2) ** 0.5 if predicts_v else output
        if step > 1:
            held = Denoised(*last, None).forecast(noised)
            errors.append(error(known.forecast(noised), output) / error(held, output))
        known, last = Denoised(noised, output, known), (noised, output)
        left = (after / sigma) ** 2
        x = clean + left * (x - clean) + after * (1 - left) ** 0.5 * noise(step + 1, *x.shape)
    assert max(errors) < 0.2


def test_for_another_kind_of_model_it_is_off_and_says_so(caplog):
    net, x = Net(), net_input()
    assert error(net(x), by_graph(od.compile(net, options=BALANCED), x)) < 1e-5
    assert "the step cache is off because it is not a UNet" in caplog.text


@pytest.mark.parametrize("options", [{"step_cache": "fast"}, {"step_cache": True}, {"int8": "yes"}])
def test_a_bad_mode_is_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        od.Options(**options)


@pytest.mark.parametrize(
    ("name", "eta", "is_noisy"),
    [("sample_dpmpp_2m_sde", 1, True), ("sample_euler_ancestral", 0, False), ("sample_euler", 1, False)],
)
def test_the_samplers_name_counts_where_a_strong_drift_hides_its_noise(name, eta, is_noisy):
    sampling, is_told = step_cache.SamplingPass(), adds_noise(type(name, (), {}), eta)
    for step in range(4):
        latents = noise(0) + step * noise(1) / 9 + noise(2 + step) / 99
        track = sampling.follow(step_cache.Call(None, latents, torch.tensor(9.0 - step), []), 0, adds_noise=is_told)
        assert sampling.sees_noise(track) == (is_noisy and step > 1)
    assert sampling.is_noisy == is_noisy
