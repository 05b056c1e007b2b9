"""What the runtime must know about models that are patched through `transformer_options`."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Collection
from types import CodeType, FrameType, MappingProxyType
from typing import Any

import torch
from torch import nn

from ...capture.attention import AttentionSpan
from ...capture.host import Args, Host, Kwargs, Sampling, Trust, package_of
from ...capture.patches import describe_callable
from ...capture.vouched import Vouched
from ...graph.nodes import LATENTS, TIMESTEP
from ...runtime.model import CompiledModel
from ..attention import ATTENTION_HELPERS
from ..patching import wrapped
from . import attention, loading, options

_HOST_FILES = frozenset(
    {"memory_management", "model_management", "model_prefetch", "ops", "patcher_extension", "quant_ops", "rmsnorm"}
    | {"stream", "utils", "attention", "sub_quadratic_attention"}
)
_MODEL_FOLDERS = frozenset({"cldm", "ldm", "nn"})
_PREDICTS_V = {"EPS.calculate_denoised": False, "V_PREDICTION.calculate_denoised": True}


class PatchedModels(Host):
    package: str  # of the host's model code
    ignored_attributes = Host.ignored_attributes | loading.BOOKKEEPING | {"comfy_patched_weights", "last_z_shape"}
    layer_functions = loading.FUNCTIONS
    parameters = MappingProxyType({LATENTS: ("x",), TIMESTEP: ("timesteps", "timestep", "t")})

    def device(self) -> str:
        raise NotImplementedError

    def is_model_code(self, name: object) -> bool:
        package, folder, *_ = f"{name}.".split(".")
        is_a_helper = str(name).endswith("sub_quadratic_attention")
        return package == self.package and (folder in _MODEL_FOLDERS or str(name).endswith(".cldm")) and not is_a_helper

    def trust(self, code: CodeType, namespace: dict[str, Any], model_packages: Collection[str]) -> Trust:
        name = str(namespace.get("__name__"))
        if package_of(name) in ATTENTION_HELPERS:
            return Trust.LIBRARY
        if self.is_model_code(name):
            return Trust.MODEL
        file = name.rpartition(".")[2]
        is_known = file in _HOST_FILES or file.startswith("operations")
        is_the_hosts = is_known and package_of(name) in (self.package, "modules_forge")
        return Trust.HOST if is_the_hosts else super().trust(code, namespace, ())

    def is_attention(self, code: CodeType) -> bool:
        return attention.is_attention(code)

    def attention_span(self, frame: FrameType) -> AttentionSpan | None:
        return attention.span_of(frame)

    def vouch_for(self, module: nn.Module) -> Vouched | None:
        if module._parameters.get("weight") is None:
            return super().vouch_for(module)
        return loading.vouch_for(module, self.package, self.device()) or super().vouch_for(module)

    def graph_arguments(self, module: nn.Module | None, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        if module is None:
            return args, kwargs
        names = _parameters_of(type(module).forward)
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        if isinstance(given.get("control"), dict):  # a UNet empties these lists
            given["control"] = {place: list(residuals) for place, residuals in given["control"].items()}
        given.pop("control_model", None)  # Forge passes it, and nothing reads it
        if isinstance(notes := given.get(options.NAME), dict):
            if options.may_hold_patches(notes):
                describe, is_whole = functools.partial(describe_callable, self), CompiledModel.of(module) is not None
                options.refuse_patches(notes, module, is_whole, describe)
            if type(module).__name__ == "SpatialTransformer":
                _note_whereabouts(module, args, notes)
            given[options.NAME] = options.without_notes(notes, self._words_named_in(module))
        by_position = (*map(given.pop, names[: len(args)]), *args[len(names) :])
        return by_position, given

    def _words_named_in(self, module: nn.Module) -> frozenset[str]:
        if (words := self._words.get(module)) is None:
            words = self._words[module] = options.words_named_in(module, self.is_model_code)
        return words

    @functools.cached_property
    def _words(self) -> weakref.WeakKeyDictionary[nn.Module, frozenset[str]]:
        return weakref.WeakKeyDictionary()

    def less_our_memory(self, manager: Any, bytes_held: Callable[[], int]) -> contextlib.AbstractContextManager[None]:
        """Meanwhile the host's plans allow for VRAM that we hold, although torch counts it as free."""

        def less_ours(free_memory: Callable[..., Any], dev: Any = None, torch_free_too: bool = False) -> Any:
            total, in_torch = free_memory(dev, True)
            ours = min(in_torch, bytes_held()) if torch.device(dev or self.device()).type == "cuda" else 0
            return (total - ours, in_torch - ours) if torch_free_too else total - ours

        is_known = list(inspect.signature(manager.get_free_memory).parameters) == ["dev", "torch_free_too"]
        return wrapped(manager, "get_free_memory", less_ours) if is_known else contextlib.nullcontext()


def with_noise_of(model_sampling: Any, sampling: Sampling) -> Sampling:
    """From ComfyUI's object of that name. Only SD's own way to scale latents and count timesteps is followed."""
    ways = (
        getattr(model_sampling, name).__qualname__ for name in ("calculate_input", "timestep", "calculate_denoised")
    )
    scales, counts, predicts = ways
    if (scales, counts) != ("EPS.calculate_input", "ModelSamplingDiscrete.timestep") or predicts not in _PREDICTS_V:
        return sampling
    return sampling._replace(sigmas=lambda: model_sampling.sigmas, predicts_v=_PREDICTS_V[predicts])


def _note_whereabouts(module: nn.Module, args: Args, given: options.Options) -> None:
    """As a SpatialTransformer's forward leaves them, for later patches."""
    given["block_index"] = len(module.transformer_blocks) - 1  # type: ignore[arg-type]
    if args and "activations_shape" in type(module).forward.__code__.co_consts:
        given["activations_shape"] = list(args[0].shape)


@functools.lru_cache(maxsize=256)
def _parameters_of(forward: Any) -> list[str]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
