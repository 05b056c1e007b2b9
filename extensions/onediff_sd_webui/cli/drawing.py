"""What `generate` and `quality` share: the flags that name a model and a picture, and the pipeline that they give."""

import argparse
from typing import Any

from ..engines.registry import AUTO, ENGINES
from . import arguments as kinds

_FLAG_OF = {
    "prompt": "--prompt",
    "negative_prompt": "--negative-prompt",
    "width": "--width",
    "height": "--height",
    "guidance_scale": "--guidance",
}


def add_flags(parser: argparse.ArgumentParser, usual_model: str | None = None) -> None:
    add = parser.add_argument
    model_help = "a safetensors checkpoint, a diffusers folder or a name on the Hugging Face hub"
    if usual_model:
        model_help += "; or small-flow, a transformer that is trained first. By default %(default)s."
    add("--model", required=usual_model is None, default=usual_model, metavar="PATH_OR_HUB_ID", help=model_help)
    add("--config", metavar="FOLDER_OR_HUB_ID", help="a checkpoint file's configs; by default diffusers downloads them")
    add("--prompt")
    add("--negative-prompt")
    lora_help = "the weight is 1 if left out; may be given again"
    add("--lora", type=kinds.lora, action="append", default=[], metavar="FILE:WEIGHT", help=lora_help)
    add("--steps", type=kinds.multiple_of(1), default=20, help="by default %(default)s")
    add("--guidance", type=float, dest="guidance_scale", metavar="SCALE", help="by default the pipeline's")
    add("--width", type=kinds.multiple_of(8), help="by default the pipeline's")
    add("--height", type=kinds.multiple_of(8), help="by default the pipeline's")
    add("--backend", choices=ENGINES.choices, default=AUTO, help="by default %(default)s")
    add("--device", type=kinds.device, help="cpu (fp32), cuda or cuda:N (fp16); by default the first GPU, if any")


def pipeline_for(arguments: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    """With the arguments for its calls. Raises CannotLoad."""
    import torch

    from ..hosts.diffusers import loading

    device = torch.device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise loading.CannotLoad(f"torch {torch.__version__} finds no such GPU")
    for file, _ in arguments.lora:  # before the long wait for the model
        loading.check_lora(file)
    pipe = loading.load_pipeline(arguments.model, arguments.config, device)
    given = {name: getattr(arguments, name) for name in _FLAG_OF if getattr(arguments, name) is not None}
    for name in given:
        if not loading.takes(pipe, name):
            raise loading.CannotLoad(f"this model is a {type(pipe).__name__}, which takes no {_FLAG_OF[name]}")
    if loading.takes(pipe, "prompt") and "prompt" not in given:
        raise loading.CannotLoad("this model needs a --prompt")
    loading.add_loras(pipe, arguments.lora)
    return pipe, given
