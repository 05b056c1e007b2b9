"""Prepares `transformer_options` for a graph. That argument carries patches, and notes for them to read."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from torch import nn

from ...capture.holes import Hole
from ...graph.nodes import Ineligible

NAME = "transformer_options"
_ON_NORMS, _ON_ATTENTION = "group_norm_wrapper", "optimized_attention_override"
_ON_THE_WHOLE = ("block_modifiers", "block_inner_modifiers")
_PATCH_KEYS = frozenset({"patches", "patches_replace", _ON_NORMS, _ON_ATTENTION, *_ON_THE_WHOLE})
_FOR_THE_SAMPLER = frozenset({"callbacks", "wrappers"})
# The model's own code names these, but only to pass them to patches.
_WHEREABOUTS = frozenset({"activations_shape", "block", "block_index", "original_shape", "transformer_index"})
_BETWEEN_BLOCKS = frozenset(
    {"input_block_patch", "input_block_patch_after_skip", "output_block_patch", "emb_patch", "post_input"}
    | {"forward_timestep_embed_patch", "dit", "double_block", "single_block"}
)
Options = dict[str, Any]


def without_notes(options: Options, named: frozenset[str]) -> Options:
    """For a call that runs no patch. It keeps what is `named` in the model's code."""
    return {
        key: options[key]
        for key in options
        if key in named and key not in _PATCH_KEYS | _FOR_THE_SAMPLER | _WHEREABOUTS
    }


def with_holes(options: Options, describe: Callable[[Any], str]) -> Options:
    def as_holes(kind: str, patches: Any) -> Any:
        if isinstance(patches, dict):
            return {key: as_holes(key if isinstance(key, str) else kind, each) for key, each in patches.items()}
        if isinstance(patches, list):
            return [as_holes(kind, each) for each in patches]
        is_bare = callable(patches) and not isinstance(patches, Hole)
        return Hole(patches, f"it is a patch ({kind}: {describe(patches)})") if is_bare else patches

    kept = (key for key in options if key not in _FOR_THE_SAMPLER)
    return {key: as_holes(key, options[key]) if key in _PATCH_KEYS else options[key] for key in kept}


def refuse_wrappers(options: Options, describe: Callable[[Any], str]) -> None:
    """Those that run inside the model's `forward`, around all of it."""
    for wrappers in options.get("wrappers", {}).get("diffusion_model", {}).values():
        for wrapper in wrappers:
            raise Ineligible(f"other code runs in it ({describe(wrapper)})")


def has_patches(options: Options, module: nn.Module, is_whole: bool) -> bool:
    """Whether a call of this model or block could run one."""
    if options.get(_ON_NORMS) or (is_whole and any(map(options.get, _ON_THE_WHOLE))):
        return True
    if hasattr(module, "in_layers"):  # a ResBlock
        return False
    return _ON_ATTENTION in options or any(is_whole or is_here for is_here in _patches_in(options))


def _patches_in(options: Options) -> Iterator[bool]:
    """For each, whether it lies in the block that is running."""
    for kind, patches in options.get("patches", {}).items():
        yield from (kind not in _BETWEEN_BLOCKS for _ in patches)
    for kind, by_place in options.get("patches_replace", {}).items():
        for place in by_place:
            is_here = not isinstance(place, tuple) or place[:2] == options.get("block", place[:2])
            yield is_here and kind not in _BETWEEN_BLOCKS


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
