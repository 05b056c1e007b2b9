"""Rewrites of a recorded graph, one a file, all exact. Each depends only on the graph, so it can be cached."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from torch import fx

from ..graph.nodes import PROMPT, TIMESTEP, drop_unused, input_for, main_device
from ..kernels.products import has_onednn
from .attention_ways import Ways as Ways
from .attention_ways import use_attention_ways
from .bias_residual import join_bias_and_residual
from .channels_last import use_channels_last
from .geglu import fuse_geglu
from .half_norms import narrow_norms
from .halves import share_halves
from .host_calls import host_calls_in, last_reads, refuse_later_reads
from .no_ops import drop_no_ops
from .onednn import use_onednn
from .own_results import skip_copies_of_results
from .patterns import is_a_transformers_block
from .projections import bytes_left_to_derive, merge_projections
from .repeats import merge_repeats
from .swish import spell_silu
from .text import hoist_text
from .upsampling import fold_upsampling
from .winograd import use_winograd

Pass = Callable[[fx.Graph], None]


@dataclasses.dataclass(frozen=True)
class Late:
    """A mode's pass that runs after the engine's, on the matmuls as those leave them."""

    apply: Pass

    def __call__(self, graph: fx.Graph, /) -> None:
        self.apply(graph)


def simplify(graph: fx.Graph) -> None:
    """The passes that put none of our own kernels into the graph."""
    _apply(graph, drop_no_ops, merge_repeats, spell_silu)


def rewrite(
    graph: fx.Graph,
    *,
    is_block: bool = False,
    attention: Ways | None = None,
    of_modes: Sequence[Pass] = (),
    of_engine: Sequence[Pass] = (),
) -> None:
    """`is_block`: it is one of a step's many graphs. Only the first has latents whose halves may be equal."""
    reads = last_reads(graph)
    simplify(graph)
    on_gpu = main_device(graph).type == "cuda"
    if on_gpu:
        _apply(graph, narrow_norms)
    if not input_for(graph, PROMPT):  # which has a stage of its own
        _apply(graph, hoist_text)
    has_latents = not is_block or input_for(graph, TIMESTEP)
    if has_latents and not host_calls_in(graph):  # its second way would read weights after their release
        _apply(graph, share_halves)
    _apply(graph, *(each for each in of_modes if not isinstance(each, Late)))
    _apply(graph, functools.partial(use_attention_ways, ways=attention or {}))
    if on_gpu:
        _apply(graph, functools.partial(fold_upsampling, keeps_weights=not is_block))
        if not is_block:
            _apply(graph, functools.partial(merge_projections, budget=bytes_left_to_derive(graph)))
        elif is_a_transformers_block(graph):  # the first blocks use the model's budget up, and the others do without
            _apply(graph, merge_projections)
        _apply(graph, join_bias_and_residual)
    _apply(graph, *of_engine, *(each for each in of_modes if isinstance(each, Late)))
    if has_onednn():
        _apply(graph, use_winograd, fuse_geglu, use_onednn, use_channels_last)
    if is_block:
        _apply(graph, skip_copies_of_results)
    refuse_later_reads(graph, reads)


def _apply(graph: fx.Graph, *rewrites: Pass) -> None:
    for apply in rewrites:
        apply(graph)
        drop_unused(graph)
