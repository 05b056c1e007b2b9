"""Seeded property test: hooks and other foreign code cannot tell a compiled network from its uncompiled twin."""

import contextlib
import random

import pytest
import torch
from torch import nn

import onediff_sd_webui as od
from helpers import counting, error, foreign

WIDTH = 96  # wide enough for single layers to be regions


class Notes:
    def __init__(self):
        self.gain, self.kept = 1.0, None


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.first, self.second = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.passes, self.helper, self.scale = nn.Identity(), None, 1.0

    def forward(self, x, skips, options, notes):
        skips = self.passes(skips)
        h = self.first(self.norm(x.float())).float()
        if self.helper is not None:
            h = self.helper(self, h)
        skips[0], options["seen"] = skips[0] + h, options["seen"] + 1
        notes.kept = h if notes.kept is None else notes.kept + h
        return x + self.second(h.tanh()).float() * self.scale * options["gain"] * notes.gain + skips[-1]


class Network(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.contexts = random.Random(seed).choices(["none", "none", "autocast", "gradients", "catch"], k=3)
        self.requires_grad_(False)

    def forward(self, x, options, notes):
        skips = [x * 2, x + 1]
        for options["block"], block in enumerate(self.blocks):
            with context(self.contexts[options["block"]]):
                x = block(x, skips, options, notes)
        return x + skips[0]


def context(name):
    if name == "autocast":
        return torch.autocast("cpu", torch.bfloat16, enabled=False)
    return {"none": contextlib.nullcontext, "gradients": torch.enable_grad}.get(name, lambda: Catch())()


class Catch:
    def __enter__(self):
        pass

    def __exit__(self, kind, *_):
        return kind is LookupError


EXTENSION = """
    class Extension:
        def __init__(self, net, seed):
            self.net, self.chance, self.log, self.depth = net, random.Random(seed), [], 0
            self.options, self.notes, self.lists = None, None, []

        def act(self, layer, result):
            '''One of many things, by chance. It first logs all that it can see.'''
            chance, options, notes = self.chance, self.options, self.notes
            modes = torch.is_grad_enabled(), torch.is_autocast_cpu_enabled(), torch._C._len_torch_function_stack()
            self.log.append((dict(options), notes.gain, notes.kept is None, modes, getattr(result, "tag", None)))
            if isinstance(result, list):
                self.lists = [result]
            action = chance.randrange(16)
            if action == 0:
                options["gain"] = chance.choice([0.5, 1.0])
            elif action == 1:
                notes.gain = chance.choice([0.5, 1.0])
            elif action == 2:
                notes.kept = None
            elif action == 3 and self.lists:
                self.lists[0].reverse()
            elif action == 4 and self.lists:
                self.lists[0][-1].mul_(0.5)
            elif action == 5:
                chance.choice(self.net.blocks).scale = chance.choice([0.5, 1.0])
            elif action == 6:
                torch.set_grad_enabled(not torch.is_grad_enabled())
            elif action == 7:
                torch.set_autocast_cpu_enabled(not torch.is_autocast_cpu_enabled())
            elif action == 8 and isinstance(result, torch.Tensor):
                result.tag = len(self.log)
            elif action == 9 and not self.depth:
                self.depth += 1
                try:
                    self.net(torch.ones(4, WIDTH), options, notes)
                finally:
                    self.depth -= 1
            elif action == 10 and chance.random() < 0.5:
                raise chance.choice([LookupError, ValueError])
            return result

        def install(self, how, layer):
            if how == "hook":
                layer.register_forward_hook(lambda layer, _, result: self.act(layer, result))
            elif how == "pre-hook":
                layer.register_forward_pre_hook(lambda layer, args: (self.act(layer, args[0]), *args[1:]))
            elif how == "forward":
                inner = layer.forward
                layer.forward = lambda *args: self.act(layer, inner(*args))
            else:
                layer.helper = lambda layer, h: self.act(layer, h)
"""


def outcome(net, extension, x):
    extension.options, extension.notes = options, notes = {"gain": 1.0, "seen": 0}, Notes()
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=False):
        try:
            result = net(x.clone(), options, notes)
        except (LookupError, ValueError):
            result = None
        return [result, notes.kept], (options, notes.gain, torch.is_grad_enabled(), torch.is_autocast_cpu_enabled())


@pytest.mark.filterwarnings("ignore:.*autocast_cpu_enabled")
@pytest.mark.parametrize("seed", range(16))
def test_whatever_foreign_code_does_the_twins_agree(seed):
    chance, nets = random.Random(seed), [od.compile(Network(seed), backend="replay"), Network(seed)]
    extensions = [foreign(EXTENSION, random=random, WIDTH=WIDTH)["Extension"](net, seed) for net in nets]
    graph_calls = eager_calls = 0
    for call in range(14):
        if call in (1, 4, 7):
            how, block = chance.choice(["hook", "pre-hook", "forward", "helper"]), f"blocks.{chance.randrange(3)}"
            path = block + ("" if how == "helper" else chance.choice(["", ".passes", ".first", ".second"]))
            for extension in extensions:
                extension.install(how, extension.net.get_submodule(path))
        x = torch.randn(4, WIDTH)
        with counting() as moved:
            (actual, state), (expected, wanted) = (outcome(each.net, each, x) for each in extensions)
        assert state == wanted and extensions[0].log == extensions[1].log
        met_autocast = any(modes[1] for *_, modes, _ in extensions[1].log) or wanted[-1]
        for ours, theirs in zip(actual, expected, strict=True):
            assert ours is None if theirs is None else error(ours, theirs) < (3e-2 if met_autocast else 2e-5)
        graph_calls, eager_calls = graph_calls + moved.graph_calls, eager_calls + moved.eager_calls
    assert extensions[0].log and graph_calls >= 28 and eager_calls <= graph_calls / 10
