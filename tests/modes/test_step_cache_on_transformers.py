"""The step cache on transformers, in their real pipelines."""

import copy

import peft
import pytest
import torch

import onediff_sd_webui as od
import transformer_pipelines as small
from helpers import error, report_of
from onediff_sd_webui.modes.step_cache import directors, mode, tracks

BALANCED = {"step_cache": "balanced"}
JOB = {"num_inference_steps": 12, "output_type": "latent"}


@pytest.fixture
def steps(monkeypatch):
    """Gives the calls since it was last called: F for a full one, and a dot for one whose result was forecast."""
    small.named("FluxControlPipeline")
    seen, finish = [], directors._TransformerCall.finish

    def taken():
        text = "".join(seen)
        seen.clear()
        return text

    def spy(self, result):
        seen.append("." if self.has_skipped else "F")
        return finish(self, result)

    monkeypatch.setattr(directors._TransformerCall, "finish", spy)
    # A seeded first block moves far more than a trained one.
    monkeypatch.setitem(mode.PACES, "balanced", mode.PACES["balanced"]._replace(most_movement=9.0))
    return taken


def cached(family):
    pipe, prompt = small.FAMILIES[family]()
    return od.compile_pipe(copy.deepcopy(pipe), options=BALANCED), pipe, lambda n=10: {**prompt(n), **JOB}


@pytest.mark.parametrize(("family", "calls"), [("flux", 1), ("wan", 2), ("z_image", 1), ("lumina2", 2), ("sd3", 1)])
def test_steps_are_skipped_and_no_image_owes_anything_to_another(family, calls, steps, monkeypatch):
    monkeypatch.setattr(tracks, "_MOST_NEWS", 2)  # a seeded model's results look like fresh noise
    pipe, plain, arguments = cached(family)
    first = small.draw(pipe, arguments())
    assert steps() == "".join(each * calls for each in "FF..F..F..FF") and report_of(pipe.transformer).modes == BALANCED
    assert 1e-5 < error(first, small.draw(plain, arguments())) < 0.7
    small.draw(pipe, arguments(), seed=1)
    assert torch.equal(small.draw(pipe, arguments()), first)


def test_cond_and_uncond_never_mix(steps):
    pipe, _, arguments = cached("wan")
    seen = []
    pipe.transformer.register_forward_hook(
        lambda _, __, given, result: seen.append((given, result[0])), with_kwargs=True
    )
    small.draw(pipe, arguments())
    guided, seen[:] = list(seen), []
    for side in (0, 1):
        od.compile_pipe(pipe, options=BALANCED)
        for given, result in guided[side::2][:-1]:  # outside a pipeline, the last step is not known to be that
            assert torch.equal(pipe.transformer(**given)[0], result)


def test_a_first_block_that_moves_too_much_runs_every_step(steps, monkeypatch, caplog):
    monkeypatch.setitem(mode.PACES, "balanced", mode.PACES["balanced"]._replace(most_movement=1e-4))
    pipe, plain, arguments = cached("flux")
    assert error(small.draw(pipe, arguments()), small.draw(plain, arguments())) < 1e-4
    assert steps() == "F" * 12 and "changes too much" in caplog.text and report_of(pipe.transformer).modes == {}


def test_a_few_step_model_is_left_alone(steps, caplog):
    pipe, plain, arguments = cached("flux")
    job = {**arguments(), "num_inference_steps": 8}
    assert error(small.draw(pipe, job), small.draw(plain, job)) < 1e-4 and "fewer than 10 steps" in caplog.text


def test_under_fresh_noise_it_is_off_and_says_so(steps, caplog):
    pipe, _, arguments = cached("flux")
    pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, stochastic_sampling=True)
    small.draw(pipe, arguments())
    assert set(steps()) == {"F"} and "adds fresh noise" in caplog.text


def test_restoring_or_copying_it_leaves_no_cache_at_work(steps):
    pipe, plain, arguments = cached("flux")
    expected = small.draw(plain, arguments())
    assert torch.equal(small.draw(copy.deepcopy(pipe), arguments()), expected)
    assert torch.equal(small.draw(od.restore(pipe), arguments()), expected) and not pipe.transformer._forward_hooks


def walk(model, before_step=lambda step: None):
    """Twelve calls that barely differ. Returns their results."""
    torch.manual_seed(0)
    given = {"hidden_states": torch.randn(1, 16, model.config.in_channels), "img_ids": torch.randn(16, 3)}
    given.update(encoder_hidden_states=small.text(8), txt_ids=torch.zeros(8, 3))
    given.update(pooled_projections=torch.randn(1, model.config.pooled_projection_dim))
    given.update({"guidance": torch.ones(1)} if model.config.guidance_embeds else {})
    results = []
    for step, timestep in enumerate(torch.linspace(0.5, 0.499, 12)):
        before_step(step)
        results.append(model(**given, timestep=timestep[None]).sample)
        given["hidden_states"] = given["hidden_states"] + 0.001 * results[-1]
    return results


@pytest.mark.parametrize("comes_first", [False, True])
def test_a_hook_on_the_model_sees_what_the_caller_gets(comes_first, steps):
    model, seen = small.flux_transformer(), []
    if not comes_first:
        od.compile(model, options=BALANCED)
    model.register_forward_hook(lambda _, __, result: seen.append(result.sample.clone()))
    results = walk(od.compile(model, options=BALANCED) if comes_first else model)
    assert "." in steps() and all(map(torch.equal, seen, results))


@pytest.mark.parametrize("path", ["", "single_transformer_blocks.1", "proj_out"])
def test_it_is_off_where_a_hook_would_be_shown_a_stand_in(path, steps, caplog):
    model = small.flux_transformer()
    expected, model = walk(model), od.compile(model, options=BALANCED)
    model.get_submodule(path).register_forward_hook(lambda *_: None, prepend=True)
    assert max(map(error, walk(model), expected)) < 1e-4
    assert steps() == "" and "other code reads the results of the blocks" in caplog.text


CHANGES = {
    "a strength": lambda model: model.set_adapters("default", 0.0),
    "no LoRA": lambda model: model.disable_adapters(),
    "an attribute of a block": lambda model: setattr(model.single_transformer_blocks[1].norm.norm, "eps", 1.0),
    "a hook in a block": lambda model: model.single_transformer_blocks[1].norm.norm.register_forward_hook(
        lambda _, __, result: -result
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_in_what_the_model_computes_ends_a_track(change, steps):
    plain = small.flux_transformer()
    plain.add_adapter(peft.LoraConfig(r=4, lora_alpha=32, target_modules=["proj_out"], init_lora_weights=False))
    model = od.compile(copy.deepcopy(plain.eval()), options=BALANCED)
    walk(model)
    at = steps().index(".")
    ours, theirs = (walk(each, lambda step, each=each: step == at and CHANGES[change](each)) for each in (model, plain))
    assert steps()[at : at + 2] == "FF" and error(ours[at], theirs[at]) < 1e-3 < error(theirs[at], theirs[at - 1])
