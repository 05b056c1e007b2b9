"""`bench --gpu-plan`: compiles the kernels for a chip, and counts the work of a step there. It needs no GPU.

The models are diffusers' at full size: Flux in bf16, and the others in fp16. Eager is given fused attention. Flux is
counted only without autocast, so it has the same figures for both. `native` is counted with channels-last, on the graph
that was recorded under autocast; without autocast its counts differ by under 3%. As in the middle of a WebUI job, the
text's keys are kept, and cond and uncond share what they can. The few small launches that check the prompt and the
latents are not counted.
"""

import argparse
import functools
import json
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ... import passes
from ...capture.host import Host
from ...capture.record import Recorder
from ...capture.structure import flatten, layouts_of, rebuild
from ...engines.native.gpu_kernels import OLDEST_CHIP
from ...engines.native.gpu_pass import use_cuda_kernels
from ...engines.program import Program
from ...graph import serialise
from ...graph.nodes import TIMESTEP
from ...kernels import registry
from ...kernels.cuda import nvrtc
from ...kernels.cuda.libraries import NvidiaError
from ...modes.int8.rewrite import use_int8
from ...passes.attention_ways import ANY_SHAPE
from ...runtime.blocks import blocks_in, stack_of
from ...samples.full_size import FLUX, SD15, SDXL, VAE, Part
from ..table import format_table
from .counting import META, Counter
from .plan import DTYPES, IMAGE, usual_plan

Counts = dict[str, int]
_BASELINES = {"eager": "eager", "eager_without_autocast": "eager without autocast"}
NATIVE = "native"
_PASSES_OF_MODES = {"int8": [passes.Late(use_int8)]}


def run(arguments: argparse.Namespace) -> int:
    chip, works = arguments.gpu_plan, arguments.work or [SD15]
    if chip < OLDEST_CHIP:
        raise argparse.ArgumentTypeError(f"the kernels need sm_{OLDEST_CHIP} or later, not sm_{chip}")
    if len(works) != 1 or works == [IMAGE] or len(arguments.size or ()) > 1:
        raise argparse.ArgumentTypeError(f"--gpu-plan takes one size and one work: {SD15}, {SDXL}, {VAE} or {FLUX}")
    try:
        kernels = _compiled(chip)
    except NvidiaError as error:
        print(f"The kernels were not compiled: {error}. Run pip install nvidia-cuda-nvrtc.", file=sys.stderr)
        return 1
    size = arguments.size[0] if arguments.size else usual_plan(works[0], "cuda").size
    part = Part(works[0], arguments.narrow)
    dtype = usual_plan(works[0], "cuda").dtype
    inputs = [each.to(META, getattr(torch, DTYPES[dtype])) for each in part.inputs(size, 0)]
    part.to(inputs[0].dtype)
    ours = [NATIVE, *(name for name in _PASSES_OF_MODES if name in (arguments.contenders or ()))]
    counts = count_by_blocks(part, inputs, ours) if works == [FLUX] else count(part, inputs, ours)
    figures = {"chip": f"sm_{chip}", "work": works[0], "size": size, "dtype": dtype, "kernels": kernels, **counts}
    print(json.dumps(figures, indent=2) if arguments.json else _as_text(figures))
    return 0


def _compiled(chip: int) -> dict[str, Any]:
    compiler = nvrtc.Compiler()
    if chip not in compiler.chips:
        known = ", ".join(f"sm_{each}" for each in compiler.chips if each >= OLDEST_CHIP)
        raise argparse.ArgumentTypeError(f"NVRTC {compiler.version} does not know sm_{chip}; it knows {known}")
    return {
        "nvrtc": compiler.version,
        "cubin_bytes": {name: len(compiler.compile(name, chip)) for name in registry.DTYPES},
    }


def _under_autocast(model: nn.Module) -> nn.Module:
    """Meta tensors have no autocast, so its rules are spelled out: norms run in fp32, and matmuls in fp16."""
    for path, layer in model.named_modules():
        if isinstance(layer, (nn.Linear, nn.Conv2d)):
            layer.register_forward_pre_hook(lambda _, given: (given[0].half(), *given[1:]))
        elif isinstance(layer, (nn.GroupNorm, nn.LayerNorm)):
            # In the WebUI's UNet, the ResBlocks' norms and the last one narrow their own result.
            narrows = isinstance(layer, nn.GroupNorm) and not path.endswith(".norm")
            vars(layer)["forward"] = lambda x, layer=layer, narrows=narrows: _in_fp32(layer, x, narrows)
    return model


def _in_fp32(layer: Any, x: Tensor, narrows: bool) -> Tensor:
    norm: Any = functional.group_norm if isinstance(layer, nn.GroupNorm) else functional.layer_norm
    shape = layer.num_groups if isinstance(layer, nn.GroupNorm) else layer.normalized_shape
    normal: Tensor = norm(x.float(), shape, layer.weight.float(), layer.bias.float(), layer.eps)
    return normal.to(x.dtype) if narrows else normal


@torch.no_grad()
def count(model: nn.Module, inputs: Sequence[Tensor], ours: Sequence[str] = (NATIVE,)) -> dict[str, Counts]:
    """For a call in the middle of a job in a WebUI. It leaves the model as A1111 runs it, under autocast."""
    without_autocast = _counted(lambda: model(*inputs))
    _under_autocast(model)
    steps = {name: _native_step(name, model, list(model.parameters()), inputs, is_block=False) for name in ours}
    return {
        "eager": _counted(lambda: model(*inputs)),
        "eager_without_autocast": without_autocast,
        **{name: _counted(functools.partial(step, inputs)) for name, step in steps.items()},
    }


@torch.no_grad()
def count_by_blocks(part: Part, inputs: Sequence[Tensor], ours: Sequence[str]) -> dict[str, Counts]:
    """For a transformer in a pipeline, which has no autocast. The work outside its blocks counts on all sides."""
    eager, steps = _counted(lambda: part(*inputs)), dict[Any, Any]()

    def answer(name: str, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        given, outline = flatten((args, kwargs))
        if (key := (name, type(block), layouts_of(given))) not in steps:

            def call(*tensors: Tensor) -> Any:
                args, kwargs = rebuild(outline, tensors)
                return type(block).forward(block, *args, **kwargs)

            steps[key] = _native_step(name, call, list(block.parameters()), given, is_block=True)
        return steps[key](given)

    counts = dict.fromkeys(_BASELINES, eager)
    for name in ours:
        for block in stack_of(part.model, dict(blocks_in(part.model)), Host()):
            vars(block)["forward"] = functools.partial(answer, name, block)
        part(*inputs)
        counts[name] = _counted(lambda: part(*inputs))
    return counts


def _counted(work: Callable[[], Any]) -> Counts:
    with (counter := Counter()).counting():
        work()
    return {"launches": counter.launches, "bytes": counter.bytes}


def _native_step(
    name: str, model: Callable[..., Any], parameters: list[Any], inputs: Sequence[Tensor], *, is_block: bool
) -> Callable[[Sequence[Tensor]], Any]:
    is_a_unet = len(inputs) > 1 and not is_block
    slots = {id(weight): slot for slot, weight in enumerate(parameters)}
    recorder = Recorder(inputs, lambda tensor: slots.get(id(tensor)))
    if is_a_unet:
        recorder.transcript.give_role(TIMESTEP, inputs[1])
    results, outline = flatten(recorder.record(model, *inputs))
    recording = recorder.cut(results)
    graph = serialise.loads(serialise.dumps(recording.graph).replace('"meta"', '"cuda:0"'))
    others: Any = {"of_modes": _PASSES_OF_MODES.get(name, ()), "of_engine": [use_cuda_kernels]}
    passes.rewrite(graph, is_block=is_block, attention={ANY_SHAPE: "efficient"}, **others)
    program = Program(serialise.loads(serialise.dumps(graph).replace('"cuda:0"', '"meta"')))

    weights: list[Tensor] = [parameters[slot] for slot in recording.weight_slots]
    for position in program.channels_last_weights if is_a_unet else ():
        weights[position] = weights[position].contiguous(memory_format=torch.channels_last)
    derived = [
        None if is_block else each.op(*(inputs[i] for i in each.inputs), *(weights[i] for i in each.weights))
        for each in program.derived
    ]
    resident, routine = [*weights, *derived, *program.constants()], program.ways[bool(program.halved_inputs)]
    result_slots: list[Any] = list(map(recorder.slots.find, results))

    def step(given: Sequence[Tensor]) -> Any:
        values = dict(enumerate(given))
        recording.handover.apply(values, routine([*program.fresh_values(given, weights), *resident]))
        return rebuild(outline, [values[slot] for slot in result_slots])

    return step


def _as_text(figures: dict[str, Any]) -> str:
    native = figures["native"]
    rows = [
        [title, f"{figures[name]['launches']:,}", f"{figures[name]['bytes'] / 1e6:,.0f}"]
        for name, title in {
            **_BASELINES,
            **{each: each for each in (NATIVE, *_PASSES_OF_MODES) if each in figures},
        }.items()
    ]
    shares = [
        [f"native's share of {title}", *(f"{native[each] / figures[name][each]:.0%}" for each in ("launches", "bytes"))]
        for name, title in _BASELINES.items()
    ]
    return "\n".join(
        [
            f"{figures['work']}, {figures['size']}x{figures['size']}, {figures['dtype']}. "
            f"NVRTC {figures['kernels']['nvrtc']} compiled the kernels for {figures['chip']}.",
            format_table([["", "Kernel launches", "MB moved outside matmuls and attention"], *rows, *shares]),
            "These are counts, not speeds.",
        ]
    )
