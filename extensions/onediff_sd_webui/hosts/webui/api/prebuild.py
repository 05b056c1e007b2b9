"""Makes throwaway images in the background, so that a server's graphs are ready before its first customer."""

import contextlib
import itertools
import re
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from modules import call_queue, processing, scripts, shared
from PIL import Image

from ....engines.registry import EAGER, ENGINES
from ....reporting import notify
from .. import infotext
from ..request import BadRequest, Request
from ..session import Session

MAX_JOBS = 32  # half of what a region remembers
MAX_SIDE = 4096
MAX_BATCH_SIZE = 64
_STEPS = 3  # the recording, the capture, and a replay of that
_KEYS = ("sizes", "batch_sizes", "img2img", "prompt", "negative_prompt")


class Order(NamedTuple):
    width: int
    height: int
    batch_size: int
    img2img: bool
    prompt: str
    negative_prompt: str


class Busy(Exception):
    pass


def parse_orders(body: Any) -> list[Order]:
    if not isinstance(body, dict):
        raise BadRequest('the body must be an object, such as {"sizes": ["512x512"]}')
    for key in body:
        if key not in _KEYS:
            raise BadRequest(f"unknown key {key!r}; the keys are: {', '.join(_KEYS)}")
    sizes = dict.fromkeys(map(_size, _some(body, "sizes", None)))
    batch_sizes = dict.fromkeys(map(_batch_size, _some(body, "batch_sizes", [1])))
    if len(sizes) * len(batch_sizes) > MAX_JOBS:
        raise BadRequest(f"sizes and batch_sizes make more than {MAX_JOBS} combinations")
    img2img, prompts = body.get("img2img", False), (body.get("prompt", ""), body.get("negative_prompt", ""))
    if not isinstance(img2img, bool):
        raise BadRequest(f"img2img must be true or false, not {img2img!r}")
    if not all(isinstance(prompt, str) for prompt in prompts):
        raise BadRequest("prompt and negative_prompt must be texts")
    return [Order(width, height, batch, img2img, *prompts) for width, height in sizes for batch in batch_sizes]


def _some(body: dict[str, Any], key: str, default: Any) -> list[Any]:
    values = body.get(key, default)
    if not isinstance(values, list) or not values:
        raise BadRequest(f"{key} must be a list that is not empty")
    return values


def _size(text: Any) -> tuple[int, int]:
    found = re.fullmatch("([0-9]{1,5})x([0-9]{1,5})", text) if isinstance(text, str) else None
    if found is None or not all(64 <= int(side) <= MAX_SIDE and int(side) % 8 == 0 for side in found.groups()):
        raise BadRequest(f'sizes must be like "512x768", in multiples of 8 from 64 to {MAX_SIDE}, not {text!r}')
    return int(found[1]), int(found[2])


def _batch_size(value: Any) -> int:
    if type(value) is not int or not 1 <= value <= MAX_BATCH_SIZE:
        raise BadRequest(f"batch_sizes must be whole numbers from 1 to {MAX_BATCH_SIZE}, not {value!r}")
    return value


class Prebuilder:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._running = threading.Lock()
        self._done = self._total = 0
        self._errors: list[str] = []
        self._closed = False

    def status(self) -> dict[str, Any]:
        return {
            "ready": not self._running.locked() and not self._errors,
            "prebuild": {"done": self._done, "total": self._total, "errors": list(self._errors)},
        }

    def start(self, orders: list[Order]) -> None:
        if not self._running.acquire(blocking=False):
            raise Busy("another prebuild is still running")
        self._done, self._total, self._errors = 0, len(orders), []
        threading.Thread(target=self._build_all, args=(orders,), name="onediff-prebuild", daemon=True).start()

    def close(self) -> None:
        self._closed = True

    def _build_all(self, orders: list[Order]) -> None:
        try:
            for order in itertools.takewhile(lambda _: not self._closed, orders):
                try:
                    self._build(order)
                except Exception as error:  # the other sizes may well fit
                    self._errors.append(f"{order.width}x{order.height}, batch {order.batch_size}: {error}")
                    notify(f"a prebuild failed at {self._errors[-1]}")
                self._done += 1
        finally:
            self._running.release()

    def _build(self, order: Order) -> None:
        start = time.perf_counter()
        self._make_an_image(order)
        if started := ENGINES.builds.finishing_after(start):
            for build in started:
                build.finished.wait()  # outside the queue, where it holds up nobody
            if not self._closed:
                self._make_an_image(order)  # the new engine is verified and takes over

    def _make_an_image(self, order: Order) -> None:
        """The lock is taken for each job, so customers get their turns in between."""
        with call_queue.queue_lock, _as_a_job(), contextlib.closing(_processing_for(order)) as p:
            self._session.process_images(p, Request(wait=False, times=True))
            if shared.state.interrupted or shared.state.skipped:
                raise RuntimeError("it was interrupted")
            if p.extra_generation_params.get(infotext.KEY, EAGER) == EAGER:
                raise RuntimeError("; ".join(self._session.notices) or "no graph ran")


@contextlib.contextmanager
def _as_a_job() -> Iterator[None]:
    # Or the throwaway prompt would replace the user's last one in params.txt.
    no_history, shared.cmd_opts.no_prompt_history = shared.cmd_opts.no_prompt_history, True
    shared.state.begin(job="onediff_prebuild")
    try:
        yield
    finally:
        shared.cmd_opts.no_prompt_history = no_history
        shared.state.end()
        shared.total_tqdm.clear()


def _processing_for(order: Order) -> Any:
    fields = {name: value for name, value in order._asdict().items() if name != "img2img"}
    fields.update(steps=_STEPS, sampler_name="Euler", seed=0, restore_faces=False)
    fields.update(do_not_save_samples=True, do_not_save_grid=True)
    fields.update(sd_model=shared.sd_model)  # reading it waits for the load at start-up, which a job would run into
    if order.img2img:
        grey = Image.new("RGB", (order.width, order.height), "grey")
        fields.update(init_images=[grey], denoising_strength=1, override_settings={"save_init_img": False})
    kind = processing.StableDiffusionProcessingImg2Img if order.img2img else processing.StableDiffusionProcessingTxt2Img
    job = kind(**fields)
    job.scripts, job.script_args = scripts.ScriptRunner(), ()  # an empty one, since reForge cannot do without
    return job
