"""`QuantPipeline`, on the mode int8. That rounds the weights on each call, so there is nothing to calibrate or save."""

import functools
import os
from pathlib import Path
from typing import Any

from . import _modes

__all__ = ["QuantPipeline"]


class QuantPipeline:
    @staticmethod
    def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        return _with_methods(cls.from_pretrained(pretrained_model_name_or_path, *args, **kwargs))

    @staticmethod
    def from_single_file(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        return _with_methods(cls.from_single_file(pretrained_model_name_or_path, *args, **kwargs))

    @staticmethod
    def from_quantized(
        cls: Any, quantized_model_name_or_path: str | os.PathLike[str], *args: Any, **kwargs: Any
    ) -> Any:
        if Path(quantized_model_name_or_path, "calibrate_info.txt").exists():
            raise ValueError(
                f"{quantized_model_name_or_path} is in SiliconFlow's own int8 format, which cannot be read here; "
                "name the model that it was made from"
            )
        return _quantize(cls.from_pretrained(quantized_model_name_or_path, *args, **kwargs))


def _with_methods(pipe: Any) -> Any:
    pipe.quantize, pipe.save_quantized = functools.partial(_quantize, pipe), pipe.save_pretrained
    return pipe


def _quantize(pipe: Any, *_: Any, **__: Any) -> Any:
    for part in _modes.denoisers(pipe):
        _modes.turn_on_int8(part)
    return pipe
