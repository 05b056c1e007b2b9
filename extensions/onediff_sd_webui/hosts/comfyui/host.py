"""What the runtime must know about ComfyUI, beyond its model code."""

import contextlib
import os
import sys
from collections.abc import Hashable, Iterable, Iterator
from types import CodeType
from typing import Any

from comfy import model_management
from torch import nn

from ...capture.host import Sampling
from ...capture.vouched import Vouched, Way
from ...graph.nodes import Ineligible
from ..patchers.host import PatchedModels
from ..patching import wrapped
from .int8_weights import int8_layer

_PREFETCH = "comfy.model_prefetch"  # older versions lack it
_COMPILER, _COMPILER_SWITCH = "malloc_graph_begin", "malloc_graph_enabled"
_COMPILER_IS_ON = "ComfyUI's own compiler is on, and this version of it cannot be paused"


class ComfyUI(PatchedModels):
    package = "comfy"
    prefetchers = ("make_prefetch_queue", "prefetch_queue_pop")

    def __init__(self) -> None:
        self.present = Sampling(None, None)
        self.weights_stay = True  # until the present pass ends
        self.passes = 0
        self._compiler_is_on = False

    def device(self) -> str:
        return str(model_management.get_torch_device())

    def vouch_for(self, module: nn.Module) -> Vouched | None:
        vouched = super().vouch_for(module)
        is_its_own = vouched and vouched.way is Way.CALL and type(module).__module__ == "comfy.ops"
        return vouched._replace(int8=int8_layer(module)) if vouched and is_its_own else vouched

    def keeps_weights(self, patcher: Any) -> bool:
        """Whether all of this loaded model's weights stay where they are while it runs."""
        is_dynamic = hasattr(patcher, "is_dynamic") and patcher.is_dynamic()
        return not (is_dynamic or patcher.model.model_lowvram)

    @contextlib.contextmanager
    def without_its_compiler(self) -> Iterator[None]:
        """The Comfy Compiler replays each block's allocations, and crashes on others. Dynamic VRAM stays on."""
        prefetch, before = sys.modules.get(_PREFETCH), self._compiler_is_on
        has_switch = hasattr(prefetch, _COMPILER_SWITCH)
        is_dynamic = getattr(sys.modules.get("comfy.memory_management"), "aimdo_enabled", False)
        try:
            self._compiler_is_on = is_dynamic and hasattr(prefetch, _COMPILER) and not has_switch
            with wrapped(prefetch, _COMPILER_SWITCH, _never) if has_switch else contextlib.nullcontext():
                yield
        finally:
            self._compiler_is_on = before

    def token(self) -> Hashable:
        # Newer layers look for a Cancel on each call. An Exception would count as the guards' own failure.
        is_cancelled = model_management.interrupt_processing
        if is_cancelled and not issubclass(model_management.InterruptProcessingException, Exception):
            model_management.throw_exception_if_processing_interrupted()
        if self._compiler_is_on:
            raise Ineligible(_COMPILER_IS_ON)
        return None

    def cancel_prefetch(self, layers: Iterable[nn.Module]) -> None:
        """A prefetched weight that did not fit gets its LoRA in place, once more on each fetch."""
        if own := [layer for layer in layers if "_prefetch" in vars(layer)]:
            # The whole block's, since the next fetch would overwrite the buffer in which the others wait.
            prefetch = sys.modules[_PREFETCH]
            clean_up, queued = prefetch.cleanup_prefetched_modules, _modules_in(prefetch.PREFETCH_QUEUES)
            clean_up(*(None, [*own, *queued])[-clean_up.__code__.co_argcount :])  # older ones take no block

    def first_fetch_differs(self, layer: nn.Module) -> bool:
        """Dynamic VRAM hands out a newly merged weight as it is, and keeps it rounded to the checkpoint's format."""
        return getattr(layer, "weight_lowvram_function", None) is not None

    def weights_version(self) -> Hashable:
        return self.passes if self.weights_stay else None

    def sampling(self) -> Sampling:
        return self.present

    def is_interrupted(self) -> bool:
        return bool(model_management.processing_interrupted())

    def describe(self, code: CodeType, namespace: dict[str, Any]) -> str:
        for name in ("custom_nodes", "comfy_extras"):  # ComfyUI names their modules by their absolute paths
            _, folder, rest = code.co_filename.rpartition(f"{name}{os.sep}")
            if folder:
                return f"{code.co_name} in {folder}{rest}"
        return super().describe(code, namespace)


def _modules_in(nested: Any) -> Iterator[nn.Module]:
    if isinstance(nested, nn.Module):
        yield nested
    for each in nested if isinstance(nested, (list, tuple)) else ():
        yield from _modules_in(each)


def _never(*_: Any, **__: Any) -> bool:
    return False
