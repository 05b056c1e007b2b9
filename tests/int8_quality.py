"""Prints the error of int8 on trained transformers, beside comfy-kitchen's rotated int8 on the same layers."""

import codecs
import contextlib
import importlib
import io
import statistics
import tempfile
from pathlib import Path

import skimage.data
import torch
import transformers
from comfy_kitchen.backends.eager import quantization as kitchen
from torch.nn import functional

from onediff_sd_webui.cli.table import format_table
from onediff_sd_webui.engines import toolchain
from onediff_sd_webui.engines.libraries import open_library
from onediff_sd_webui.engines.native.cpu_builder import compile_library
from onediff_sd_webui.kernels.accuracy import relative_error
from onediff_sd_webui.kernels.cpp.launches import Cpp
from onediff_sd_webui.kernels.declared.int8 import LARGEST_BYTE, int8_rows, native_int8_linear
from onediff_sd_webui.kernels.registry import LOADED, Loaded


def by_kitchen(x, weight):
    group = 256 if x.shape[-1] % 256 == 0 else 64  # it takes only powers of four
    values, scales = kitchen.quantize_int8_convrot_weight(weight, group)
    rows, row_scales = kitchen.quantize_int8_convrot_weight(x, group)  # as it rounds tokens, with a quicker matmul
    return functional.linear(rows * row_scales, values * scales)


def by_rows(largest_weight):
    """The reference of the CUDA kernels, which is also what `replay` runs."""

    def rounded(x, largest):
        values, scales = int8_rows.reference(x.dtype, [[x]], None, largest)
        return values * scales[:, None]

    return lambda x, weight: functional.linear(rounded(x, LARGEST_BYTE), rounded(weight, largest_weight))


def in_cpp(target):
    with tempfile.TemporaryDirectory() as folder:
        loaded = Loaded(Cpp, open_library(compile_library(toolchain.kernel_compiler(), Path(folder), target)))

    def linear(x, weight):
        LOADED[x.device, x.dtype] = loaded
        return native_int8_linear.on_its_code(x, weight, None, False, None)

    return linear


def trained_models():
    with contextlib.redirect_stdout(io.StringIO()):
        text = codecs.decode(importlib.import_module("this").s, "rot13")
    photograph = torch.from_numpy(skimage.data.astronaut()).permute(2, 0, 1)[None] / 255
    pixels = (functional.interpolate(photograph, 224, mode="area") - 0.45) / 0.225
    yield (name := "facebook/dinov2-small"), transformers.AutoModel.from_pretrained(name), {"pixel_values": pixels}
    for name, kind in (("google/flan-t5-base", "T5EncoderModel"), ("openai-community/gpt2", "AutoModel")):
        tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
        yield name, getattr(transformers, kind).from_pretrained(name), tokens


def layers_with_their_inputs(model, given):
    found = []
    for layer in model.modules():
        if (kind := type(layer).__name__) in ("Linear", "Conv1D"):
            weight = layer.weight.T.contiguous() if kind == "Conv1D" else layer.weight
            layer.register_forward_pre_hook(lambda _, x, weight=weight: found.append((x[0].flatten(0, -2), weight)))
    model.eval()(**given)
    return found


@torch.no_grad()
def main():
    ways = {
        "comfy-kitchen": by_kitchen,
        "A card; replay with VNNI": by_rows(LARGEST_BYTE),
        "native with VNNI": in_cpp("sandybridge"),  # the same sums, without the instruction
        "native on AVX2": in_cpp("haswell"),
        "replay on AVX2": by_rows(LARGEST_BYTE // 2),
    }
    rows = [["Mean (and worst) error of a layer", "Layers", *ways]]
    for name, model, given in trained_models():
        layers = layers_with_their_inputs(model, given)
        errors = [[relative_error(way(*each), functional.linear(*each)) for each in layers] for way in ways.values()]
        rows.append([name, str(len(layers)), *(f"{statistics.mean(each):.3%} ({max(each):.2%})" for each in errors)])
    print(format_table(rows))


if __name__ == "__main__":
    main()
