"""Plain objects and closures among a region's arguments."""

import pytest
import torch
from torch import nn

import onediff_sd_webui as od
from helpers import by_graph, by_graphs, counting, error, foreign


class KeptKeys:
    def __init__(self):
        self.keys, self.gain = None, 1.0

    def join(self, keys):
        if self.keys is None:
            self.keys = keys * 2
        return torch.cat([self.keys * self.gain, keys])


def attend(x, kept):
    return kept.join(x.sin()).sum(0)


def test_an_object_may_hold_tensors_and_be_given_new_ones():
    compiled = od.compile(attend)
    for recordings in (2, 0):
        ours, plain = KeptKeys(), KeptKeys()
        with counting() as moved:
            for x in torch.randn(3, 4, 8):
                assert error(by_graph(compiled, x, ours), attend(x, plain)) < 1e-6
        assert moved.recordings == recordings and error(ours.keys, plain.keys) < 1e-6


@pytest.mark.parametrize("change", ["an attribute", "a method"])
def test_a_change_to_an_object_or_to_its_class_takes_effect(change, monkeypatch):
    compiled, kept, x = od.compile(attend), KeptKeys(), torch.randn(4, 8)
    kept.keys = torch.randn(2, 8)
    before = by_graph(compiled, x, kept)
    if change == "an attribute":
        kept.gain = 3.0
    else:
        monkeypatch.setattr(KeptKeys, "join", lambda self, keys: keys)
    assert error(by_graph(compiled, x, kept), attend(x, kept)) < 1e-6 < error(before, attend(x, kept))


def test_an_object_that_the_model_knows_by_identity_is_not_taken_for_an_equal_one():
    default = KeptKeys()
    compiled = od.compile(lambda x, kept: x * (2 if kept is default else 3))
    assert [compiled(torch.ones(1), each).item() for each in (KeptKeys(), default)] == [3, 2]


def test_an_object_that_holds_itself_keeps_the_call_eager(caplog):
    kept = KeptKeys()
    kept.owner = kept
    assert od.compile(lambda x, kept: x * kept.gain)(torch.ones(1), kept).item() == 1 and "holds itself" in caplog.text


def test_a_list_that_is_returned_is_the_very_one():
    compiled, given = od.compile(lambda x, items: (x + 1, items)), [1]
    assert all(compiled(torch.ones(1), given)[1] is given for _ in range(2))


def test_an_attribute_of_a_tensor_is_read_and_written_as_without_graphs():
    def tagged(x, gain):
        x.gain = gain
        return x

    reading, writing = od.compile(lambda x: x * getattr(x, "gain", 1)), od.compile(lambda x: tagged(x + 1, 5))
    inputs = torch.ones(1), tagged(torch.ones(1), 2), tagged(torch.ones(1), torch.tensor(3.0))
    assert [by_graph(reading, each).item() for each in inputs] == [1, 2, 3]
    assert [writing(torch.ones(1)).gain for _ in range(2)] == [5, 5]


def test_a_closures_tensors_are_inputs():
    def modulation(shift, scale):
        return lambda x: x * scale + shift

    compiled = od.compile(lambda x, modulate: modulate(x.sin()))
    with counting() as moved:
        for scale in (2, 2, 3):
            x, shift = torch.randn(2, 8)
            assert error(by_graph(compiled, x, modulation(shift, scale)), x.sin() * scale + shift) < 1e-6
    assert moved.recordings == 2


def test_a_closure_that_counts_its_calls_runs_every_time():
    calls = 0

    def count(x):
        nonlocal calls
        calls += 1
        return x * calls

    compiled = od.compile(lambda x, function: function(x))
    assert [compiled(torch.ones(1), count).item() for _ in range(3)] == [1, 2, 3]


def test_a_foreign_closure_divides_only_the_calls_that_are_given_it():
    class Model(nn.Sequential):
        def forward(self, x, between):
            return self[1](between(self[0](x)))

    model, x = od.compile(Model(nn.Linear(8, 8), nn.Linear(8, 8))), torch.ones(8)
    extension = foreign("def between(x): log.append(1); return x", log=[])
    model(x, extension["between"])
    by_graphs(2, model, x, extension["between"]), by_graph(model, x, lambda x: x)
    assert extension["log"] == [1, 1]
