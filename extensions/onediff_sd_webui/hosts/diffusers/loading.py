"""Loads the pipeline and the LoRAs that a user names on the command line. Only safetensors are read."""

import contextlib
import importlib.util
import inspect
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import diffusers
import numpy
import safetensors
import safetensors.torch
import torch
from packaging.version import Version
from PIL import Image

from ...cache.folder import typed_path
from ...samples import FLOW_MODEL

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".safetensors", ".ckpt", ".pt", ".pth", ".bin")
_UNET = "model.diffusion_model."
_SECOND_TEXT_ENCODER = "conditioner.embedders."
_UNCONDITIONAL_BATCH = 16


class CannotLoad(Exception):
    """The message is one line, and names the cause."""


def load_pipeline(model: str, config: str | None, device: torch.device) -> Any:
    """`model` is a checkpoint file, a diffusers folder or a name on the hub."""
    diffusers.utils.logging.disable_progress_bar()
    path, name = typed_path(model), model.strip()
    if path is None:
        raise CannotLoad("the model's name is blank")
    dtype = torch.float32 if device.type == "cpu" else torch.float16
    if name == FLOW_MODEL and not path.exists():
        from ...samples import flow_model  # late, since it needs scikit-image

        return flow_model.FlowPipeline(flow_model.trained_transformer(flow_model.TRAINING_STEPS).to(device))
    if path.is_dir():
        if not (path / "model_index.json").is_file():
            raise CannotLoad(f"the folder {path} holds no diffusers pipeline: it has no model_index.json")
        pipe = _from_folder(str(path), dtype)
    elif not path.exists() and _HUB_ID.fullmatch(name) and not name.lower().endswith(_FILE_SUFFIXES):
        pipe = _from_folder(name, dtype)
    else:
        pipe = _from_file(path, config, dtype)
    if isinstance(pipe, diffusers.DDPMPipeline):  # whose own sampler wants a thousand steps
        pipe = diffusers.DDIMPipeline(pipe.unet, pipe.scheduler)
    return pipe.to(device)


def add_loras(pipe: Any, loras: Sequence[tuple[Path, float]]) -> None:
    names = [f"lora{position}" for position in range(len(loras))]
    for name, (file, _) in zip(names, loras, strict=True):
        if not hasattr(pipe, "load_lora_weights"):
            raise CannotLoad(f"a {type(pipe).__name__} takes no LoRA")
        _need("peft")
        with explaining(f"the LoRA {file} does not fit this model"):
            pipe.load_lora_weights(safetensors.torch.load_file(str(file)), adapter_name=name)
        if not any(name in loaded for loaded in pipe.get_list_adapters().values()):
            raise CannotLoad(f"the LoRA {file} does not fit this model: none of its layers is in it")
    if loras:
        pipe.set_adapters(names, [weight for _, weight in loras])


def check_lora(file: Path) -> None:
    if not any("lora" in name.lower() for name in _tensor_names(file)):
        raise CannotLoad(f"{file} is not a LoRA")


def make_ancestral(pipe: Any) -> dict[str, Any]:
    """Gives it Euler a. Returns the further arguments for its calls."""
    if isinstance(pipe, diffusers.DDIMPipeline):  # which takes no other scheduler, and whose steps are then the same
        return {"eta": 1.0}
    if diffusers.EulerAncestralDiscreteScheduler not in getattr(pipe.scheduler, "compatibles", ()):
        raise CannotLoad(f"a {type(pipe).__name__} has no ancestral sampler")
    pipe.scheduler = diffusers.EulerAncestralDiscreteScheduler.from_config(pipe.scheduler.config)
    return {}


def takes_a_first_block_cache(pipe: Any) -> bool:
    has_caches = hasattr(getattr(pipe, "transformer", None), "enable_cache")
    return has_caches and hasattr(diffusers, "FirstBlockCacheConfig")


@contextlib.contextmanager
def first_block_cache(pipe: Any, threshold: float) -> Iterator[None]:
    with explaining("diffusers' first-block cache does not suit this model"):
        pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=threshold))
    try:
        yield
    finally:
        pipe.transformer.disable_cache()


def takes(pipe: Any, argument: str) -> bool:
    return argument in inspect.signature(pipe.__call__).parameters


def batch_size(pipe: Any) -> int:
    """The most seeds that `draw` takes."""
    return _UNCONDITIONAL_BATCH if takes(pipe, "batch_size") else 1


def draw(pipe: Any, seeds: Sequence[int], steps: int, **arguments: Any) -> list[Image.Image]:
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    counted = {"batch_size": len(seeds)} if takes(pipe, "batch_size") else {}
    if not takes(pipe, "output_type"):
        return list(pipe(**arguments, **counted, num_inference_steps=steps, generator=generators).images)
    pixels = pipe(**arguments, **counted, num_inference_steps=steps, generator=generators, output_type="np").images
    if not numpy.isfinite(pixels).all():  # as a picture it would be black
        cause = "its weights or a LoRA's are damaged, a LoRA is too strong, or its VAE overflows in half precision"
        raise CannotLoad(f"the result is not a number (NaN). Usually {cause}")
    return list(diffusers.utils.numpy_to_pil(pixels))


def _need(package: str) -> None:
    """Without it, diffusers has stand-ins that fail late, and each in another way."""
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(name=package)


def _from_folder(name: str, dtype: torch.dtype) -> Any:
    with explaining(f"{name} cannot be loaded"):
        parts = diffusers.DiffusionPipeline.load_config(name).values()
        if any(isinstance(part, list) and part[:1] == ["transformers"] for part in parts):
            _need("transformers")
        return diffusers.DiffusionPipeline.from_pretrained(name, **_loaded_as(dtype), use_safetensors=True)


def _from_file(file: Path, config: str | None, dtype: torch.dtype) -> Any:
    names = _tensor_names(file)
    if not any(name.startswith(f"{_UNET}input_blocks.") for name in names):
        kind = (
            "a LoRA, which belongs after --lora" if any("lora" in name.lower() for name in names) else "another model"
        )
        raise CannotLoad(f"{file} is not an SD1, SD2 or SDXL checkpoint, but {kind}")
    _need("transformers")
    is_xl = any(name.startswith(_SECOND_TEXT_ENCODER) for name in names)
    load = (diffusers.StableDiffusionXLPipeline if is_xl else diffusers.StableDiffusionPipeline).from_single_file
    folder = typed_path(config)
    with explaining(f"{file} cannot be loaded"):
        return load(str(file), **_loaded_as(dtype), config=str(folder) if folder and folder.is_dir() else config)


def _loaded_as(dtype: torch.dtype) -> dict[str, torch.dtype]:
    return {"dtype" if Version(diffusers.__version__) >= Version("0.43") else "torch_dtype": dtype}


def _tensor_names(file: Path) -> list[str]:
    if not file.is_file():
        raise CannotLoad(f"there is no file {file}")
    try:
        with file.open("rb") as opened:
            start = opened.read(9)
        if start[8:] != b"{":
            raise CannotLoad(f"{file} is {'not a safetensors file' if start else 'empty'}")
        with safetensors.safe_open(str(file), "pt") as tensors:
            return list(tensors.keys())
    except OSError as error:
        raise CannotLoad(f"{file} cannot be read: {error.strerror or error}") from None
    except safetensors.SafetensorError as error:
        raise CannotLoad(f"{file} is truncated or damaged ({error})") from None


@contextlib.contextmanager
def explaining(failure: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError:
        raise  # for the command line, which knows the cure
    except Exception as error:  # the libraries raise every kind for what does not suit them
        raise CannotLoad(f"{failure}: {' '.join(str(error).split())[:300] or type(error).__name__}") from None
