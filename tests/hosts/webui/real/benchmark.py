"""Measures whole images, first images and memory through the API of the A1111 that ONEDIFF_TEST_WEBUI names."""

import argparse
import contextlib
import functools
import os
import statistics
import tempfile
import time
from pathlib import Path

from full_size_models import CHECKPOINT, write_full_size_models
from real_webui import WebUI, control_units, prepare, write_models

MIB = 1 << 20


@contextlib.contextmanager
def launched(folder, models, extensions=(), **job):
    with tempfile.TemporaryDirectory() as data:
        webui = WebUI(folder, Path(data), models, **job)
        settings = {"sd_model_checkpoint": webui.usual_job["checkpoint"], "onediff_compiler_backend": "auto"}
        prepare(folder, webui.data, extensions, **settings)
        webui.start("--nowebui")
        try:
            yield webui
        finally:
            webui.stop()


def timed(generate, **job):
    start = time.perf_counter()
    picture = generate(**job)
    assert picture.engine in (None, "replay", "native"), picture.comments
    return time.perf_counter() - start, picture


def whole_images(folder, models, options):
    with launched(folder, models, checkpoint=CHECKPOINT, width=512, height=512) as webui:
        race(webui, options, {}, ("same", "faster"))


def controlled_images(folder, models, options):
    with launched(folder, models, ["sd-webui-controlnet"], checkpoint=CHECKPOINT, width=512, height=512) as webui:
        race(webui, options, control_units({}), ("same",))


def race(webui, options, job, presets):
    ways = {name: functools.partial(webui.compiled, **job, script_args=[{"preset": name}]) for name in presets}
    webui.eager(**job, steps=1, width=64, height=64)  # loads the models
    for way in ways.values():
        way(steps=1)  # records the graphs
    for seed in range(options.rounds):
        slow, eager = timed(webui.eager, **job, steps=options.steps, seed=seed)
        for name, way in ways.items():
            fast, compiled = timed(way, steps=options.steps, seed=seed)
            print(f"{options.steps} steps: eager {slow:.1f} s, {name} {fast:.1f} s, {slow / fast:.2f}x")
            print(f"  latents differ by {compiled.latent_error(eager):.1e}, pixels {compiled.pixel_error(eager)}")
            print(f"  {compiled.infotext[compiled.infotext.index('OneDiff') :]}", flush=True)


def first_images(folder, models, options):
    with launched(folder, models, checkpoint=CHECKPOINT, width=512, height=512, steps=options.steps) as webui:
        for start in ("with an empty cache", "after a restart"):
            webui.eager(steps=1, width=64, height=64)  # loads the models
            (first, picture), (later, again) = timed(webui.compiled), timed(webui.compiled)
            print(f"{options.steps} steps, {start}: first {first:.1f} s, next {later:.1f} s, {first / later:.2f}x")
            print(f"  {picture.counted}; their pixels differ by {picture.pixel_error(again)}")
            webui.restart("--nowebui")


def memory(folder, models, _options):
    families = ["sd1", "sdxl", "sd2", "other-sd1"] * 5
    stay = {"override_settings_restore_afterwards": False}
    series = {
        "20 model switches": [{"checkpoint": f"{family}.safetensors", **stay} for family in families],
        "30 sizes": [{"width": 256 + 8 * (n % 6), "height": 256 + 8 * (n // 6)} for n in reversed(range(30))],
    }
    for name, jobs in series.items():
        for way in ("eager", "compiled"):
            with launched(folder, models, steps=1) as webui:
                readings = [timed(getattr(webui, way), **job) and webui.memory() for job in jobs]
            for kind in ("tensor_bytes", "resident_bytes"):
                # Four at a time, so that each reading covers all the families.
                means = [statistics.mean(each[kind] for each in part) / MIB for part in (readings[4:8], readings[-4:])]
                print(f"{name}, {way}, {kind}: {means[0]:.0f} MiB in jobs 5 to 8, {means[1]:.0f} MiB in the last four")


def main():
    measures = {each.__name__: each for each in (whole_images, controlled_images, first_images, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="+", choices=measures)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    if not os.environ.get("ONEDIFF_TEST_WEBUI"):
        parser.error("ONEDIFF_TEST_WEBUI names no WebUI")
    folder = Path(os.environ["ONEDIFF_TEST_WEBUI"]).resolve()
    with tempfile.TemporaryDirectory() as models:
        write_models(folder, Path(models))
        if options.measures != ["memory"]:
            write_full_size_models(folder, Path(models))
        for name in options.measures:
            measures[name](folder, Path(models), options)


if __name__ == "__main__":
    main()
