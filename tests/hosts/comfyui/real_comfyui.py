"""Starts the ComfyUI that ONEDIFF_TEST_COMFYUI names, on loopback, and runs workflows through its HTTP API."""

import contextlib
import itertools
import json
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import torch
from full_size_models import CHECKPOINT, write_full_size_models
from real_webui import COUNTERS, REPOSITORY, python_of
from safetensors.torch import load_file, save_file
from seeded_weights import seeded_like

IP_ADAPTER_PACK = "ComfyUI_IPAdapter_plus"
FLAGS = "--cpu --listen 127.0.0.1 --disable-api-nodes --database-url sqlite:///:memory:"
TORCH_ATTENTION = "--use-pytorch-cross-attention"
NARROW_UNET, NARROW_FLUX = "v1-5-pruned-emaonly-fp16.safetensors", "flux1-schnell-fp8.safetensors"  # the templates'
SPED_UP = "Sped up: 2.0x on this machine."  # the probe fixes the times
WHOLE = "Compiled 100% of the model, counted by weights."
CACHED = "Slightly changed by step cache (balanced)."
_RUNS = itertools.count()


def write_models(models):
    write_full_size_models(None, models)
    (models / "unet").mkdir()
    save_file(seeded_like(_flux(), 4), models / "unet/flux.safetensors")
    layer = "diffusion_model.double_blocks.0.img_attn.proj"
    parts = {f"{layer}.lora_down.weight": torch.empty(4, 3072), f"{layer}.lora_up.weight": torch.empty(3072, 4)}
    save_file(seeded_like(parts, 5), models / "Lora/flux.safetensors")


def write_narrow_models(models):
    """Empty files, for which the probe's loader makes narrow models."""
    (models / "Stable-diffusion").mkdir()
    for name in (NARROW_UNET, NARROW_FLUX):
        (models / "Stable-diffusion" / name).touch()


@contextlib.contextmanager
def running(tmp_path_factory, write):
    """`write` fills the folder of models."""
    if not os.environ.get("ONEDIFF_TEST_COMFYUI"):
        pytest.skip("ONEDIFF_TEST_COMFYUI names no ComfyUI")
    write(models := tmp_path_factory.mktemp("models"))
    server = ComfyUI(Path(os.environ["ONEDIFF_TEST_COMFYUI"]).resolve(), tmp_path_factory.mktemp("comfyui"), models)
    server.start(TORCH_ATTENTION)
    try:
        yield server
    finally:
        server.stop()
        shutil.rmtree(models)


def _flux(width=3072):
    """At its real width, with one block of each kind."""
    layers = {"img_in": (1, 64 / width), "txt_in": (1, 4096 / width), "final_layer.linear": (64 / width, 1)}
    layers.update({"time_in.in_layer": (1, 256 / width), "vector_in.in_layer": (1, 768 / width)})
    layers.update(
        {"time_in.out_layer": (1, 1), "vector_in.out_layer": (1, 1), "final_layer.adaLN_modulation.1": (2, 1)}
    )
    stream = {"mod.lin": (6, 1), "attn.qkv": (3, 1), "attn.proj": (1, 1), "mlp.0": (4, 1), "mlp.2": (1, 4)}
    layers.update({f"double_blocks.0.{kind}_{name}": size for kind in ("img", "txt") for name, size in stream.items()})
    single = {"linear1": (7, 1), "linear2": (1, 5), "modulation.lin": (3, 1)}
    layers.update({f"single_blocks.0.{name}": size for name, size in single.items()})
    shapes = {f"{name}.weight": [round(each * width) for each in size] for name, size in layers.items()}
    shapes.update({f"{name}.bias": [round(size[0] * width)] for name, size in layers.items()})
    norms = ("double_blocks.0.img_attn", "double_blocks.0.txt_attn", "single_blocks.0")
    shapes.update({f"{name}.norm.{kind}_norm.scale": [128] for name in norms for kind in ("query", "key")})
    return {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}


class Workflow:
    """`flow.KSampler(...)` adds a node and gives its first output."""

    def __init__(self):
        self.nodes = {}

    def __getattr__(self, kind):
        def add(**inputs):
            same = sum(node["class_type"] == kind for node in self.nodes.values())
            self.nodes[name := f"{kind}{same or ''}"] = {"class_type": kind, "inputs": inputs}
            return [name, 0]

        return add

    def checkpoint(self, file=CHECKPOINT):
        """Its model, text encoder and VAE."""
        name, _ = self.CheckpointLoaderSimple(ckpt_name=file)
        return [name, 0], [name, 1], [name, 2]

    def prompts(self, width=768):
        return [self.SeededConditioning(seed=seed, width=width) for seed in (1, 2)]

    def sample(self, model, prompts=None, size=64, empty="EmptyLatentImage", latent=None, **changes):
        latent = self.Afresh(
            latent=latent or getattr(self, empty)(width=size, height=size, batch_size=1), run=next(_RUNS)
        )
        positive, negative = prompts or self.prompts()
        how = {"seed": 7, "steps": 2, "cfg": 5, "sampler_name": "euler", "scheduler": "normal", "denoise": 1, **changes}
        return self.keep(self.KSampler(model=model, positive=positive, negative=negative, latent_image=latent, **how))

    def keep(self, samples):
        self.SaveLatent(samples=samples, filename_prefix="latent")
        return samples


def freeu(flow, model):
    return flow.FreeU_V2(model=model, b1=1.3, b2=1.4, s1=0.9, s2=0.2)


def easy_cache(flow, model):
    return flow.EasyCache(model=model, reuse_threshold=0.2, start_percent=0.15, end_percent=0.95, verbose=False)


def lines(text):
    """A node's, without the time spent preparing, which depends on the tests before."""
    return [line for line in text.splitlines() if not line.startswith("This run spent")]


class ComfyUI:
    def __init__(self, folder, data, models):
        self.folder, self.data, self.log = folder, data, data / "comfyui.log"
        ours = data / "custom_nodes/onediff"
        for part in ("extensions", "example_workflows", "web"):
            shutil.copytree(REPOSITORY / part, ours / part)
        for file in ("__init__.py", "pyproject.toml"):
            shutil.copy(REPOSITORY / file, ours)
        shutil.copytree(Path(__file__).with_name("probe"), data / "custom_nodes/probe")
        shutil.copy(REPOSITORY / "tests/handicaps.py", data / "custom_nodes/probe")
        if (pack := folder / "custom_nodes" / IP_ADAPTER_PACK).is_dir():
            shutil.copytree(pack, data / "custom_nodes" / IP_ADAPTER_PACK, ignore=shutil.ignore_patterns(".git"))
        (data / "input").mkdir()
        for seed, name in enumerate(("positive", "negative")):
            embedding = torch.randn(1, 1024, generator=torch.Generator().manual_seed(seed))
            torch.save(embedding, data / f"input/{name}.ipadpt")
        places = {"checkpoints": "Stable-diffusion", "loras": "Lora", "diffusion_models": "unet"}
        places.update(controlnet="ControlNet", ipadapter="ControlNet", base_path=str(models))
        (data / "paths.yaml").write_text(json.dumps({"tests": places}))

    def start(self, *flags):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        command = [python_of(self.folder), "main.py", *FLAGS.split(), *flags, "--port", str(port)]
        command += ["--base-directory", self.data, "--extra-model-paths-config", self.data / "paths.yaml"]
        environment = {
            name: value for name, value in os.environ.items() if name not in ("ONEDIFF_CACHE_DIR", "PYTHONPATH")
        }
        with self.log.open("w") as log:
            self._process = subprocess.Popen(command, cwd=self.folder, env=environment, stdout=log, stderr=log)
        self.client = httpx.Client(base_url=self.url, timeout=600, trust_env=False)
        deadline = time.monotonic() + 300
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                assert self.client.get("/onediff/v1/status").status_code == 200, self.log.read_text()
                return
            time.sleep(0.5)
        self.stop()
        raise RuntimeError(f"ComfyUI did not start:\n{self.log.read_text()}")

    def stop(self):
        self._process.kill()
        self._process.wait()
        self.client.close()

    def status(self):
        return self.client.get("/onediff/v1/status").raise_for_status().json()

    def queue(self, flow):
        response = self.client.post("/prompt", json={"prompt": flow.nodes})
        assert response.status_code == 200 and not response.json()["node_errors"], response.text
        return response.json()["prompt_id"]

    def wait_for(self, prompt):
        while not (history := self.client.get(f"/history/{prompt}").json()):
            time.sleep(0.1)
        return history[prompt]

    def said(self, flow):
        """The nodes' texts after a run that need save no latents."""
        assert self.wait_for(self.queue(flow))["status"]["status_str"] == "success", self.log.read_text()[-4000:]
        return self.status()["nodes"]

    def run(self, flow):
        before = self.status()
        outcome = self.wait_for(self.queue(flow))
        assert outcome["status"]["status_str"] == "success", self.log.read_text()[-4000:]
        after, saved = self.status(), dict(sorted(outcome["outputs"].items()))
        files = [self.data / "output" / each["latents"][0]["filename"] for each in saved.values() if "latents" in each]
        latents = [load_file(file)["latent_tensor"] for file in files]
        counted = {name: after[name] - before[name] for name in COUNTERS}
        assert self.client.get("/probe").json() == {"left_behind": 0}
        return SimpleNamespace(**counted, all=latents, latents=latents[0], status=after, shown=after["nodes"])
