"""Which parts of a model are regions of their own."""

import inspect
from collections.abc import Callable, Iterator, Mapping

from torch import nn

from ..capture.host import Host
from ..graph.nodes import TIMESTEP

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def blocks_in(
    module: nn.Module, is_wrapped: Callable[[nn.Module], object], prefix: str = "", in_a_wrapper: bool = False
) -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that own a norm layer, which are the ResBlocks and transformers, and the upsamplers.

    Where another tool has wrapped one, the layers inside it take its place.
    """
    in_a_wrapper = in_a_wrapper or bool(is_wrapped(module))
    for name, child in module.named_children():
        is_block = not isinstance(child, _CONTAINERS) and (_owns_a_norm(child) or _is_an_upsampler(child))
        if is_block or (in_a_wrapper and _gains_alone(child)):
            yield prefix + name, child
        if not is_block or is_wrapped(child):
            yield from blocks_in(child, is_wrapped, f"{prefix}{name}.", in_a_wrapper)


def stack_of(model: nn.Module, blocks: Mapping[str, nn.Module], host: Host) -> frozenset[nn.Module]:
    """A diffusion transformer's repeated blocks, and none for any other model. `blocks` are by their paths."""
    names = inspect.signature(type(model).forward).parameters
    if not names.keys() & host.parameters[TIMESTEP] or any(isinstance(each, nn.GroupNorm) for each in model.modules()):
        return frozenset()
    listed = (block for path, block in blocks.items() if any(map(str.isdecimal, path.split("."))))
    return frozenset(filter(_owns_a_norm, listed))


def _gains_alone(layer: nn.Module) -> bool:
    """A GPU runs a single layer on the same kernel with a graph as without one."""
    return isinstance(layer, (nn.Conv2d, nn.Linear)) and type(layer.weight) is nn.Parameter and layer.weight.is_cpu


def _is_an_upsampler(module: nn.Module) -> bool:
    """Their convolutions are a UNet's largest."""
    is_named_so = any(word in type(module).__name__ for word in ("Upsample", "Resample"))
    return is_named_so and any(isinstance(layer, (nn.Conv2d, nn.Conv3d)) for layer in _layers_of(module))


def _owns_a_norm(module: nn.Module) -> bool:
    return any("Norm" in type(layer).__name__.replace("_norm", "Norm") for layer in _layers_of(module))


def _layers_of(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from child if isinstance(child, nn.Sequential) else [child]
