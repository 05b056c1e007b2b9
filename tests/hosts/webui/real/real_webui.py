"""Starts the WebUI that ONEDIFF_TEST_WEBUI names, on loopback, with all of its data in a temporary folder."""

import base64
import contextlib
import io
import json
import os
import re
import shutil
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy
from PIL import Image

from onediff_sd_webui.cache.store import Store

HERE = Path(__file__).parent
REPOSITORY = HERE.parents[3]
COUNTERS = ("graph_calls", "eager_calls", "recordings", "compiles", "cache_hits", "extra_calls")
FLAGS = """--skip-torch-cuda-test --no-hashing --skip-prepare-environment --skip-version-check
    --server-name 127.0.0.1"""
A1111_FLAGS = "--use-cpu all --no-half --precision full --opt-sdp-attention --do-not-download-clip"
FORGE_FLAGS = "--always-cpu --all-in-fp32 --attention-pytorch"
ENVIRONMENT = {
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_HUB_OFFLINE": "1",
    "COMMANDLINE_ARGS": "",
    "PYTHONUNBUFFERED": "1",
}


def python_of(folder):
    candidates = [
        os.environ.get("ONEDIFF_TEST_WEBUI_PYTHON"),
        folder / "venv/bin/python",
        folder / "venv/Scripts/python.exe",
    ]
    for candidate in filter(None, candidates):
        if Path(candidate).exists():
            return str(candidate)
    raise FileNotFoundError(f"{folder} has no venv; name its Python in ONEDIFF_TEST_WEBUI_PYTHON")


def is_forge(folder):
    return (folder / "modules_forge").is_dir()


def is_reforge(folder):
    return is_forge(folder) and (folder / "ldm_patched/modules").is_dir()


def is_neo(folder):
    return (folder / "backend/nn/wan.py").is_file()


def write_models(folder, models):
    made = subprocess.run(
        [python_of(folder), HERE / "seeded_models.py", folder, models],
        env={**os.environ, **ENVIRONMENT},
        capture_output=True,
        text=True,
    )
    assert made.returncode == 0, made.stderr


def prepare(folder, data, extensions=(), **settings):
    """`extensions` are copied from the WebUI's own, without their models."""
    ours = data / "extensions/onediff"
    for part in ("scripts", "extensions", "javascript"):
        shutil.copytree(REPOSITORY / part, ours / part)
    for file in ("metadata.ini", "style.css"):
        shutil.copy(REPOSITORY / file, ours)
    shutil.copytree(HERE / "probe", data / "extensions/probe")
    shutil.copy(REPOSITORY / "tests/handicaps.py", data / "extensions/probe")
    large = shutil.ignore_patterns(".git", "*.safetensors", "*.pth", "*.pt", "*.bin", "*.onnx")
    for name in extensions:
        shutil.copytree(folder / "extensions" / name, data / "extensions" / name, ignore=large)
    usual = {"sd_model_checkpoint": "sd1.safetensors", "live_previews_enable": False, "auto_launch_browser": "Disable"}
    usual.update(show_progress_type="Approx cheap")
    usual.update(onediff_compiler_backend="replay")
    # The WebUI restores an overridden setting only if the file already holds it.
    usual.update(upcast_attn=False, token_merging_ratio=0, hypertile_enable_unet=False, lora_functional=False)
    usual.update(sd_vae="Automatic", batch_cond_uncond=True, pad_cond_uncond=False, skip_early_cond=0)
    (data / "ui-config.json").write_text("{}")  # NegPiP reads it before the WebUI has written one
    (data / "config.json").write_text(json.dumps({**usual, **settings}))


@dataclass(repr=False)
class Picture:
    pixels: numpy.ndarray
    latents: numpy.ndarray
    infotext: str
    comments: str
    counted: dict
    unet: int
    left_behind: int
    status: dict
    images: list
    patched: list  # the names of the layers that other code changes

    @property
    def engine(self):
        found = re.search("OneDiff: ([^,]*)", self.infotext)
        return found and found[1]

    @property
    def calls(self):
        return self.counted["graph_calls"], self.counted["eager_calls"]

    @property
    def patched_kinds(self):
        """The last part of each one's path."""
        return {name.rpartition(".")[2] for name in self.patched}

    def assert_same_as(self, eager, engine="replay"):
        assert self.engine == engine, self.status["job_notices"]
        assert self.latent_error(eager) < 1e-4
        assert self.pixel_error(eager) <= 2
        assert self.counted["graph_calls"] > 0
        assert self.left_behind == 0

    def latent_error(self, reference):
        return numpy.linalg.norm(self.latents - reference.latents) / numpy.linalg.norm(reference.latents)

    def pixel_error(self, reference):
        return numpy.abs(self.pixels - reference.pixels).max()


class WebUI:
    def __init__(self, folder, data, models, **usual_job):
        self.folder, self.data, self.models = folder, data, models
        self.usual_job = {"steps": 4, "width": 256, "height": 256, "checkpoint": "sd1.safetensors", **usual_job}
        self.log = data / "webui.log"
        self._process = None

    def start(self, *flags, auth=None):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        command = [python_of(self.folder), "launch.py", *FLAGS.split(), "--port", str(port)]
        command += (FORGE_FLAGS if is_forge(self.folder) else A1111_FLAGS).split()
        command += ["--model-ref"] if is_neo(self.folder) else ["--no-download-sd-model", "--models-dir"]
        command += [self.models, "--data-dir", self.data]
        command += ["--gradio-allowed-path", self.folder]  # with another data folder Forge refuses its own scripts
        environment = {**os.environ, **ENVIRONMENT}
        environment.pop("ONEDIFF_CACHE_DIR", None)
        with self.log.open("w") as log:
            self._process = subprocess.Popen(
                [*command, *(flags or ["--api"])], cwd=self.folder, env=environment, stdout=log, stderr=log
            )
        self.client = httpx.Client(base_url=self.url, timeout=3600, auth=auth, trust_env=False)
        self.client.headers["Connection"] = "close"  # the WebUI drops the connection after an error
        self._wait_for_start(1)

    def reload_ui(self):
        starts = self._starts()
        with contextlib.suppress(httpx.TransportError):
            self.client.post("/probe/reload-ui")
        self._wait_for_start(starts + 1)

    def _starts(self):
        return self.log.read_bytes().count(b"Startup time:")

    def _wait_for_start(self, number):
        """The log comes first, because a request crashes a WebUI that is still adding its middleware."""
        deadline = time.monotonic() + 300
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                if self._starts() >= number and self.client.get("/probe/ready", timeout=5).status_code == 200:
                    return
            time.sleep(0.5)
        self.stop()
        raise RuntimeError(f"the WebUI did not start:\n{self.log.read_text()}")

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self.client.close()

    def restart(self, *flags, auth=None):
        self.stop()
        self.start(*flags, auth=auth)

    def status(self):
        return self.client.get("/onediff/v1/status").raise_for_status().json()

    def get(self, key):
        return self.client.get("/probe/setting", params={"key": key}).raise_for_status().json()

    def set(self, **settings):
        self.client.post("/sdapi/v1/options", json=settings).raise_for_status()

    @contextlib.contextmanager
    def setting(self, **settings):
        """For settings that act only when they are applied, which `override_settings` skips."""
        before = {key: self.get(key) for key in settings}
        self.set(**settings)
        try:
            yield
        finally:
            self.set(**before)

    def ops_in_unet_graph(self, size, engine):
        store = Store(self.data / "cache/onediff")
        found = [
            each for each in store.entries() if (*each.about.subject[1:3], each.about.engine) == ("UNet", size, engine)
        ]
        return {row[0] for entry in found for row in json.loads(store.read(entry.key))}

    def memory(self):
        return self.client.get("/probe/memory").json()

    def post(self, mode="txt2img", probe="", settings=None, **fields):
        body = {"prompt": "a lighthouse", "seed": 7, "sampler_name": "Euler", **self.usual_job, **fields}
        body["override_settings"] = {"sd_model_checkpoint": body.pop("checkpoint"), **(settings or {})}
        body["alwayson_scripts"] = {"probe": {"args": [probe]}, **fields.get("alwayson_scripts", {})}
        if mode == "img2img":
            body = {"init_images": [seeded_image()], "denoising_strength": 0.75, **body}
        return self.client.post(f"/sdapi/v1/{mode}", json=body)

    def generate(self, *args, **fields):
        before = self.status()
        response = self.post(*args, **fields)
        assert response.status_code == 200, response.text + self.log.read_text()[-3000:]
        after, probed = self.status(), self.client.get("/probe").json()
        images = [pixels_of(image) for image in response.json()["images"]]
        return Picture(
            pixels=images[0],
            latents=numpy.array(probed["latents"], float),
            infotext=json.loads(response.json()["info"])["infotexts"][0],
            comments=probed["comments"].replace("\\", "/"),
            counted={name: after[name] - before[name] for name in COUNTERS},
            unet=probed["unet"],
            left_behind=probed["left_behind"],
            status=after,
            images=images,
            patched=probed["patched"],
        )

    def eager(self, *args, **fields):
        picture = self.generate(*args, **fields)
        assert (picture.counted["graph_calls"], picture.engine) == (0, None)
        return picture

    def compiled(self, *args, **fields):
        return self.generate(*args, **{"script_name": "OneDiff", **fields})

    def compare(self, *args, engine="replay", **fields):
        """Compiled goes first, so that it is the one that must merge LoRAs and meet a new checkpoint."""
        compiled = self.compiled(*args, **fields)
        compiled.assert_same_as(self.eager(*args, **fields), engine)
        return compiled


def pixels_of(encoded):
    return numpy.asarray(Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB")).astype(int)


def encoded(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def seeded_image(seed=0):
    pixels = numpy.random.default_rng(seed).integers(0, 256, (16, 16, 3), dtype=numpy.uint8)
    return encoded(Image.fromarray(pixels).resize((256, 256)))


def control_units(*units):
    usual = {
        "enabled": True,
        "module": "none",
        "model": "control",
        "image": seeded_image(1),
        "save_detected_map": False,
    }
    return {"alwayson_scripts": {"ControlNet": {"args": [{**usual, **unit} for unit in units]}}}
