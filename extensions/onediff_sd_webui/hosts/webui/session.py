"""Decides which of the WebUI's jobs are compiled, and leaves the models untouched at all other times.

It wraps `process_images_inner` and `unload_model_weights`, because no callback marks a failed job or an unloading.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from fastapi import HTTPException
from modules import extra_networks, processing, sd_models, shared

from ...engines.registry import AUTO, ENGINES, REPLAY
from ...reporting import notify
from ...runtime.job import Report
from ..patching import wrapped
from . import choices, infotext, picks, settings
from .background import LongAction
from .forks.adapter import Adapter
from .generation import Generation
from .measuring import Measurer
from .outcome import NO_JOB_YET, Outcome
from .parts import WebUIParts
from .request import BadRequest, Request
from .swaps import Swaps

REQUEST_ATTRIBUTE = "onediff_request"  # on `p`, so that it follows the copies that scripts make
AXES_ATTRIBUTE = "onediff_axes"  # likewise: the fields of a request that X/Y/Z plot sets
CHOICES_ATTRIBUTE = "onediff_choices"  # likewise: what the panel said, before a plot or a measurement changed it
_OFF = Request(enabled=False)


@contextlib.contextmanager
def bad_requests_as_422() -> Iterator[None]:
    try:
        yield
    except BadRequest as error:
        raise HTTPException(422, f"OneDiff: {error}") from None


class Session:
    def __init__(self, host: Adapter) -> None:
        self.host = host
        self.parts = WebUIParts(host)
        self.swaps = Swaps(host)
        self.notices: list[str] = []  # of the latest compiled job
        self.measurer = Measurer(host, self._free_all_memory, self.summary)
        self.doctor, self.compiler_install = LongAction(), LongAction()
        self._outcome: Outcome | None = None  # of the latest job
        self._compiled_outcome: Outcome | None = None  # of the latest with OneDiff on
        self._generations: list[Generation | None] = []  # the innermost last; None for one that runs untouched
        self.jobs_begun = 0
        self._patches = contextlib.ExitStack()
        # No callback marks the end of a job that fails, or an unloading.
        self._patches.enter_context(wrapped(processing, "process_images_inner", self._around_generation))
        self._patches.enter_context(wrapped(sd_models, "unload_model_weights", self._around_unloading))
        self._patches.enter_context(host.told_of_memory(lambda: ENGINES[REPLAY].bytes_held))

    @property
    def is_busy(self) -> bool:
        return bool(self._generations)

    def summary(self) -> str:
        return self._outcome.line(self.is_busy) if self._outcome else NO_JOB_YET

    def process_images(self, p: Any, request: Request) -> Any:
        seen_before = self.jobs_begun
        setattr(p, REQUEST_ATTRIBUTE, request)
        try:
            processed = processing.process_images(p)
        finally:
            delattr(p, REQUEST_ATTRIBUTE)
        if request.enabled and self.jobs_begun == seen_before:
            self.notices = ["the job ran untouched because another extension replaced process_images_inner"]
            self._outcome = Outcome(request, Report(), self.notices)
            notify(self.notices[0])
        return processed

    def before_step(self, params: Any) -> None:
        if generation := self._generation():
            self.swaps.before_step(generation.report.replaced_graphs)
            generation.before_step(params.x, params.total_sampling_steps, starts_a_pass=params.denoiser.step == 0)

    def after_step(self, _params: Any) -> None:
        if generation := self._generation():
            self.swaps.after_step(generation.report.replaced_graphs)
            generation.publish()

    def on_model_loaded(self, _sd_model: Any) -> None:
        self.host.weights_may_have_changed()
        if generation := self._generation():
            generation.resume()
        self.parts.free_memory()
        self.parts.release_discarded()

    def close(self) -> None:
        self.doctor.stop.set()
        self._patches.close()
        self.parts.release()

    def _generation(self) -> Generation | None:
        return self._generations[-1] if self._generations else None

    def _around_generation(self, process: Callable[..., Any], p: Any, *args: Any, **kwargs: Any) -> Any:
        self.jobs_begun += 1
        generate = functools.partial(self._generate, functools.partial(process, p, *args, **kwargs), p)
        if self._generations:  # ADetailer filters our scripts out of the jobs that it nests
            outer = self._generation()
            return generate(
                dataclasses.replace(outer.request, always_recompile=False, chooses_anew=False) if outer else _OFF
            )
        with bad_requests_as_422():
            from_api = choices.from_alwayson_scripts(p)  # even if it is overruled, a mistake in it is reported
        request, chosen = getattr(p, REQUEST_ATTRIBUTE, None) or from_api, list[picks.Pick]()
        page = choices.from_the_page(p)
        measures = page is not None and self.measurer.takes(page.measure_token)
        if request is None and page and (page.is_ticked or measures or settings.always_on()):
            request, chosen = choices.read_controls(page.controls)
        if page and request and not hasattr(p, CHOICES_ATTRIBUTE):
            setattr(p, CHOICES_ATTRIBUTE, request)
        if not (measures or self.measurer.is_running):
            self.measurer.forget_failures()
        request = (request or Request(enabled=settings.always_on())).changed(getattr(p, AXES_ATTRIBUTE, {}))
        with picks.applied(p, chosen) if chosen else contextlib.nullcontext():
            return self._measure(p, request, page.measure_token) if page and measures else generate(request)

    def _measure(self, p: Any, request: Request, token: str) -> Any:
        try:
            return self.measurer.run(p, request, self.process_images, token)
        finally:
            self._outcome = self._compiled_outcome or self._outcome

    def _generate(self, process: Callable[[], Any], p: Any, request: Request) -> Any:
        for key in infotext.job_keys():
            p.extra_generation_params.pop(key, None)  # the cells of a grid share this dict
        generation = Generation(p, request, self.host, self.parts, self._generation()) if request.enabled else None
        if not self._generations and (generation is None or generation.engine != AUTO):
            ENGINES.release(but=generation.engine if generation else "")  # a worker may hold a copy of the weights
        if generation is None:
            self.parts.free_memory()
            if (chosen := getattr(p, CHOICES_ATTRIBUTE, _OFF)).enabled:  # so that a paste does not turn it off
                p.extra_generation_params.update(infotext.describe_choices(chosen, chosen.backend))
        if not self._generations:
            self._outcome = Outcome(request, None, [])
            if generation:
                self._outcome = self._compiled_outcome = Outcome(request, generation.report, generation.notices)
        anew = self.parts.graphs().measurements.again() if request.chooses_anew else contextlib.nullcontext()
        with anew, self._innermost(generation), self._compiling(generation) if generation else contextlib.nullcontext():
            return process()

    @contextlib.contextmanager
    def _innermost(self, generation: Generation | None) -> Iterator[None]:
        outer = self._generation()
        if outer:
            outer.publish()
            outer.suspend()
        elif generation:
            self.notices = generation.notices
        self._generations.append(generation)
        try:
            yield
        finally:
            self._generations.pop()
            if outer:
                if generation:
                    outer.include(generation)
                outer.publish()
                outer.resume()

    @contextlib.contextmanager
    def _compiling(self, generation: Generation) -> Iterator[None]:
        finished = False
        try:
            with wrapped(extra_networks, "activate", self._around_activation):
                generation.begin()
                yield
            finished = not (shared.state.interrupted or shared.state.skipped)
        finally:
            generation.end()
            self.swaps.abandon()
            if not finished or self.host.offloads_weights():
                self.parts.free_memory()

    def _around_activation(self, activate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.parts.restore_weight_layouts()  # or Forge's backups and merged copies would keep their layout
        result = self.swaps.around_activation(activate, *args, **kwargs)
        if generation := self._generation():
            misfits = self.host.misfits(name for name, _ in self.host.active_loras())
            generation.add_notices([f"the LoRA {name!r} was made for another model family" for name in misfits])
        return result

    def _around_unloading(self, unload: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._free_all_memory()
        return unload(*args, **kwargs)

    def _free_all_memory(self) -> None:
        self.parts.free_memory()
        ENGINES.release()
