"""Prepares `transformer_options` for a graph. That argument carries patches, and notes for them to read."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from torch import nn

from ...capture.patches import Patched
from ...runtime.blocks import blocks_in
from . import overrides

NAME = "transformer_options"
IS_A_PATCH, HAS_A_PATCH = "it is a patch", "it has a patch"  # said of one between blocks, and of a layer that runs one
_WRAPPER = "wrapper"
_ON_NORMS, _ON_ATTENTION = "group_norm_wrapper", overrides.KEY
_IN_SEQUENCES = "block_inner_modifiers"
_ON_THE_WHOLE = ("block_modifiers", _IN_SEQUENCES)
_PATCH_KEYS = frozenset({"patches", "patches_replace", _ON_NORMS, _ON_ATTENTION, *_ON_THE_WHOLE})
_FOR_THE_SAMPLER = frozenset({"callbacks", "wrappers"})
# The model's own code names these, but only to pass them to patches.
_WHEREABOUTS = frozenset({"activations_shape", "block", "block_index", "original_shape", "transformer_index"})
_NOTES = _PATCH_KEYS | _FOR_THE_SAMPLER | _WHEREABOUTS
_BETWEEN_BLOCKS = frozenset(
    {"input_block_patch", "input_block_patch_after_skip", "output_block_patch", "emb_patch", "post_input"}
    | {"forward_timestep_embed_patch", "dit", "double_block", "single_block"}
)
Options = dict[str, Any]


def without_notes(options: Options, named: frozenset[str]) -> Options:
    """For a call that runs no patch. It keeps what is `named` in the model's code."""
    kept = {key: options[key] for key in options if key in named and key not in _NOTES}
    if options.get(_ON_ATTENTION):
        kept[_ON_ATTENTION] = overrides.follow(options)
    return kept


def may_hold_patches(options: Options) -> bool:
    """Quick, since each block asks on each step."""
    return not _PATCH_KEYS.isdisjoint(options) or "diffusion_model" in options.get("wrappers", ())


def refuse_patches(options: Options, module: nn.Module, is_whole: bool, describe: Callable[[Any], str]) -> None:
    """If a call of this model, block or layer could run one."""
    layers: dict[str, str] = {}
    for kind, patch in _patches_in(options, module, is_whole):
        if (path := kind if kind in _BETWEEN_BLOCKS or kind in (*_ON_THE_WHOLE, _WRAPPER) else "") not in layers:
            layers[path] = f"{IS_A_PATCH if path else HAS_A_PATCH} ({kind}: {describe(patch)})"
    if not layers:
        return
    cause = next(iter(layers.values()))
    if not is_whole:
        layers.pop(_IN_SEQUENCES, None)  # the whole model has named it
    elif any(blocks_in(module)):
        layers.pop("", None)  # the blocks that it reaches name themselves
    raise Patched(cause, layers)


def _patches_in(options: Options, module: nn.Module, is_whole: bool) -> Iterator[tuple[str, Any]]:
    """Each with its kind."""
    if is_whole:
        for wrappers in options.get("wrappers", {}).get("diffusion_model", {}).values():
            yield from ((_WRAPPER, each) for each in wrappers)
        yield from ((kind, each) for kind in _ON_THE_WHOLE for each in options.get(kind) or ())
    elif isinstance(module, nn.Sequential):  # Forge's, around a single convolution; one with blocks has no region
        yield from ((_IN_SEQUENCES, each) for each in options.get(_IN_SEQUENCES) or ())
        return
    if options.get(_ON_NORMS):
        yield _ON_NORMS, options[_ON_NORMS]
    if hasattr(module, "in_layers"):  # a ResBlock
        return
    if _ON_ATTENTION in options and (is_whole or hasattr(module, "transformer_blocks")):  # they note its whereabouts
        yield _ON_ATTENTION, overrides.original(options[_ON_ATTENTION])
    if type(module).__name__ == "CrossAttention" and hasattr(module, "to_out"):  # its block runs the patches
        return
    for kind, patches in options.get("patches", {}).items():
        yield from ((kind, each) for each in patches if is_whole or kind not in _BETWEEN_BLOCKS)
    for kind, by_block in options.get("patches_replace", {}).items():
        for block, patch in by_block.items():
            is_here = not isinstance(block, tuple) or block[:2] == options.get("block", block[:2])
            if is_whole or (is_here and kind not in _BETWEEN_BLOCKS):
                yield kind, patch


def words_named_in(module: nn.Module, is_model_code: Callable[[str], bool]) -> frozenset[str]:
    """The quoted words in the files of its classes, and in those of the functions that these import."""
    files = {kind.__module__ for kind in {type(each) for each in module.modules()} for kind in kind.__mro__}
    files = set(filter(is_model_code, files))
    imported = (each for name in files for each in list(vars(sys.modules[name]).values()))
    files |= {each.__module__ for each in imported if type(each) is FunctionType and is_model_code(each.__module__)}
    return frozenset().union(*map(_words_in, files))


@functools.cache
def _words_in(name: str) -> frozenset[str]:
    return frozenset(re.findall(r"""["'](\w+)["']""", inspect.getsource(sys.modules[name])))


def step_skipper(model_options: Options) -> str | None:
    if "easycache" in model_options.get(NAME, {}):
        return "EasyCache"
    return "Spectrum" if "spectrum" in getattr(model_options.get("model_function_wrapper"), "__name__", "") else None
