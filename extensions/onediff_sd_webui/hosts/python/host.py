"""What the runtime must know about the libraries around a model that is compiled from Python."""

import functools
import sys
from collections.abc import Collection, Hashable
from types import CodeType, FrameType
from typing import Any

from torch import Tensor, nn

from ...capture.host import Host, Sampling, Trust, sigmas_of
from ...capture.vouched import Vouched
from . import loading

# transformers 5 gathers hidden states by hooks, into a collector that lasts for one call of the model.
_CAPTURING = "transformers.utils.output_capturing"


class _Identity:
    """Holds an object, so that no later one gets its id."""

    def __init__(self, held: object) -> None:
        self._held = held

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._held is self._held

    def __hash__(self) -> int:
        return id(self._held)


class PythonHost(Host):
    # The hooks of accelerate and diffusers run outside the region, or show as a replaced forward.
    ignored_attributes = Host.ignored_attributes | {"_apply", "_hf_hook", "_old_forward", "_diffusers_hook"}

    def wrapped_forwards(self, module: nn.Module) -> list[tuple[dict[str, Any], str]]:
        return loading.wrapped_forwards(module)

    def vouch_for(self, module: nn.Module) -> Vouched | None:
        return loading.vouch_for(module)

    def sampling(self) -> Sampling:
        """From the pipeline that is calling. Its scheduler makes a new tensor of timesteps for each image."""
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if frame.f_code.co_name == "__call__" and "scheduler" in frame.f_code.co_names:
                scheduler = getattr(frame.f_locals.get("self"), "scheduler", None)
                if isinstance(timesteps := getattr(scheduler, "timesteps", None), Tensor):
                    return _sampling_by(scheduler, timesteps)
            frame = frame.f_back
        return Sampling(None, None)

    def token(self) -> Hashable:
        return _is_being_collected()

    def trust(self, code: CodeType, namespace: dict[str, Any], model_packages: Collection[str]) -> Trust:
        return Trust.HOST if namespace.get("__name__") == _CAPTURING else super().trust(code, namespace, model_packages)

    def hook_stays_within_the_call(self, hook: Any) -> bool:
        return getattr(hook, "__module__", None) == _CAPTURING and not _is_being_collected()


def _sampling_by(scheduler: Any, timesteps: Tensor) -> Sampling:
    config, alphas = getattr(scheduler, "config", {}), getattr(scheduler, "alphas_cumprod", None)
    predicts = config.get("prediction_type") if config.get("timestep_type") != "continuous" else None
    is_known = isinstance(alphas, Tensor) and predicts in ("epsilon", "v_prediction")
    sigmas = functools.partial(sigmas_of, alphas) if is_known else None  # type: ignore[arg-type]
    return Sampling(_Identity(timesteps), len(timesteps), sigmas, predicts == "v_prediction")


def _is_being_collected() -> bool:
    """By a call outside the region. True as well where transformers has changed too much to tell."""
    capturing = sys.modules.get(_CAPTURING)
    if capturing is None:
        return False
    collector = getattr(capturing, "_active_collector", None)
    return collector is None or bool(collector.get())
