"""Stands in for a card with a stream for copies: a fetched weight is good only until its layer lets go of it."""

import torch

events = []  # "fetch" or "release", each with the layer
_copies = {}


def upload(layer, tensor):
    copy = tensor.clone()
    _copies.setdefault(layer, []).append(copy)
    return copy


def reuse_memory_of(layer):
    """As the next layer's copy would."""
    for copy in _copies.pop(layer, ()):
        data = getattr(copy, "_qdata", copy)
        data.copy_(torch.zeros(data.shape))
