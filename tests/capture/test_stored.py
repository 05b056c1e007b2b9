"""Values that a call stores on its modules are stored again by its graph, and are never stale."""

import copy
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional

import onediff_sd_webui as od
from helpers import by_graph, by_graphs, counting, error, report_of
from onediff_sd_webui.capture import edits


class Block(nn.Module):
    def __init__(self, store):
        super().__init__()
        self.norm, self.linear, self.store = nn.LayerNorm(4), nn.Linear(4, 4), store
        self.embedding, self.by_length, self.history = None, {}, []
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        return self.store(self, self.linear(self.norm(x)))


def an_embedding(block, x):
    block.embedding = x.sin()
    return x + block.embedding


def the_last_result(block, x):
    before, block.embedding = block.embedding, x.mean(0)
    return x if before is None else x + before


def a_length(block, x):
    block.length = len(x)
    return x * block.length


def a_cache(block, x):
    if len(x) not in block.by_length:
        block.by_length[len(x)] = torch.arange(len(x))[:, None] / 9
    return x + block.by_length[len(x)]


def a_queue(block, x):
    block.history.append(x[-1])
    return x + (block.history.pop(0) if len(block.history) > 1 else 0)


def a_new_dict(block, x):
    block.by_length = {"sum": x.sum(0) + block.by_length.get("sum", 0) / 2, "shape": [*x.shape]}
    return x * block.by_length["sum"]


def a_buffer(block, x):
    block.mean = block.mean.lerp(x.mean(0), 0.5)
    return x - block.mean


def every_other_call(block, x):
    if hasattr(block, "spare"):
        return x + vars(block).pop("spare")
    block.spare = x.amax()
    return x


def behind_a_break(block, x):
    before, block.embedding = block.embedding, x.mean(0)
    return x * 2 if before is None or before.sum() > 0 else x - before


STORES = [
    *(an_embedding, the_last_result, a_length, a_cache, a_queue),
    *(a_new_dict, a_buffer, every_other_call, behind_a_break),
]


class Transformer(nn.Module):
    def __init__(self, store):
        super().__init__()
        self.blocks = nn.ModuleList(Block(store) for _ in range(3))

    def forward(self, x, timestep=None):
        for block in self.blocks:
            x = block(x)
        return x


def stored_in(model):
    names = ("embedding", "by_length", "history", "mean", "length", "spare")
    blocks = [each for each in model.modules() if isinstance(each, Block)]
    return [{name: value for name in names if (value := getattr(each, name, None)) is not None} for each in blocks]


@pytest.mark.parametrize("make", [Block, Transformer])
@pytest.mark.parametrize("store", STORES)
def test_a_later_run_records_nothing_and_every_call_leaves_eagers_values(store, make):
    twin = copy.deepcopy(model := make(store))
    od.compile(model, backend="replay")
    for _ in range(4):
        torch.manual_seed(1)
        with counting() as moved:
            for length in (2, 2, 3, 2, 3, 3):
                assert error(model(x := torch.randn(length, 4)), twin(x)) < 1e-5
                torch.testing.assert_close(stored_in(model), stored_in(twin))
    assert (moved.recordings, moved.eager_calls, moved.graph_calls) == (0, 0, 6 if make is Block else 18)


def test_a_blocks_first_recording_stands_and_teaches_the_other_blocks():
    model = od.compile(Transformer(the_last_result))
    for recordings in (3, 3, 0):
        with counting() as moved:
            by_graphs(3, model, torch.randn(2, 4))
        assert moved.recordings == recordings


@pytest.mark.parametrize("seed", range(4))
def test_other_code_may_change_what_was_stored(seed):
    changes = [
        lambda block: setattr(block, "embedding", None),
        lambda block: setattr(block, "embedding", torch.full((4,), 3.0)),
        lambda block: setattr(block, "embedding", block.linear.bias.detach()),
        lambda block: block.embedding is None or block.embedding.mul_(2),
    ]
    draw, twin = random.Random(seed), copy.deepcopy(model := Transformer(the_last_result))
    od.compile(model, backend="replay")
    by_graphs(3, model, x := torch.ones(2, 4))
    twin(x)
    for _ in range(20):
        change, position = draw.choice(changes), draw.randrange(3)
        for each in (model, twin):
            change(each.blocks[position])
        x = torch.randn(2, 4)
        assert error(by_graphs(3, model, x), twin(x)) < 1e-5


class Causal(nn.Module):
    """Keeps its last frame for the next chunk: in the caller's list if it gets one, or else for each thread."""

    def __init__(self):
        super().__init__()
        self.norm, self.convolution, self.last = nn.GroupNorm(1, 2), nn.Conv1d(2, 2, 2), {}

    def forward(self, x, cache=None, position=None):
        cache, position = (self.last, threading.get_ident()) if cache is None else (cache, position)
        x, before = self.norm(x), cache.get(position)
        cache[position] = x[..., -1:]
        return self.convolution(functional.pad(x, (1, 0)) if before is None else torch.cat([before, x], -1))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Causal() for _ in range(2))

    def forward(self, x, cache):
        for position, block in enumerate(self.blocks):
            x = block(x, cache, position)
        return x


class StreamingDecoder(Decoder):
    def forward(self, video):
        frames = torch.empty_like(video)
        for start in range(0, video.shape[-1], 2):
            frames[..., start : start + 2] = super().forward(video[..., start : start + 2].contiguous(), None)
        for block in self.blocks:
            del block.last[threading.get_ident()]
        return frames


def in_chunks(decoder, video):
    cache = {}
    return torch.cat([decoder(chunk.contiguous(), cache) for chunk in video.split(2, -1)], -1)


@pytest.mark.parametrize(
    ("make", "decode", "most_held_twice", "graphs_for_a_chunk"),
    [(Decoder, in_chunks, 1 << 10, 1), (Decoder, in_chunks, 8, 2), (StreamingDecoder, nn.Module.__call__, 1 << 10, 2)],
)
def test_a_longer_video_needs_no_further_graph(make, decode, most_held_twice, graphs_for_a_chunk, monkeypatch):
    monkeypatch.setattr(edits, "MOST_HELD_TWICE", most_held_twice)
    twin = copy.deepcopy(decoder := make())
    od.compile(decoder, backend="replay")
    for chunks in (3, 3, 20):
        with counting() as moved:
            assert error(decode(decoder, video := torch.randn(1, 2, 2 * chunks)), decode(twin, video)) < 1e-5
    assert (moved.compiles, moved.recordings, moved.eager_calls) == (0, 0, 0)
    assert 19 * graphs_for_a_chunk <= moved.graph_calls <= 20 * graphs_for_a_chunk
    assert not report_of(decoder).left_out and not report_of(decoder).patched


def test_a_value_that_is_stored_for_one_thread_is_not_stored_for_another():
    def first_chunk():
        model.blocks[0].last.clear()
        with torch.no_grad():
            by_graph(model.blocks[0], torch.randn(1, 2, 2))
        return list(model.blocks[0].last) == [threading.get_ident()]

    model = od.compile(Decoder())
    with ThreadPoolExecutor(1) as other:
        assert first_chunk() and first_chunk() and other.submit(first_chunk).result()
