"""Draws the same pictures eagerly and compiled, with and without a LoRA, and again in a second process."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy
import torch
from PIL import Image
from torch import nn

from ..hosts.python.library import compile, restore
from ..reporting import stats
from ..samples import sample_models
from .sheet import contact_sheet
from .table import format_table

PICTURES = 8
STEPS = 20


@dataclass
class _Run:
    label: str
    pixels: numpy.ndarray
    seconds: float
    graph_calls: int
    compiles: int
    cache_hits: int


def run(output: Path, pictures: int = PICTURES, steps: int = STEPS) -> int:
    try:
        unet, trained = sample_models.trained_unet(), True
        print(f"Model: {sample_models.TRAINED_MODEL}, {pictures} pictures of 32x32 in {steps} steps.")
    except OSError:
        unet, trained = sample_models.seeded_unet(), False
        print(f"{sample_models.TRAINED_MODEL} could not be downloaded. Using a seeded model, which draws only noise.")
    original = {name: tensor.clone() for name, tensor in unet.state_dict().items()}
    sample_models.sample(unet, pictures, 1)  # so that eager is not timed with torch's own start-up

    eager = _draw("eager", unet, pictures, steps)
    with tempfile.TemporaryDirectory() as cache:
        compile(unet, options={"cache_dir": cache})
        once = _start(unet, pictures)
        first = _draw("compiled", unet, pictures, steps)
        _merge_seeded_lora(unet)
        swapped = _draw("compiled, LoRA swapped in", unet, pictures, steps)
        unet.load_state_dict(original)
        again = _draw("compiled, LoRA out again", unet, pictures, steps)
        _merge_seeded_lora(restore(unet))
        eager_lora = _draw("eager with the LoRA", unet, pictures, steps)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            after_restart, restarted = pool.submit(_draw_after_restart, trained, cache, pictures, steps).result()

    pairs = [(eager, eager), (first, eager), (again, eager), (restarted, eager)]
    pairs += [(eager_lora, eager_lora), (swapped, eager_lora)]
    header = ("", "seconds", "speed", "largest difference", "graph calls", "compiles")
    print("\nSpeed. Eager is plain PyTorch, without OneDiff.")
    print(format_table([header, *(_row(*pair) for pair in pairs)]))
    starts = {"with an empty cache": once, "after a restart": after_restart}
    rows = [(label, f"{each.seconds:.1f}", str(each.compiles), str(each.cache_hits)) for label, each in starts.items()]
    print("\nOne-time cost: the first step, which is not in the times above.")
    print(f"{format_table([('', 'seconds', 'compiles', 'cache hits'), *rows])}\n")
    picture = output / "side-by-side.png"
    contact_sheet([(each.label, list(map(Image.fromarray, each.pixels))) for each, _ in pairs]).save(picture)
    print(f"The pictures are in {picture}")
    return 0


def _draw(label: str, unet: nn.Module, pictures: int, steps: int) -> _Run:
    print(f"Drawing: {label}", flush=True)
    return _timed(label, unet, pictures, steps)


def _start(unet: nn.Module, pictures: int) -> _Run:
    print("Preparing", flush=True)
    return _timed("", unet, pictures, 1)


def _timed(label: str, unet: nn.Module, pictures: int, steps: int) -> _Run:
    before, start = stats(), time.perf_counter()
    images = sample_models.sample(unet, pictures, steps)
    seconds, after = time.perf_counter() - start, stats()
    pixels = ((images.clamp(-1, 1) + 1) * 127.5).round().to(torch.uint8).permute(0, 2, 3, 1).numpy()
    counted = (getattr(after, name) - getattr(before, name) for name in ("graph_calls", "compiles", "cache_hits"))
    return _Run(label, pixels, seconds, *counted)


def _draw_after_restart(trained: bool, cache: str, pictures: int, steps: int) -> tuple[_Run, _Run]:
    unet = sample_models.trained_unet(local_files_only=True) if trained else sample_models.seeded_unet()
    compile(unet, options={"cache_dir": cache})
    return _start(unet, pictures), _draw("compiled, second process", unet, pictures, steps)


def _merge_seeded_lora(unet: nn.Module, rank: int = 4, strength: float = 0.05) -> None:
    """Adds a random low-rank update to each convolution in place, as the WebUI merges a trained one."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for layer in unet.modules():
            if isinstance(layer, nn.Conv2d) and min(layer.in_channels, layer.out_channels) > rank:
                weight = layer.weight
                up = torch.randn(len(weight), rank, generator=generator)
                update = up @ torch.randn(rank, weight[0].numel(), generator=generator)
                weight.add_(update.view_as(weight), alpha=float(strength * weight.norm() / update.norm()))


def _row(each: _Run, reference: _Run) -> list[str]:
    difference = numpy.abs(each.pixels.astype(int) - reference.pixels).max()
    figures = [f"{each.seconds:.1f}", f"{reference.seconds / each.seconds:.2f}x", f"{difference}/255"]
    return [each.label, *figures, *map(str, (each.graph_calls, each.compiles))]
