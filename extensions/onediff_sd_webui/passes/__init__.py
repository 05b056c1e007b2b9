"""Exact rewrites of a recorded graph, one a file. Each depends only on the graph, so its result can be cached."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path

import torch
from torch import fx

from ..engines.kernels.products import has_onednn
from ..graph.nodes import drop_unused
from .channels_last import use_channels_last
from .geglu import fuse_geglu
from .no_ops import drop_no_ops
from .onednn import use_onednn
from .repeats import merge_repeats
from .winograd import use_winograd


def simplify(graph: fx.Graph) -> None:
    """The passes that put none of our own kernels into the graph."""
    _apply(graph, drop_no_ops, merge_repeats)


def rewrite(graph: fx.Graph) -> None:
    simplify(graph)
    if has_onednn():
        _apply(graph, use_winograd, fuse_geglu, use_onednn, use_channels_last)


def _apply(graph: fx.Graph, *rewrites: Callable[[fx.Graph], None]) -> None:
    for apply in rewrites:
        apply(graph)
        drop_unused(graph)


@functools.cache
def identity() -> str:
    """Everything beside the graph that decides what `rewrite` gives and what its ops mean."""
    package = Path(__file__).parent.parent
    digest = hashlib.sha256()
    for folder in ("graph", "passes", "engines/kernels"):
        for source in sorted((package / folder).glob("*.py")):
            digest.update(source.read_text(encoding="utf-8").encode())
    return f"{digest.hexdigest()} torch={torch.__version__} onednn={has_onednn()}"
