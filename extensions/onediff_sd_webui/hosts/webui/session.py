"""Decides which of the WebUI's jobs are compiled, and leaves the models untouched at all other times."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from fastapi import HTTPException
from modules import extra_networks, processing, sd_models, shared

from ...engines.registry import AUTO, ENGINES, REPLAY
from ...modes.registry import MODES
from ...reporting import notify
from ..patching import wrapped
from . import infotext, settings
from .forks.adapter import Adapter
from .generation import Generation
from .parts import Parts
from .request import BadRequest, Request, parse_request
from .swaps import Swaps

ALWAYS_ON_TITLE = "OneDiff Always On"
REQUEST_ATTRIBUTE = "onediff_request"  # on `p`, so that it follows the copies that scripts make
AXES_ATTRIBUTE = "onediff_axes"  # likewise: the fields of a request that X/Y/Z plot sets


@contextlib.contextmanager
def bad_requests_as_422() -> Iterator[None]:
    try:
        yield
    except BadRequest as error:
        raise HTTPException(422, f"OneDiff: {error}") from None


class Session:
    def __init__(self, host: Adapter) -> None:
        self.host = host
        self.parts = Parts(host)
        self.swaps = Swaps(host)
        self.notices: list[str] = []  # of the latest compiled job
        self._generations: list[Generation | None] = []  # the innermost last; None for one that runs untouched
        self._generations_seen = 0
        self._patches = contextlib.ExitStack()
        # No callback marks the end of a job that fails, or an unloading.
        self._patches.enter_context(wrapped(processing, "process_images_inner", self._around_generation))
        self._patches.enter_context(wrapped(sd_models, "unload_model_weights", self._around_unloading))
        self._patches.enter_context(host.told_of_memory(lambda: ENGINES[REPLAY].bytes_held))

    @property
    def is_busy(self) -> bool:
        return bool(self._generations)

    def process_images(self, p: Any, request: Request) -> Any:
        seen_before = self._generations_seen
        setattr(p, REQUEST_ATTRIBUTE, request)
        try:
            processed = processing.process_images(p)
        finally:
            delattr(p, REQUEST_ATTRIBUTE)
        if request.enabled and self._generations_seen == seen_before:
            self.notices = ["the job ran untouched because another extension replaced process_images_inner"]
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
        self._patches.close()
        self.parts.release()

    def _generation(self) -> Generation | None:
        return self._generations[-1] if self._generations else None

    def _around_generation(self, process: Callable[..., Any], p: Any, *args: Any, **kwargs: Any) -> Any:
        self._generations_seen += 1
        with bad_requests_as_422():
            request = self._request_for(p)
        for key in (infotext.KEY, *(mode.infotext_key for mode in MODES.values())):
            p.extra_generation_params.pop(key, None)  # the cells of a grid share this dict
        generation = Generation(p, request, self.host, self.parts, self._generation()) if request.enabled else None
        if not self._generations and (generation is None or generation.engine != AUTO):
            ENGINES.release(but=generation.engine if generation else "")  # a worker may hold a copy of the weights
        if generation is None:
            self.parts.free_memory()
        with self._innermost(generation), self._compiling(generation) if generation else contextlib.nullcontext():
            return process(p, *args, **kwargs)

    def _request_for(self, p: Any) -> Request:
        if self._generations:  # ADetailer filters our scripts out of the jobs that it nests
            outer = self._generation()
            return dataclasses.replace(outer.request, always_recompile=False) if outer else Request(enabled=False)
        from_api = _always_on_request(p)  # even if it is overruled, a mistake in it is reported
        request = getattr(p, REQUEST_ATTRIBUTE, None) or from_api or Request(enabled=settings.always_on())
        return request.changed(getattr(p, AXES_ATTRIBUTE, {}))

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
        self.parts.restore_filters()  # or Forge's backups and merged copies would keep their layout
        return self.swaps.around_activation(activate, *args, **kwargs)

    def _around_unloading(self, unload: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.parts.free_memory()
        ENGINES.release()
        return unload(*args, **kwargs)


def _always_on_request(p: Any) -> Request | None:
    for script in getattr(p.scripts, "alwayson_scripts", ()):
        if script.name == ALWAYS_ON_TITLE.lower():
            given = [each for each in (p.script_args or ())[script.args_from : script.args_to] if each is not None]
            return parse_request(given, f'the args of "{ALWAYS_ON_TITLE}"') if given else None
    return None
