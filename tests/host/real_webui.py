"""Starts the WebUI that ONEDIFF_TEST_WEBUI names, on loopback, with all of its data in a temporary folder."""

import base64
import contextlib
import io
import json
import os
import shutil
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy
from PIL import Image

HERE = Path(__file__).parent
REPOSITORY = HERE.parent.parent
COUNTERS = ("graph_calls", "eager_calls", "recordings", "compiles", "cache_hits")
FLAGS = """--use-cpu all --no-half --precision full --opt-sdp-attention --skip-torch-cuda-test --no-hashing
    --skip-prepare-environment --skip-version-check --no-download-sd-model --do-not-download-clip
    --server-name 127.0.0.1"""
ENVIRONMENT = {"GRADIO_ANALYTICS_ENABLED": "False", "HF_HUB_OFFLINE": "1", "COMMANDLINE_ARGS": ""}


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


def prepare(folder, data):
    made = subprocess.run(
        [python_of(folder), HERE / "seeded_models.py", folder, data],
        env={**os.environ, **ENVIRONMENT},
        capture_output=True,
        text=True,
    )
    assert made.returncode == 0, made.stderr
    for part in ("scripts", "extensions"):
        shutil.copytree(REPOSITORY / part, data / "extensions/onediff" / part)
    shutil.copy(REPOSITORY / "metadata.ini", data / "extensions/onediff")
    shutil.copytree(HERE / "probe", data / "extensions/probe")
    settings = {
        "sd_model_checkpoint": "sd1.safetensors",
        "live_previews_enable": False,
        "auto_launch_browser": "Disable",
    }
    # The WebUI restores an overridden setting only if the file already holds it.
    settings.update(upcast_attn=False, token_merging_ratio=0, hypertile_enable_unet=False, lora_functional=False)
    (data / "config.json").write_text(json.dumps({**settings, "show_progress_type": "Approx cheap"}))


@dataclass
class Picture:
    pixels: numpy.ndarray
    latents: numpy.ndarray
    infotext: str
    comments: str
    counted: dict
    unet: int
    left_behind: int

    def latent_error(self, reference):
        return numpy.linalg.norm(self.latents - reference.latents) / numpy.linalg.norm(reference.latents)

    def pixel_error(self, reference):
        return numpy.abs(self.pixels - reference.pixels).max()


class WebUI:
    def __init__(self, folder, data):
        self.folder, self.data = folder, data
        self.log = data / "webui.log"
        self._process = None

    def start(self, *flags, auth=None):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        command = [python_of(self.folder), "launch.py", *FLAGS.split(), "--data-dir", self.data, "--port", str(port)]
        environment = {**os.environ, **ENVIRONMENT}
        environment.pop("ONEDIFF_CACHE_DIR", None)
        with self.log.open("w") as log:
            self._process = subprocess.Popen(
                [*command, *(flags or ["--api"])], cwd=self.folder, env=environment, stdout=log, stderr=log
            )
        self.client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, auth=auth, trust_env=False)
        self._wait_for_a_load_other_than(None)

    def reload_ui(self):
        load = self.client.get("/probe/load").json()
        with contextlib.suppress(httpx.TransportError):
            self.client.post("/probe/reload-ui")
        self._wait_for_a_load_other_than(load)

    def _wait_for_a_load_other_than(self, previous):
        deadline = time.monotonic() + 300
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                response = self.client.get("/probe/load", timeout=5)
                if response.status_code == 200 and response.json() != previous:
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

    def post(self, mode="txt2img", checkpoint="sd1.safetensors", probe="", settings=None, **fields):
        body = {"prompt": "a lighthouse", "seed": 7, "steps": 4, "width": 256, "height": 256, "sampler_name": "Euler"}
        body["override_settings"] = {"sd_model_checkpoint": checkpoint, **(settings or {})}
        body["alwayson_scripts"] = {"probe": {"args": [probe]}, **fields.pop("alwayson_scripts", {})}
        if mode == "img2img":
            body.update(init_images=[start_image()], denoising_strength=0.75)
        return self.client.post(f"/sdapi/v1/{mode}", json={**body, **fields})

    def eager(self, *args, **fields):
        before = self.status()
        response = self.post(*args, **fields)
        assert response.status_code == 200, response.text + self.log.read_text()[-3000:]
        after, probed = self.status(), self.client.get("/probe").json()
        image = Image.open(io.BytesIO(base64.b64decode(response.json()["images"][0])))
        return Picture(
            pixels=numpy.asarray(image).astype(int),
            latents=numpy.array(probed["latents"]),
            infotext=json.loads(response.json()["info"])["infotexts"][0],
            comments=probed["comments"],
            counted={name: after[name] - before[name] for name in COUNTERS},
            unet=probed["unet"],
            left_behind=probed["left_behind"],
        )

    def compiled(self, *args, **fields):
        return self.eager(*args, script_name="OneDiff", **fields)


def start_image():
    pixels = numpy.random.default_rng(0).integers(0, 256, (16, 16, 3), dtype=numpy.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).resize((256, 256)).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
