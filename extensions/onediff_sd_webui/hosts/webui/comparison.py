"""The result of a measurement, and its wording."""

import base64
import dataclasses
import functools
import io
from typing import Any

from PIL import Image

_THUMBNAIL_PIXELS = 384
_SAME_SPEED = 0.03  # one image each cannot tell a smaller gap from chance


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

    @property
    def headline(self) -> str:
        ratio = self.plain.seconds / self.fast.seconds
        if abs(ratio - 1) < _SAME_SPEED:
            return f"About the same speed with OneDiff ({ratio:.2f}x)."
        return f"{ratio:.2f}x as fast with OneDiff{'' if ratio > 1 else ', which is slower'}."

    @property
    def trials(self) -> dict[str, Trial]:
        return {"With OneDiff": self.fast, "Without OneDiff": self.plain}

    def cost_of(self, trial: Trial) -> str:
        return f"{trial.seconds:.2f} s, {trial.peak_bytes / 2**30:.1f} GB of {self.memory} at most"

    @property
    def remarks(self) -> str:
        differ = (
            f"Colours differ by {self.mean_difference:.2f} of 255 on average, and by {self.largest_difference} at most."
        )
        difference = differ if self.largest_difference else "The pictures are identical."
        return f"{difference} The first image with OneDiff took {self.first_seconds:.1f} s."

    @property
    def report(self) -> str:
        figures = {title: self.cost_of(trial) for title, trial in self.trials.items()}
        lines = (f"{name}: {value}" for name, value in {**figures, **self.facts}.items())
        return "\n".join([self.headline, self.remarks, self.summary, *lines])
