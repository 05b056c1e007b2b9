"""Other compilers, each at its best settings for the precision asked for.

`compile` is torch.compile as it comes. `compile-frozen` adds Inductor's freezing, and `compile-tuned` max-autotune as
well. On a GPU all use max-autotune and channels-last.
"""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .plan import COMPILE, ONNX_RUNTIME, OPENVINO_INT8, TUNED

Runner = Callable[..., Tensor]


def torch_compile(name: str, part: nn.Module, on_gpu: bool) -> Runner:
    """Freezing lets Inductor fold and repack the weights, after which it no longer sees a LoRA."""
    from torch._inductor import config

    config.freezing = name != COMPILE
    if on_gpu:
        part.to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]
    return torch.compile(part, mode="max-autotune" if on_gpu or name == TUNED else None, dynamic=False)


def export(name: str, part: nn.Module, inputs: Sequence[Tensor], folder: Path) -> None:
    if name != ONNX_RUNTIME:
        openvino = _openvino()
        model = openvino.convert_model(part, example_input=tuple(inputs), input=[list(each.shape) for each in inputs])
        openvino.save_model(
            _in_int8(model, inputs) if name == OPENVINO_INT8 else model, folder / "model.xml", compress_to_fp16=False
        )
    else:
        torch.onnx.export(part, tuple(inputs), str(folder / "model.onnx"), dynamo=True, external_data=True)


def _in_int8(model: Any, inputs: Sequence[Tensor]) -> Any:
    """Weights and activations, calibrated on one call. Its corrections for quality are left out: they cost no speed."""
    import nncf

    calls, advanced = nncf.Dataset([[each.numpy() for each in inputs]]), nncf.AdvancedQuantizationParameters()
    advanced.disable_bias_correction, advanced.smooth_quant_alphas.matmul = True, -1
    return nncf.quantize(
        model, calls, subset_size=1, model_type=nncf.ModelType.TRANSFORMER, advanced_parameters=advanced
    )


def load(name: str, folder: Path) -> Runner:
    threads = torch.get_num_threads()
    if name != ONNX_RUNTIME:
        # Unasked, it would compute in bf16 wherever the processor can.
        settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
        model = _openvino().Core().compile_model(folder / "model.xml", "CPU", settings)
        return lambda *inputs: torch.from_numpy(model([each.numpy() for each in inputs])[0])

    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow the next contender
    session = onnxruntime.InferenceSession(str(folder / "model.onnx"), options, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]

    def run(*inputs: Tensor) -> Tensor:
        return torch.from_numpy(
            session.run(None, {key: each.numpy() for key, each in zip(names, inputs, strict=True)})[0]
        )

    return run


def _openvino() -> Any:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # without it, OpenVINO reports to nobody
    import openvino

    return openvino
