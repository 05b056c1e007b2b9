"""LoRAs through diffusers and peft."""

import copy

import pytest
import torch

import onediff_sd_webui as od
import small_pipelines as small
from helpers import by_graph, counting, error
from onediff_sd_webui.weights import memory
from small_pipelines import draw, lora, matches


class Pipes:
    """Does the same to a compiled pipeline and to a plain one."""

    def __init__(self, **how):
        self.compiled, self.plain = small.pair(small.sd15(), how)
        self.last = self.first = draw(self.plain)

    def do(self, method, *args, **kwargs):
        for pipe in (self.compiled, self.plain):
            getattr(pipe, method)(*copy.deepcopy(args), **kwargs)

    def check(self, changes=True, **arguments):
        """Returns how many graphs were compiled."""
        with counting() as moved:
            for pipe in (self.compiled, self.plain):  # scaling a LoRA and back may round, which costs an eager call
                draw(pipe, **arguments)
            image, _ = matches(self.compiled, self.plain, **arguments)
        assert (error(image, self.last) > 0.005) == changes
        self.last = image
        return moved.compiles


@pytest.mark.parametrize("backend", ["replay", pytest.param("native", marks=pytest.mark.native)])
def test_no_adapter_rank_or_strength_compiles(backend):
    pipes = Pipes(backend=backend)
    pipes.do("load_lora_weights", lora(4), adapter_name="a")
    compiles = pipes.check()
    everywhere = [*small.ATTENTION, "proj", "proj_in", "conv1", "conv2", "conv", "time_emb_proj"]
    pipes.do("load_lora_weights", lora(7, everywhere, text=True), adapter_name="b")
    for names, strengths in ((["b"], [1.0]), (["a", "b"], [0.7, -0.4]), (["a"], [0.3])):
        pipes.do("set_adapters", names, strengths)
        compiles += pipes.check()
    pipes.do("set_adapters", ["a", "b"], [0.7, 0.9])
    compiles += pipes.check(cross_attention_kwargs={"scale": 0.3}) + pipes.check()
    pipes.do("disable_lora")
    compiles += pipes.check()
    assert error(pipes.last, pipes.first) < 2e-4
    pipes.do("enable_lora")
    compiles += pipes.check()
    pipes.do("fuse_lora")
    compiles += pipes.check(changes=False)
    assert pipes.compiled.unet._onediff.memory.merged_bytes == 0
    pipes.do("unfuse_lora")
    compiles += pipes.check(changes=False)
    pipes.do("unload_lora_weights")
    compiles += pipes.check()
    assert error(pipes.last, pipes.first) < 2e-4
    assert compiles == 0 and pipes.compiled.unet._onediff.memory.merged_bytes == 0


def test_a_long_sweep_of_the_scale_stays_on_graphs():
    pipes = Pipes()
    pipes.do("load_lora_weights", lora(2))
    assert not any(pipes.check(cross_attention_kwargs={"scale": step / 8}) for step in (*range(1, 11), 0))


@pytest.mark.parametrize("name", ["lora_A.a.weight", "lora_B.a.weight", "base_layer.weight"])
def test_a_write_through_data_is_followed_without_a_recording(name):
    pipes = Pipes()
    pipes.do("load_lora_weights", lora(4), adapter_name="a")
    with torch.inference_mode():
        pipes.check()
        for pipe in (pipes.compiled, pipes.plain):
            for path, weight in pipe.unet.named_parameters():
                if path.endswith(name):
                    weight.data.neg_()
        with counting() as moved:
            pipes.check()
    assert moved.recordings == 0


def test_dora_is_never_taken_for_a_plain_lora():
    pipes = Pipes()
    for pipe in (pipes.compiled, pipes.plain):
        torch.manual_seed(1)
        pipe.unet.add_adapter(small.peft.LoraConfig(r=2, target_modules=small.ATTENTION, use_dora=True))
        small.seed_parameters(pipe.unet)
    assert error(draw(pipes.compiled), draw(pipes.plain)) < 2e-4
    assert pipes.compiled.unet._onediff.memory.merged_bytes == 0


def test_without_room_for_merged_copies_the_graph_calls_their_layers(monkeypatch):
    monkeypatch.setattr(memory, "has_room_for_copies", lambda *_: False)
    pipes = Pipes()
    pipes.do("load_lora_weights", lora(4))
    assert pipes.check() == 1 and pipes.compiled.unet._onediff.memory.merged_bytes == 0
    assert pipes.check(cross_attention_kwargs={"scale": 0.4}) == 0
    pipes.do("set_adapters", "default_0", 2.0)
    with counting() as moved:
        pipes.check(cross_attention_kwargs={"scale": 0.4})
    assert moved.recordings == 0


@pytest.mark.parametrize("scale", [1.0, 0.5])
def test_a_strength_that_changes_on_every_step_is_an_input(scale):
    pipes = Pipes()
    pipes.do("load_lora_weights", lora(4), adapter_name="a")
    pipes.check(cross_attention_kwargs={"scale": scale})

    def fade(pipe, step, _timestep, values):
        pipe.set_adapters(["a"], [1 - step / 11])
        return values

    with counting() as moved:
        pipes.check(cross_attention_kwargs={"scale": scale}, callback_on_step_end=fade, num_inference_steps=12)
    assert (moved.recordings, moved.eager_calls) == (0, 0)


def test_a_scale_that_was_recorded_at_strength_zero_applies_to_the_next_strength():
    pipes = Pipes()
    pipes.do("load_lora_weights", lora(4), adapter_name="a")
    pipes.do("set_adapters", ["a"], [0.0])
    pipes.check(changes=False, cross_attention_kwargs={"scale": 0.5})
    pipes.do("set_adapters", ["a"], [1.0])
    assert pipes.check(cross_attention_kwargs={"scale": 0.5}) == 0


def test_the_models_own_weights_are_never_written_to():
    pipes = Pipes()
    pipes.do("load_lora_weights", lora(4))
    pipes.check()
    assert pipes.compiled.unet._onediff.memory.merged_bytes > 0
    assert torch.equal(draw(od.restore(pipes.compiled)), draw(pipes.plain))


def test_a_write_to_one_element_under_a_lora_reaches_its_merged_copy():
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8)), torch.ones(3, 8)
    small.peft.inject_adapter_in_model(small.peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False), model)
    compiled = od.compile(model.eval().forward)
    for weight in model.parameters():
        by_graph(compiled, x)
        weight.data.view(-1)[1] += 1
        assert error(by_graph(compiled, x), model(x)) < 1e-5


def test_a_weight_that_a_layer_without_the_lora_shares_is_not_merged_for_that_one(caplog):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    model[1].weight = model[0].weight
    small.peft.inject_adapter_in_model(small.peft.LoraConfig(r=2, target_modules=["0"]), model)
    plain, x = copy.deepcopy(model), torch.randn(3, 8)
    od.compile(model)(x)  # a new adapter adds nothing, so this call could not show the mistake
    for each in (model, plain):
        each[0].lora_B.default.weight.fill_(1)
    assert torch.equal(model(x), plain(x)) and "both with a LoRA and without it" in caplog.text
