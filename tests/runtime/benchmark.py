"""Measures what the first steps cost, and what a patch on every cross-attention costs, on the full-size SD1.5 UNet."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

import onediff_sd_webui as od
from onediff_sd_webui.samples.full_size import SD15, Part

FIRST_STEPS, SIZE = 4, 512


def loaded(folder):
    part = Part(SD15)
    part.map_weights(folder / "weights", torch.float32, torch.device("cpu"))
    sum(weight.sum() for weight in part.parameters())  # so that no step pays for reading the file
    return part


def seconds(part, step):
    inputs, start = part.inputs(SIZE, step), time.perf_counter()
    part(*inputs)
    return time.perf_counter() - start


def one_start(folder, options):
    part = loaded(folder)
    start = time.perf_counter()
    od.compile(part.model, options={"cache_dir": folder / "cache"})
    times = [time.perf_counter() - start, *(seconds(part, step) for step in range(FIRST_STEPS + options.rounds))]
    step, counted = statistics.median(times[-options.rounds :]), od.stats()
    extra = sum(times[: 1 + FIRST_STEPS]) / step - FIRST_STEPS
    print(f"first step {times[1]:.1f} s, later ones {step:.1f} s: the first {FIRST_STEPS} cost {extra:.2f} steps extra")
    print(f"  compiles {counted.compiles}, extra calls {counted.extra_calls}, eager calls {counted.eager_calls}")


def first_steps(folder, options):
    for start in ("With an empty cache", "After a restart"):
        print(start, end=": ", flush=True)
        subprocess.run(
            [sys.executable, __file__, "one_start", f"--rounds={options.rounds}", f"--folder={folder}"], check=True
        )


def patched_step(folder, options):
    plain, patched = loaded(folder), loaded(folder)
    for name, layer in patched.named_modules():
        if name.endswith("attn2"):
            layer.forward = lambda *args, inner=layer.forward, **kwargs: inner(*args, **kwargs)
    for part in (plain, patched):
        od.compile(part.model, options={"cache_dir": folder / "patched"})
        seconds(part, 0)
    rounds = [[seconds(part, step) for part in (plain, patched)] for step in range(options.rounds)]
    shares = sorted(one / other for one, other in rounds)
    print("Seconds, plain and patched:", ", ".join(f"{one:.2f} and {other:.2f}" for one, other in rounds))
    print(f"The patched step keeps {statistics.median(shares):.0%} of the speed ({shares[0]:.0%} to {shares[-1]:.0%})")
    print(f"  eager calls {od.stats().eager_calls}")


def shares(_folder, _options):
    """Of the counted operations in matmuls and attention, for the layers that patches leave out."""
    part = Part(SD15).requires_grad_(True)
    with torch.enable_grad(), FlopCounterMode(display=False) as counter:
        part(*(each.to("meta") for each in part.inputs(SIZE, 0)))
    counted = {name.partition(".")[2]: sum(each.values()) for name, each in counter.get_flop_counts().items()}
    kinds = {
        "cross-attention": lambda name, _: name.endswith("attn2"),
        "self-attention": lambda name, _: name.endswith("attn1"),
        "linear layers": lambda _, layer: isinstance(layer, torch.nn.Linear),
        "layers between blocks": lambda name, _: name.endswith(("conv_in", "conv_out", "downsamplers.0", "embedding")),
    }
    for kind, is_one in kinds.items():
        total = sum(counted.get(name, 0) for name, layer in part.named_modules() if is_one(name, layer))
        print(f"{kind}: {total / counter.get_total_flops():.1%}")


@torch.no_grad()
def main():
    measures = {each.__name__: each for each in (first_steps, patched_step, shares, one_start)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="+", choices=measures)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="keeps the weights and the cache")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        if not (folder / "weights").exists():
            Part(SD15).write_weights(folder / "weights", torch.float32, torch.device("cpu"), None)
        for name in options.measures:
            measures[name](folder, options)


if __name__ == "__main__":
    main()
