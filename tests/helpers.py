import contextlib
import copy
import dataclasses
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn
from torch.nn import functional

import onediff_sd_webui as od
from onediff_sd_webui import passes
from onediff_sd_webui.cache.about import MEMO
from onediff_sd_webui.cache.store import Store
from onediff_sd_webui.capture.record import Recorder
from onediff_sd_webui.engines.program import Program
from onediff_sd_webui.engines.registry import ENGINES
from onediff_sd_webui.graph import serialise
from onediff_sd_webui.graph.nodes import TIMESTEP, drop_unused
from onediff_sd_webui.runtime.executable import Executable

COUNTERS = [field.name for field in dataclasses.fields(od.stats()) if field.type is int]
OUT_OF_MEMORY = [
    torch.cuda.OutOfMemoryError("CUDA out of memory"),
    RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes"),
    RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes"),  # on Windows
    MemoryError(),
]


def error(actual, expected):
    assert actual.shape == expected.shape
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


@contextlib.contextmanager
def counting():
    """Yields an object that afterwards holds how far each counter moved."""
    moved, before = SimpleNamespace(), od.stats()
    yield moved
    after = od.stats()
    vars(moved).update({name: getattr(after, name) - getattr(before, name) for name in COUNTERS})


def by_graph(compiled, *args, **kwargs):
    """The call's result, which must have come from exactly one graph."""
    return by_graphs(1, compiled, *args, **kwargs)


def by_graphs(count, compiled, *args, **kwargs):
    """Likewise, from this many: a divided region has one for each of its blocks and layers."""
    with counting() as moved:
        result = compiled(*args, **kwargs)
    assert (moved.graph_calls, moved.eager_calls) == (count, 0), od.stats().notices[-1:]
    return result


def report_of(compiled):
    return (compiled._onediff.latest if isinstance(compiled, nn.Module) else compiled.job).report


def by_engine(name, compiled, *args):
    """One graph must have run on this engine."""
    engines = report_of(compiled).engines
    engines.clear()
    result = by_graph(compiled, *args)
    assert engines == {name}, od.stats().notices[-3:]
    return result


def finish_builds():
    for build in ENGINES.builds.unfinished():
        assert build.finished.wait(600)


def restart():
    """Forgets what a new process would not know."""
    finish_builds()
    ENGINES.builds._latest.clear()


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def workers(module, parent=None):
    """The live workers that run this module, among the descendants of `parent` or of this process."""
    found = []
    for child in psutil.Process(parent).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            command = child.cmdline()
            if len(command) == 3 and command[1].endswith("start.py") and command[2].endswith(module):
                found.append(child)
    return found


def is_dead(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def python(code, *arguments, **options):
    """Starts a Python that can import the package and these helpers."""
    paths = os.pathsep.join(str(Path(file).parents[depth]) for file, depth in ((od.__file__, 1), (__file__, 0)))
    environment = {**os.environ, "PYTHONPATH": paths, **options.pop("env", {})}
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, **options)


def merge_a_lora(model):
    """Through `.data`, which leaves no sign but the values."""
    for weight in model.parameters():
        if weight.dim() > 1:
            update = (torch.randn(len(weight), 2) @ torch.randn(2, weight[0].numel())).view_as(weight).to(weight)
            weight.data += 0.2 * update * weight.norm() / update.norm()


def record(function, inputs, weights=()):
    """The graph of one call, the weights that it takes, and eager's result."""
    recorder = Recorder(inputs, lambda tensor: next((i for i, w in enumerate(weights) if w is tensor), None))
    if len(inputs) > 2:  # a UNet's
        recorder.transcript.give_role(TIMESTEP, inputs[1])
    expected = recorder.record(function, *inputs)
    recording = recorder.cut([expected])
    return recording.graph, [weights[slot] for slot in recording.weight_slots], expected


def run_graph(graph, inputs, weights):
    program = Program(graph)
    derived = [
        each.op(*(inputs[i] for i in each.inputs), *(weights[i] for i in each.weights)) for each in program.derived
    ]
    return program.body([*program.fresh_values(inputs, weights), *weights, *derived, *program.constants()])[0]


def op_names(graph):
    return [node.target.__name__ for node in graph.nodes if node.op == "call_function"]


def rewritten(apply, function, inputs, weights=(), tolerance=1e-5):
    """The ops that remain, once the rewritten graph has matched the original on other inputs."""
    graph, used, _ = record(function, inputs, weights)
    inputs = [torch.randn_like(x) for x in inputs]
    expected = run_graph(graph, inputs, used)
    apply(graph)
    drop_unused(graph)
    actual = run_graph(graph, inputs, used)
    assert error(actual, expected) <= tolerance
    assert (actual.dtype, actual.stride()) == (expected.dtype, expected.stride())
    return op_names(graph)[:-1]


def as_on_a_gpu(graph, **how):
    """Rewritten as a GPU's graph would be, but to be run on the CPU."""
    graph = serialise.loads(serialise.dumps(graph).replace('"cpu"', '"cuda:0"'))
    passes.rewrite(graph, **how)
    return serialise.loads(serialise.dumps(graph).replace('"cuda:0"', '"cpu"'))


def skip_unless_cpu_has(dtype):
    try:
        functional.conv2d(torch.ones(1, 1, 1, 1, dtype=dtype), torch.ones(1, 1, 1, 1, dtype=dtype))
    except RuntimeError:
        pytest.skip(f"torch {torch.__version__} has no {dtype} on a CPU")


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.GroupNorm(8, width)
        self.conv = nn.Conv2d(width, width, 3, padding=1)
        self.gain = 0.5

    def forward(self, x):
        return x + self.gain * self.conv(functional.silu(self.norm(x)))


class Net(nn.Module):
    """Wide enough, with `net_input`, for its convolutions to have derived weights."""

    def __init__(self, width=64):
        super().__init__()
        self.first = nn.Conv2d(4, width, 1)
        self.blocks = nn.ModuleList(Block(width) for _ in range(3))
        self.register_buffer("offset", torch.randn(width, 1, 1))
        self.eval()

    def forward(self, x):
        x = self.first(x) + self.offset
        for block in self.blocks:
            x = block(x)
        return x


def net_input():
    return torch.randn(2, 4, 32, 32)


def seed_parameters(model):
    """A fresh ldm UNet outputs zeros, and every comparison would pass."""
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape)
        wide = parameter.dim() > 1
        parameter.data = noise * parameter[0].numel() ** -0.5 if wide else noise * 0.1 + name.endswith("weight")
    return model.eval()


def ldm_unet(**changes):
    from ldm.modules.diffusionmodules.openaimodel import UNetModel

    config = {"image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 64, "num_res_blocks": 1}
    config.update(attention_resolutions=[2], channel_mult=[1, 2], num_heads=4, legacy=False)
    config.update(use_spatial_transformer=True, context_dim=48)
    return seed_parameters(UNetModel(**{**config, **changes}))


def sdxl_layout():
    """Three levels, the first without attention, deeper transformers with linear projections, and a vector input."""
    config = {"model_channels": 32, "channel_mult": [1, 2, 4], "attention_resolutions": [2, 4], "transformer_depth": 2}
    config.update(num_heads=-1, num_head_channels=16, use_linear_in_transformer=True)
    unet = ldm_unet(**config, num_classes=2, context_dim=[48, 48])
    unet.label_emb = seed_parameters(nn.Sequential(nn.Linear(24, 128), nn.SiLU(), nn.Linear(128, 128)))
    return unet


def diffusers_unet(widths=(64, 128)):
    from diffusers import UNet2DConditionModel

    return UNet2DConditionModel(
        block_out_channels=widths,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=48,
    ).eval()


def unet_inputs(height=32, width=32, batch=2):
    return torch.randn(batch, 4, height, width), torch.rand(batch) * 999, torch.randn(batch, 77, 48)


def recorded_unet(make, dtype, size=48):
    """Its graph in this dtype, the graph's arguments, eager's result in this dtype, and the exact one."""
    skip_unless_cpu_has(dtype)
    exact_unet, (latents, timestep, text) = make().to(dtype).float(), unet_inputs(size, size, 1)
    inputs = [each.to(dtype) for each in (latents.repeat(2, 1, 1, 1), timestep.repeat(2), torch.cat([text, -text]))]
    unet = copy.deepcopy(exact_unet).to(dtype)
    if make is ldm_unet:  # as the WebUI runs it: GroupNorm32 widens its input, and autocast the rest
        unet.dtype = dtype
        for norm in unet.modules():
            if type(norm).__name__ == "GroupNorm32":
                norm.forward = lambda x, n=norm: functional.group_norm(
                    x.float(), 32, n.weight.float(), n.bias.float()
                ).to(x)

    def call(model, *inputs):
        result = model(*inputs)
        return getattr(result, "sample", result)

    with contextlib.nullcontext() if dtype == torch.float32 else torch.autocast("cpu", dtype):
        graph, weights, eager = record(lambda *inputs: call(unet, *inputs), inputs, list(unet.parameters()))
    return graph, inputs, weights, eager, call(exact_unet, *(each.float() for each in inputs))


def graph_entries(folder):
    """All that a cache holds but its memos."""
    return [entry for entry in Store(folder).entries() if entry.about.engine != MEMO]


def foreign(source, **names):
    """The namespace of code that belongs to no model."""
    namespace = {"__name__": "some_extension", "torch": torch, **names}
    exec(textwrap.dedent(source), namespace)
    return namespace


@contextlib.contextmanager
def eager_products():
    """Yields the names of the products and convolutions that run outside any graph."""
    found, run_graph = [], Executable.outputs

    def marked(*args):
        with torch.profiler.record_function("in a graph"):
            return run_graph(*args)

    with pytest.MonkeyPatch.context() as patch, torch.profiler.profile() as profile:
        patch.setattr(Executable, "outputs", marked)
        yield found
    events = profile.events()
    graphs = [each.time_range for each in events if each.name == "in a graph"]
    for event in events:
        is_inside = any(each.start <= event.time_range.start <= each.end for each in graphs)
        if event.name in ("aten::convolution", "aten::addmm", "aten::mm", "aten::bmm") and not is_inside:
            found.append(event.name)
