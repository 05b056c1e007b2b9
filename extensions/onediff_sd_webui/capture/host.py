"""What the runtime needs to know about the program around the model."""

import enum
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..graph.nodes import LATENTS, TIMESTEP
from .attention import AttentionSpan
from .vouched import Duty, Vouched, Way, has_own_forward, is_quantised

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
ATTRIBUTE = "_onediff"  # under which a compiled module holds its CompiledModel

_LIBRARIES = {
    *sys.stdlib_module_names,
    "torch",
    "einops",
    "numpy",
    "packaging",
    "typing_extensions",
    "onediff_sd_webui",
}


class Trust(enum.Enum):
    LIBRARY = enum.auto()  # holds no state that bears on a result
    HOST = enum.auto()  # the functions that it calls are guarded; `Host.token` stands for the data that it reads
    MODEL = enum.auto()  # every global that it reads is guarded
    FOREIGN = enum.auto()  # may hold state from step to step, so it is never frozen into a graph


class Sampling(NamedTuple):
    """Each is None where the host does not know."""

    word: Hashable  # changes with each pass
    steps: int | None
    sigmas: Callable[[], Tensor] | None = None  # of a model that predicts noise or v: the noise at each whole timestep
    predicts_v: bool = False
    adds_noise: bool = False  # for certain


def sigmas_of(alphas_cumprod: Tensor) -> Tensor:
    alphas = alphas_cumprod.float().clamp_min(1e-8)
    return ((1 - alphas) / alphas).sqrt()


def package_of(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def is_library(module_name: object) -> bool:
    return package_of(module_name) in _LIBRARIES or str(module_name).startswith("namedtuple_")


class Host:
    """The defaults suit a model that no program has wrapped or patched."""

    # Bookkeeping that the host keeps on modules, and that no computation reads.
    ignored_attributes = frozenset({ATTRIBUTE, "_call_impl", "__getstate__"})
    # The libraries whose registered ops give results that depend on their arguments alone.
    op_libraries = frozenset({"_diffusers_flash_attn_3", "bitsandbytes", "comfy_kitchen", "torchao"})
    # By name, the functions of its trusted code that fetch, release or multiply by the weights of a vouched layer.
    layer_functions: Mapping[str, Duty] = {}
    # Likewise those that fetch weights ahead, between blocks. They too change nothing but its bookkeeping.
    prefetchers: Collection[str] = ()
    # Packages whose objects never change once a model is built.
    constant_packages: frozenset[str] = frozenset()
    # The names of the parameters through which a model gets its latents and its timestep, the likeliest first.
    parameters: Mapping[str, Sequence[str]] = {
        LATENTS: ("sample", "latents", "hidden_states", "x"),
        TIMESTEP: ("timestep", "timesteps", "t", "time", "sigma", "sigmas"),
    }
    # Those through which a transformer gets what stays the same for all steps of an image.
    prompt_parameters: Sequence[str] = (
        *("encoder_hidden_states", "encoder_hidden_states_image", "context", "pooled_projections", "y"),
        *("ids", "img_ids", "txt_ids", "guidance"),
    )
    # Parameters with one of these in their name get something new on each step, which does not tell cond from uncond.
    per_step_words: Sequence[str] = ("control", "residual", "transformer_options")

    def token(self) -> Hashable:
        """The host's state that can change the computation. Raises Ineligible when no graph may run."""
        return None

    def graph_arguments(self, module: nn.Module | None, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Equivalent arguments without the host's bookkeeping. Raises Patched if a patch among them may run."""
        return args, kwargs

    def trust(self, code: CodeType, namespace: dict[str, Any], model_packages: Collection[str]) -> Trust:
        name = namespace.get("__name__")
        if str(name).startswith("torch.nn.") or name in self.op_libraries:  # whose top level only wraps its ops
            return Trust.HOST
        if is_library(name):
            return Trust.LIBRARY
        return Trust.MODEL if package_of(name) in model_packages else Trust.FOREIGN

    def describe(self, code: CodeType, namespace: dict[str, Any]) -> str:
        """Whose code this is, in words for the user."""
        return f"{code.co_name} in {namespace.get('__name__', code.co_filename)}"

    def wraps_without_effect(self, module: nn.Module, forward: Any) -> bool:
        """Whether this replacement of the module's forward is known to do nothing at present."""
        return False

    def wrapped_forwards(self, module: nn.Module) -> list[tuple[dict[str, Any], str]]:
        """Where the known wrappers of its `forward` keep the function that they call. A region goes beneath them."""
        return []

    def vouch_for(self, module: nn.Module) -> Vouched | None:
        """If it unpacks, casts or fetches weights on each call, and any replaced `forward` does nothing else."""
        return Vouched(Way.CALL) if is_quantised(module) and has_own_forward(module) else None

    def cancel_prefetch(self, layers: Iterable[nn.Module]) -> None:
        """Before these layers' weights may be fetched a second time for one call."""

    def first_fetch_differs(self, layer: nn.Module) -> bool:
        """Whether its next fetch may give other values than the one after that."""
        return False

    def patch_in(self, module: nn.Module) -> str | None:
        """In words for the user: a patch that the host's own code would run in this module."""
        return None

    def hook_stays_within_the_call(self, hook: Any) -> bool:
        """Whether all that this hook does shows in the region's result, so that a graph can stand for it."""
        return False

    def is_attention(self, code: CodeType) -> bool:
        return False

    def attention_span(self, frame: FrameType) -> AttentionSpan | None:
        """For a call of a function for which `is_attention` holds."""
        return None

    def weight_updater(self, modules: Sequence[nn.Module]) -> Callable[[], None]:
        """What must run before each call, to do the writes to weights that the modules' own forwards would do."""
        return lambda: None

    def weights_version(self) -> Hashable:
        """A value that changes whenever weights may have changed unseen. None means that any call may follow one."""
        return None

    def sampling(self) -> Sampling:
        """The way from noise to an image that the present call belongs to."""
        return Sampling(self.weights_version(), None)

    def offloads_weights(self) -> bool:
        return False

    def is_interrupted(self) -> bool:
        """Whether the user has stopped the job, which ends a wait for a build."""
        return False
