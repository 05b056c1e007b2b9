"""Keeps a compiled model in step with `.to()` and with accelerate's CPU offload."""

from typing import Any

from torch import nn

from ...engines.registry import ENGINES
from ...runtime.model import CompiledModel


class _Apply:
    """Stands in for `Module._apply`, through which every move passes."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        before = self._whereabouts()
        result = type(self._module)._apply(self._module, *args, **kwargs)
        model = CompiledModel.of(self._module)
        if model is not None and self._whereabouts() != before:
            model.memory.free()
            if model.latest and model.latest.settings.capture_lasts:
                ENGINES.free_memory()
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module gets the plain method."""
        return getattr, (self._module, "_apply")

    def _whereabouts(self) -> Any:
        return next(((weight.device, weight.dtype) for weight in self._module.parameters()), None)


def free_memory_on_moves(module: nn.Module) -> None:
    """Or what was derived from its weights would stay on the GPU that they leave."""
    vars(module)["_apply"] = _Apply(module)


def stop_watching(module: nn.Module) -> None:
    if isinstance(vars(module).get("_apply"), _Apply):
        del vars(module)["_apply"]
