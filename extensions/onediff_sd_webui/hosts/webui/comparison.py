"""The result of a measurement, and its wording."""

import base64
import dataclasses
import functools
import io
from typing import Any

from PIL import Image

from ..trials import cost_in_words, speed_in_words

_THUMBNAIL_PIXELS = 384


@dataclasses.dataclass(frozen=True)
class Trial:
    image: Image.Image
    seconds: float
    peak_bytes: int

    @functools.cached_property
    def thumbnail_url(self) -> str:
        small, file = self.image.convert("RGB"), io.BytesIO()  # without the infotext
        small.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
        small.save(file, "JPEG", quality=92)
        return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


@dataclasses.dataclass(frozen=True)
class Comparison:
    fast: Trial
    plain: Trial
    first_seconds: float  # of the first image with OneDiff
    mean_difference: float
    largest_difference: int
    memory: str  # the kind that was watched
    summary: str
    facts: dict[str, Any]
    subject: str  # the preset and the size, as a sentence

    @property
    def headline(self) -> str:
        return speed_in_words(self.plain.seconds / self.fast.seconds)

    @property
    def trials(self) -> dict[str, Trial]:
        return {"With OneDiff": self.fast, "Without OneDiff": self.plain}

    def cost_of(self, trial: Trial) -> str:
        return cost_in_words(trial.seconds, trial.peak_bytes, self.memory)

    @property
    def remarks(self) -> str:
        differ = (
            f"Colours differ by {self.mean_difference:.2f} of 255 on average, and by {self.largest_difference} at most."
        )
        difference = differ if self.largest_difference else "The pictures are identical."
        return f"{self.subject} {difference} The first image with OneDiff took {self.first_seconds:.1f} s."

    @property
    def report(self) -> str:
        figures = {title: self.cost_of(trial) for title, trial in self.trials.items()}
        lines = (f"{name}: {value}" for name, value in {**figures, **self.facts}.items())
        return "\n".join([self.headline, self.remarks, self.summary, *lines])
