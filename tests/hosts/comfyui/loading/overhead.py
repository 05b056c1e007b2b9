"""Times steps under the stand-in for dynamic VRAM, in the ComfyUI that ONEDIFF_TEST_COMFYUI names.

python  full-depth models so narrow that a step is nearly all Python: our time over ComfyUI's own
gain    real widths: the speed-up under dynamic VRAM, beside that with plain weights

Each figure is the median over rounds in which the contenders take turns.
"""

import argparse
import os
import statistics
import time
from pathlib import Path

from inside import ON_A_GPU, Inside


def models(part):
    from narrow_models import flux, sdxl

    if part == "python":
        return {"sdxl": sdxl(64, (1, 2, 2), (0, 2, 10), 2, 64, 4), "flux": flux(128, 19, 38, 2)}
    return {"sdxl": sdxl(320, (1, 2, 4), (0, 1, 2), 1, 2048, 64), "flux": flux(3072, 1, 1, 48)}


def step_seconds(part, name, loads, engine, rounds, dtype):
    """For each load, ComfyUI's own times and ours."""
    import torch
    from narrow_models import build, finish_builds, machine, sample, sped_up

    from onediff_sd_webui import stats

    model, steps, tokens = (models(part)[name], 7, 1) if part == "python" else (models(part)[name], 2, 77)

    def seconds(load, patcher):
        times = []

        def timed(_step, call):
            start = time.perf_counter()
            result = call()
            if ON_A_GPU:
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
            return result

        with machine(load, card=cards[load]):
            sample(model, patcher, steps, timed, tokens)
        return statistics.median(times[1:])  # the first loads the weights

    contenders, cards = [], {}
    for load in loads:
        with machine(load, logs=False) as cards[load]:
            contenders += [
                (load, own := build(model, load, getattr(torch, dtype))),
                (load, sped_up(own, engine=engine)),
            ]
    for _ in range(2):
        for each in contenders:
            seconds(*each)
        finish_builds()
    before = stats()
    times = list(zip(*([seconds(*each) for each in contenders] for _ in range(rounds)), strict=True))
    after = stats()
    assert after.graph_calls > before.graph_calls
    assert (after.recordings, after.eager_calls) == (before.recordings, before.eager_calls)
    return [times[at : at + 2] for at in range(0, len(times), 2)]


def ratio(first, second):
    return statistics.median(a / b for a, b in zip(first, second, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["python", "gain"])
    parser.add_argument("--models", nargs="+", default=["sdxl", "flux"])
    parser.add_argument("--load", default="dynamic")
    parser.add_argument("--engine", help="replay for python, and native for gain, unless given")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if not os.environ.get("ONEDIFF_TEST_COMFYUI"):
        parser.error("ONEDIFF_TEST_COMFYUI names no ComfyUI")
    engine = options.engine or {"python": "replay", "gain": "native"}[options.part]
    loads = [options.load, *["plain"] * (options.part == "gain")]
    for name in options.models:
        inside = Inside.of(Path(os.environ["ONEDIFF_TEST_COMFYUI"]))
        (own, ours), *plain = inside(
            "overhead.step_seconds", options.part, name, loads, engine, options.rounds, options.dtype
        )
        inside.close()
        alone, with_us = (statistics.median(each) * 1e3 for each in (own, ours))
        line = f"{name}, {options.load}: {alone:.1f} ms alone, {with_us:.1f} ms with OneDiff"
        if plain:
            gain, whole = ratio(own, ours), ratio(*plain[0])
            print(f"{line}: {gain:.2f}x, {gain / whole:.0%} of the {whole:.2f}x with plain weights", flush=True)
        else:
            print(f"{line}: {ratio(ours, own):.2f} of its time", flush=True)


if __name__ == "__main__":
    main()
