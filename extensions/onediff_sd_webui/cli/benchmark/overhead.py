"""`bench --overhead`: the Python that a step costs, which is what bounds a fast GPU.

The models have their full depth, but are too narrow for arithmetic to count. The exit status is 1 if no graph ran, or
a result differs from eager's by 1e-4.
"""

import argparse
import contextlib
import copy
import json
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from ... import compile, restore, stats
from ...kernels.accuracy import relative_error
from ..table import format_table
from . import stub_driver
from .launch_costs import launch_costs

Step = Callable[[nn.Module], Tensor]
Figures = dict[str, Any]

_BACKEND, _CPU = "native", torch.device("cpu")
_ROUNDS, _FIRST_STEPS, _TOLERANCE = 10, 3, 1e-4
# Processor time ignores other programs, but Windows counts it in steps of 16 ms.
_clock = time.perf_counter if sys.platform == "win32" else time.process_time


def _sdxl(is_shallow: bool) -> tuple[nn.Module, Step]:
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 32, 32),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1 if is_shallow else 2,
        transformer_layers_per_block=1 if is_shallow else (1, 2, 10),
        attention_head_dim=2,
        cross_attention_dim=16,
        use_linear_projection=True,
        norm_num_groups=4,
    )
    inputs = torch.randn(2, 4, 8, 8), torch.tensor(5), torch.randn(2, 4, 16)
    return model, lambda unet: unet(*inputs).sample


def _flux(is_shallow: bool) -> tuple[nn.Module, Step]:
    model = diffusers.FluxTransformer2DModel(
        num_layers=2 if is_shallow else 19,
        num_single_layers=2 if is_shallow else 38,
        attention_head_dim=16,
        num_attention_heads=2,
        in_channels=8,
        joint_attention_dim=16,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 6, 6),
    )
    inputs = {
        "hidden_states": torch.randn(1, 8, 8),
        "encoder_hidden_states": torch.randn(1, 4, 16),
        "pooled_projections": torch.randn(1, 8),
        "timestep": torch.rand(1),
        "img_ids": torch.zeros(8, 3),
        "txt_ids": torch.zeros(4, 3),
    }
    return model, lambda transformer: transformer(**inputs).sample


def _patch_attention(model: Any) -> None:
    """As an extension such as IP-Adapter does, in every block."""
    for name, layer in model.named_modules():
        if name.endswith(("attn2", ".attn")):
            layer.forward = lambda *args, inner=layer.forward, **kwargs: inner(*args, **kwargs)


MODELS = {"sdxl": _sdxl, "flux": _flux}
SETUPS: dict[str, Callable[[Any], None]] = {
    "plain": lambda _: None,
    "fp8": lambda model: model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32),
    "offloaded": lambda model: model.enable_group_offload(_CPU, _CPU, offload_type="leaf_level"),
    "patched": _patch_attention,
}


def run(arguments: argparse.Namespace) -> int:
    works, rounds, on_the_stub = (
        arguments.work or list(MODELS),
        arguments.rounds or _ROUNDS,
        arguments.overhead == "stub",
    )
    if not set(works) <= MODELS.keys():
        raise argparse.ArgumentTypeError(f"--overhead takes the works {' and '.join(MODELS)}")
    if not hasattr(diffusers.ModelMixin, "enable_group_offload"):
        raise argparse.ArgumentTypeError(f"--overhead needs diffusers 0.33 or later, not {diffusers.__version__}")
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        if on_the_stub:
            stack.enter_context(stub_driver.gpu_passes_for(_BACKEND))
        if obstacle := _load_the_kernels():
            print(f"{obstacle}\nbench --overhead stub needs no compiler.", file=sys.stderr)
            return 1
        while_timing = stub_driver.stub_launches if on_the_stub else contextlib.nullcontext
        steps = [
            {"work": work, "setup": setup, **_measure(*MODELS[work](arguments.narrow), set_up, rounds, while_timing)}
            for work in works
            for setup, set_up in SETUPS.items()
        ]
        figures = {"torch": torch.__version__, "kernels": arguments.overhead, "steps": steps}
        if on_the_stub:
            figures["launch_microseconds"] = launch_costs(rounds, _clock)
    print(json.dumps(figures, indent=2) if arguments.json else _as_text(figures))
    return int(not all(each["relative_error"] < _TOLERANCE and each["graph_calls"] for each in steps))


def _load_the_kernels() -> str | None:
    """Once for all, so that no model's first steps include their build. Returns the notice if that fails."""
    with tempfile.TemporaryDirectory() as cache:
        before = stats().notices
        layer = compile(nn.Linear(8, 8), backend=_BACKEND, options={"cache_dir": cache})
        layer(torch.ones(1, 8))
        restore(layer)
    return None if stats().notices == before else stats().notices[-1]


def _measure(
    model: nn.Module, step: Step, set_up: Callable[[Any], None], rounds: int, while_timing: Callable[[], Any]
) -> Figures:
    """From an empty cache. Ours and eager take turns, and each one's best turn counts."""

    def seconds(of: nn.Module) -> float:
        start = _clock()
        step(of)
        return _clock() - start

    twin = copy.deepcopy(model.eval())
    set_up(model)
    set_up(twin)
    with tempfile.TemporaryDirectory() as cache:
        compile(model, backend=_BACKEND, options={"cache_dir": cache})
        first_steps = sum(seconds(model) for _ in range(_FIRST_STEPS))
        error = relative_error(step(model), step(twin))
        with while_timing():
            step(model)  # which plans the stub's launches
            before = stats()
            ours, eager = map(min, zip(*((seconds(model), seconds(twin)) for _ in range(rounds)), strict=True))
            after = stats()
        restore(model)
    return {
        "seconds": ours,
        "eager_seconds": eager,
        "ratio": ours / eager,
        "first_three_steps_seconds": first_steps,
        "graph_calls": (after.graph_calls - before.graph_calls) / rounds,
        "eager_calls": (after.eager_calls - before.eager_calls) / rounds,
        "relative_error": error,
    }


def _as_text(figures: Figures) -> str:
    rows = [["", "Step, ms", "Eager, ms", "Ratio", "First three steps, s", "Graph calls", "Eager calls", "Error"]]
    for each in figures["steps"]:
        times = (f"{each[name] * 1e3:.1f}" for name in ("seconds", "eager_seconds"))
        calls = (f"{each[name]:g}" for name in ("graph_calls", "eager_calls"))
        first, error = f"{each['first_three_steps_seconds']:.1f}", f"{each['relative_error']:.0e}"
        rows.append([f"{each['work']}, {each['setup']}", *times, f"{each['ratio']:.2f}", first, *calls, error])
    kernels = "the GPU's passes and a stub driver" if figures["kernels"] == "stub" else "the C++ kernels"
    parts = [f"Narrow models on {kernels}; one thread; torch {figures['torch']}", format_table(rows)]
    if costs := figures.get("launch_microseconds"):
        rows = [[name, f"{each['ours']:.1f}", f"{each['torch']:.1f}"] for name, each in costs.items()]
        parts += ["", format_table([["One call, in microseconds", "Ours", "torch"], *rows])]
    return "\n".join(parts)
