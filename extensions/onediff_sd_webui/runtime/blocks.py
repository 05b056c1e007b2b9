"""Which parts of a model are regions of their own.

A single linear layer, convolution or ungated feed-forward has nothing to fuse. It gets a graph only on a CPU or for a
mode that rewrites it.
"""

import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from torch import nn

from ..capture.host import Host
from ..capture.low_rank import is_lora_layer
from ..capture.patches import UNDER_TORCH_COMPILE, Patched
from ..capture.vouched import Way
from ..graph.nodes import TIMESTEP

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_SMALLEST_WEIGHT = 1 << 13  # elements; in a block, a smaller layer takes less time than its guards
Paths = Iterator[tuple[str, nn.Module]]


def blocks_in(module: nn.Module, prefix: str = "") -> Paths:
    """The outermost ResBlocks, transformers and upsamplers. Most are known by a norm layer of their own."""
    for name, child in module.named_children():
        is_stacked = isinstance(module, _CONTAINERS) and _joins_parts(child)
        if not isinstance(child, _CONTAINERS) and (is_stacked or _owns_a_norm(child) or _is_an_upsampler(child)):
            yield prefix + name, child
        else:
            yield from blocks_in(child, f"{prefix}{name}.")


def exposed_in(model: nn.Module) -> list[nn.Module]:
    """Its blocks and the modules outside them, whose hooks and patches see what passes between blocks."""
    blocks = {block for _, block in blocks_in(model)}
    inside = {each for block in blocks for each in block.modules()} - blocks
    return [each for each in model.modules() if each not in inside]


def layers_in(
    module: nn.Module,
    blocks: Collection[nn.Module],
    host: Host,
    is_wrapped: Callable[[nn.Module], object],
    takes_single_layers: Callable[[nn.Module], bool],
    prefix: str = "",
    is_nested: bool = False,
) -> Paths:
    """All that is worth a region in a divided module, at any depth, since other code may call any of it.

    A block is left to divide itself, unless it has no region because another tool has wrapped it.
    """
    for name, child in module.named_children():
        vouched, is_foreign = host.vouch_for(child), bool(is_wrapped(child))
        is_the_hosts = vouched and vouched.way is not Way.LEND and not child._modules
        if (child in blocks and not is_foreign) or is_lora_layer(child) or is_the_hosts:
            continue
        if matmuls := _bare_matmuls_in(child):
            is_small = is_nested and all(each.weight.numel() < _SMALLEST_WEIGHT for each in matmuls)
            if is_small or not all(map(takes_single_layers, matmuls)):
                continue
        is_worth = matmuls or (_does_several_things(child) and not any(each in blocks for each in child.modules()))
        if is_worth and not is_foreign:
            yield prefix + name, child
        inside = f"{prefix}{name}.", is_nested or is_foreign
        yield from layers_in(child, blocks, host, is_wrapped, takes_single_layers, *inside)


def stack_of(model: nn.Module, blocks: Mapping[str, nn.Module], host: Host) -> frozenset[nn.Module]:
    """A diffusion transformer's repeated blocks, and none for any other model. `blocks` are by their paths."""
    names = inspect.signature(type(model).forward).parameters
    if not names.keys() & host.parameters[TIMESTEP] or any(isinstance(each, nn.GroupNorm) for each in model.modules()):
        return frozenset()
    listed = (block for path, block in blocks.items() if any(map(str.isdecimal, path.split("."))))
    return frozenset(each for each in listed if _owns_a_norm(each) or _joins_parts(each))


def into_blocks(transformer: nn.Module) -> Patched:
    """Its division, which is made anew whenever other code takes one of its blocks over."""
    blocks = {path: vars(block) for path, block in blocks_in(transformer)}

    def entrances() -> list[object]:
        return [(each.get("forward"), each.get("_compiled_call_impl")) for each in blocks.values()]

    taken = {path: UNDER_TORCH_COMPILE for path, each in blocks.items() if each.get("_compiled_call_impl")}
    before = entrances()
    return Patched("it is a transformer", taken, lambda: entrances() == before)


def _bare_matmuls_in(module: nn.Module) -> list[Any]:
    """Its layers, if it is a single one or a feed-forward without a gate. A graph has nothing to fuse in those."""
    layers = [each for each in module.modules() if _is_linear(each) or isinstance(each, (nn.Conv2d, nn.Conv3d))]
    names = " ".join(type(each).__name__ for each in module.modules())
    is_plain = names.startswith(("FeedForward", "MLP")) and len(layers) == 2 and not re.search("GLU|Norm", names)
    return layers if is_plain or layers == [module] else []


def _is_linear(module: nn.Module) -> bool:
    """Some hosts' linear layers are no `nn.Linear`."""
    has_the_form = "in_features" in vars(module) and module._parameters.get("weight") is not None
    return isinstance(module, nn.Linear) or has_the_form


def _does_several_things(module: nn.Module) -> bool:
    if type(module).forward is nn.Module.forward:  # such as a ModuleList
        return False
    if isinstance(module, nn.Sequential) or module._modules:
        return any(True for _ in module.parameters())
    return not any(kind.__module__.startswith("torch.nn.") for kind in type(module).__mro__[:-2])


def _is_an_upsampler(module: nn.Module) -> bool:
    """Their convolutions are a UNet's largest."""
    is_named_so = any(word in type(module).__name__ for word in ("Upsample", "Resample"))
    return is_named_so and any(isinstance(layer, (nn.Conv2d, nn.Conv3d)) for layer in _layers_of(module))


def _joins_parts(module: nn.Module) -> bool:
    """As a block does that calls norm functions around its attention and its feed-forward, and holds no stack."""
    parts = [each for each in module.children() if any(map(_is_a_matmul, each.modules())) and each._modules]
    if len(parts) < 2 or type(module).forward is nn.Module.forward:
        return False
    return not any(any(blocks_in(each)) for each in module.modules() if isinstance(each, _CONTAINERS))


def _is_a_matmul(layer: nn.Module) -> bool:
    """Some hosts' linear layers are no `nn.Linear`."""
    return hasattr(layer, "in_features")


def _owns_a_norm(module: nn.Module) -> bool:
    return any("Norm" in type(layer).__name__.replace("_norm", "Norm") for layer in _layers_of(module))


def _layers_of(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from child if isinstance(child, nn.Sequential) else [child]
