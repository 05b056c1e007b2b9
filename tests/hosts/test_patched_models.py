"""Models in ComfyUI's manner, where no ComfyUI is at hand."""

import uuid

import pytest
import torch
from torch import nn

from helpers import counting, error
from onediff_sd_webui.cache.graphs import Graphs
from onediff_sd_webui.capture.vouched import PACKED
from onediff_sd_webui.hosts.patchers.host import PatchedModels
from onediff_sd_webui.hosts.summary import in_words
from onediff_sd_webui.runtime.job import Report, Settings
from onediff_sd_webui.runtime.model import CompiledModel


class Here(PatchedModels):
    package = "none"

    def device(self):
        return "cpu"

    def is_model_code(self, name):
        return name == __name__


def attention_sage(q, k, v, heads, mask=None, skip_reshape=False, skip_output_reshape=False, **kwargs):
    """It is approximate, so no other attention may stand in for it."""
    if not skip_reshape:
        q, k, v = (each.unflatten(2, (heads, -1)).transpose(1, 2) for each in (q, k, v))
    result = torch.from_numpy(nn.functional.scaled_dot_product_attention(2 * q, k, v).numpy())
    return result if skip_output_reshape else result.transpose(1, 2).flatten(2)


class Layer(nn.Linear):
    weight_function = ()

    def forward(self, x):
        weight = self.weight
        for change in self.weight_function:
            weight = change(weight)
        return nn.functional.linear(x, weight, self.bias)


class Model(nn.Module):
    def __init__(self, **layout):
        super().__init__()
        self.first, self.last, self.layout = Layer(8, 8), Layer(8, 8), layout

    def forward(self, x, timesteps, transformer_options):
        x = self.first(x) * (2 if transformer_options["cond_or_uncond"] == [1] else 1)
        for patch in transformer_options.get("patches", {}).get("middle_patch", ()):
            x = patch(x, transformer_options)
        q = x.unflatten(2, (2, 4)).transpose(1, 2) if self.layout.get("skip_reshape") else x
        x = attention_sage(q, q + 1, q - 1, 2, **self.layout)
        return self.last(x.transpose(1, 2).flatten(2) if self.layout.get("skip_output_reshape") else x)


def run(model, cache, graphs=1, **options):
    """How far the counters moved, and the job's report."""
    given = torch.randn(1, 5, 8), torch.ones(1), {"cond_or_uncond": [0], **options}
    expected = model(*given)
    with counting() as moved, (CompiledModel.of(model) or CompiledModel(model, Here())).job(cache) as report:
        assert error(model(*given), expected) < 1e-5
    assert (moved.graph_calls, moved.eager_calls) == (graphs, 0), report.notices
    return moved, report


@pytest.fixture
def cache(cache_dir):
    return Settings(Graphs(cache_dir), "replay")


@pytest.mark.parametrize("gives", [False, True])
@pytest.mark.parametrize("takes", [False, True])
def test_an_attention_function_that_was_chosen_stays_in_the_graph(takes, gives, cache):
    model = Model(skip_reshape=takes, skip_output_reshape=gives)
    assert [run(model, cache)[0].recordings for _ in range(2)] == [1, 0]


def test_only_the_notes_that_the_model_reads_make_a_new_kind_of_call(cache):
    run(model := Model(), cache)
    assert run(model, cache, unread=object(), also_unread=[3])[0].recordings == 0
    assert run(model, cache, cond_or_uncond=[1])[0].recordings == 1


def test_a_patch_gets_each_calls_own_ids(cache):
    seen, model = [], Model()
    patches = {"middle_patch": [lambda x, options: seen.append(options["uuids"]) or x + len(options["uuids"])]}
    ids = [[uuid.uuid4()], [uuid.uuid4()]]
    (first, report), (second, _) = (run(model, cache, 2, patches=patches, uuids=each) for each in ids)
    assert (first.recordings, second.recordings, seen) == (2, 0, [ids[0], ids[0], ids[1], ids[1]])
    assert in_words(report) == "Compiled, except a patch from an extension."


def test_a_layer_that_merges_a_lora_on_each_call_is_left_to_do_so(cache):
    run(model := Model(), cache)
    for factor, compiles in ((2, 1), (3, 0)):
        model.first.weight_function = [lambda weight, factor=factor: weight * factor]
        moved, report = run(model, cache)
        assert (moved.compiles, list(report.patched.values())) == (compiles, [PACKED])


@pytest.mark.parametrize(
    ("report", "words"),
    [
        (Report(), "Not sped up."),
        (
            Report(sped_up={"UNet"}, modes={"step_cache": "light", "int8": True}),
            "Compiled. Slightly changed by step cache (light) and int8.",
        ),
        (
            Report(
                sped_up={"UNet"},
                patched=dict.fromkeys(
                    ["UNet", *(f"UNet.{n}" for n in range(16))],
                    r"it has a hook (f in extensions\cn\plugable_ipadapter.py)",
                ),
            ),
            "Compiled, except 16 layers that IP-Adapter changes.",
        ),
        (
            Report(
                sped_up={"UNet.out"},
                left_out={"UNet": "it has a hook (f in extensions/negpip/n.py)", "VAE decoder": "no memory"},
            ),
            "Compiled, except a part of the UNet that negpip changes, and the VAE decoder.",
        ),
    ],
)
def test_the_summary(report, words):
    assert in_words(report) == words
