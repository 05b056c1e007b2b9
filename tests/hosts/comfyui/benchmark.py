"""Times SD1.5 images or Flux's sampling in the ComfyUI that ONEDIFF_TEST_COMFYUI names, with our nodes and alone."""

import argparse
import os
import tempfile
import time
from pathlib import Path

from real_comfyui import TORCH_ATTENTION, ComfyUI, Workflow, write_models

WAYS = ("plain", "OneDiff", "Faster", "TorchCompileModel")


def image(way, steps, seed):
    flow = Workflow()
    model, clip, vae = flow.checkpoint()
    if way in ("OneDiff", "Faster"):
        model, vae = flow.OneDiff(model=model, preset="faster" if way == "Faster" else "same"), flow.VaeSpeedup(vae=vae)
    elif way == "TorchCompileModel":
        model = flow.TorchCompileModel(model=model, backend="inductor")
    prompts = [flow.CLIPTextEncode(clip=clip, text=text) for text in ("a lighthouse", "")]
    samples = flow.sample(model, prompts, size=512, steps=steps, seed=seed)
    flow.SaveImage(images=flow.VAEDecode(samples=samples, vae=vae), filename_prefix="image")
    return flow


def flux(way, steps, seed):
    """At its real width, with one block of each kind."""
    flow = Workflow()
    model = flow.UNETLoader(unet_name="flux.safetensors", weight_dtype="default")
    if way in ("OneDiff", "Faster"):
        model = flow.OneDiff(model=model, preset="faster" if way == "Faster" else "same")
    elif way == "TorchCompileModel":
        model = flow.TorchCompileModel(model=model, backend="inductor")
    flow.sample(model, flow.prompts(4096), size=512, empty="EmptySD3LatentImage", cfg=1, steps=steps, seed=seed)
    return flow


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["sd15", "flux"], default="sd15")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--without", nargs="+", choices=WAYS[2:], default=())
    options = parser.parse_args()
    if not os.environ.get("ONEDIFF_TEST_COMFYUI"):
        parser.error("ONEDIFF_TEST_COMFYUI names no ComfyUI")
    work = flux if options.model == "flux" else image
    with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as models:
        write_models(Path(models))
        comfyui = ComfyUI(Path(os.environ["ONEDIFF_TEST_COMFYUI"]).resolve(), Path(data), Path(models))
        comfyui.start(TORCH_ATTENTION, "--cache-lru", "100")  # or each way's nodes would be made anew on its turn
        try:
            for seed, steps in enumerate([1, *[options.steps] * options.rounds]):  # the first round builds
                runs = {way: timed(comfyui, work(way, steps, seed)) for way in WAYS if way not in options.without}
                slow, plain = runs["plain"]
                assert runs["OneDiff"][1].graph_calls > steps and not runs["OneDiff"][1].eager_calls
                for way, (seconds, picture) in runs.items():
                    print(*picture.shown.values())
                    error = (picture.latents - plain.latents).norm() / plain.latents.norm()
                    print(
                        f"{steps} steps, {way}: {seconds:.1f} s, {slow / seconds:.2f}x, error {error:.1e}", flush=True
                    )
        finally:
            comfyui.stop()


def timed(comfyui, flow):
    start = time.perf_counter()
    picture = comfyui.run(flow)
    return time.perf_counter() - start, picture


if __name__ == "__main__":
    main()
