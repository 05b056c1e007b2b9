"""Seeded property test: whatever calls and edits a compiled network meets, it answers as its uncompiled twin does."""

import copy
import random
import types
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

import onediff_sd_webui as od
from helpers import counting, error, foreign

WIDTH = 64  # wide enough for Winograd's filters to be kept


def smooth(x, gain=1.0, *, shift=0.0):
    return functional.silu(x) * gain + shift


def bounded(x, gain=1.0, *, shift=0.0):
    return x.tanh() * gain + shift


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.strength = 1.0
        self.to_q, self.to_k, self.to_v = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))

    def forward(self, image, text):
        tokens = image[:, :, ::4, ::4].flatten(2).mT
        text = tokens if text is None else text
        parts = self.to_q(tokens), self.to_k(text), self.to_v(text)
        attended = functional.scaled_dot_product_attention(*(x.unflatten(-1, (4, 16)).transpose(1, 2) for x in parts))
        gain = 5 * self.strength if self.strength > 0.2 else 2
        return image + gain * attended.transpose(1, 2).flatten(2).mean(1)[:, :, None, None]


class RandomNet(nn.Module):
    """Its steps choose among two layers of each kind and three texts, so both are used again and again."""

    def __init__(self, seed):
        super().__init__()
        chance = random.Random(seed)
        torch.manual_seed(seed)
        self.convs = nn.ModuleList(nn.Conv2d(WIDTH, WIDTH, 3, padding=1) for _ in range(2))
        self.attentions = nn.ModuleList(Attention() for _ in range(2))
        self.steps = [(chance.randrange(2), chance.choice([0, 1, 2, None])) for _ in range(chance.randint(3, 5))]
        self.activation = types.FunctionType(smooth.__code__, globals(), argdefs=(1.0,))
        self.activation.__kwdefaults__ = {"shift": 0.0}
        self.eval()

    def forward(self, image, *texts):
        for layer, text in self.steps:
            image = self.activation(self.convs[layer](image))
            image = self.attentions[layer](image, None if text is None else texts[text])
        return image


def some_weight(net, chance):
    return chance.choice([each for each in net.parameters() if each.dim() > 1]).data


def some_block(net, chance):
    row, column = chance.randrange(WIDTH - 1), chance.randrange(WIDTH - 1)
    return some_weight(net, chance)[row : row + chance.randint(2, 30), column : column + chance.randint(2, 30)]


def swap(net, chance):
    block = some_block(net, chance)
    block.copy_(block.flip(chance.randrange(2)))


def tie(net, chance):
    name = chance.choice(["to_q", "to_k", "to_v"])
    getattr(net.attentions[0], name).weight = chance.choice(list(net.attentions[1].children())).weight


PATCHES = foreign("""
    def with_state(calls, x, result):
        return result * (1 + calls % 3 / 4)

    def with_chance(calls, x, result):
        return result + 0.1 * torch.randn_like(result)

    def writing(calls, x, result):
        x.mul_(0.9 + calls % 2 / 10)
        return result

    def changing_shape(calls, x, result):
        return result if calls < 3 or result.dim() != 4 else result.mT.contiguous().mT[..., :31, :]

    def install(layer, effect, as_a_hook, log):
        def after(_, args, result):
            log.append(effect.__name__)
            return effect(len(log), args[0], result)

        if as_a_hook:
            layer.register_forward_hook(after)
        else:
            inner = layer.forward
            layer.forward = lambda *args: after(layer, args, inner(*args))
""")


def patch(net, chance):
    layer = chance.choice([*net.convs, *net.attentions, *net.attentions[0].children()])
    effect = PATCHES[chance.choice(["with_state", "with_chance", "writing", "changing_shape"])]
    PATCHES["install"](layer, effect, chance.random() < 0.5, LOGS[net])


def unpatch(net, chance):
    for layer in list(net.modules())[1:]:
        layer._forward_hooks.clear()
        if is_patched(layer):
            del layer.forward


def is_patched(layer):
    return layer._forward_hooks or isinstance(vars(layer).get("forward"), types.FunctionType)


LOGS = weakref.WeakKeyDictionary()
EDITS = [
    patch,
    patch,
    unpatch,
    lambda net, chance: setattr(chance.choice(net.attentions), "strength", chance.choice([1, 0, chance.random()])),
    lambda net, chance: some_block(net, chance).zero_(),
    lambda net, chance: some_block(net, chance).neg_(),
    lambda net, chance: some_block(net, chance)[0, 0].add_(1),
    swap,
    tie,
    lambda net, chance: setattr(net.convs[0], "weight", nn.Parameter(net.convs[chance.randrange(2)].weight.flip(0))),
    lambda net, chance: setattr(net.activation, "__code__", chance.choice([smooth, bounded]).__code__),
    lambda net, chance: setattr(net.activation, "__defaults__", (chance.uniform(0.5, 2),)),
    lambda net, chance: net.activation.__kwdefaults__.update(shift=chance.random()),
    lambda net, chance: chance.shuffle(net.steps),
]


def some_inputs(chance, known_texts):
    """Texts may be one tensor, equal tensors or different ones, and a batch's halves may be equal."""
    if chance.random() < 0.3:
        chance.choice(known_texts).data.normal_()
    pool = known_texts[: chance.choice([1, 3, 3])]
    texts = [text if chance.random() < 0.2 else text.clone() for text in chance.choices(pool, k=3)]
    image = torch.randn(2, WIDTH, 32, 32)
    return image if chance.random() < 0.5 else image[:1].repeat(2, 1, 1, 1), *texts


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("backend", ["replay", pytest.param("native", marks=pytest.mark.native)])
def test_a_random_network_always_equals_its_twin(seed, backend):
    chance = random.Random(seed)
    with torch.inference_mode(seed % 3 == 0), torch.no_grad():
        net, twin = od.compile(RandomNet(seed), backend=backend), RandomNet(seed)
        LOGS[net], LOGS[twin], compiled_calls = [], [], 0
        known_texts = list(torch.randn(3, 2, 7, WIDTH))
        for _ in range(20):
            for edit in chance.choices(EDITS, k=chance.choice([0, 1, 1, 2])):
                same_choices = chance.random()
                for each in (net, twin):
                    edit(each, random.Random(same_choices))
            inputs = some_inputs(chance, known_texts)
            for _ in range(2):  # a model that changes on every single call is left to run eagerly
                results, noise = [], chance.randrange(1000)
                with counting() as moved:
                    for each in (net, twin):
                        torch.manual_seed(noise)
                        results.append(each(*copy.deepcopy(inputs)))  # a patch may write to them
                assert error(*results) < 2e-5 and LOGS[net] == LOGS[twin]
                assert (moved.graph_calls, moved.eager_calls) == (1, 0) or any(map(is_patched, net.modules()))
                compiled_calls += moved.graph_calls >= 1 and not moved.eager_calls
        assert compiled_calls >= 36
