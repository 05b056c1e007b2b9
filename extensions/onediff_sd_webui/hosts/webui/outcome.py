"""The panel's one line on the latest job."""

from typing import NamedTuple

from ...modes.presets import modes_for
from ...modes.registry import MODES
from ...runtime.job import Report
from ..summary import in_words, verdict_in_words
from .request import Request

NO_JOB_YET = "No image yet. The first one at each size takes longer."


class Outcome(NamedTuple):
    request: Request
    report: Report | None  # None if the job ran untouched
    notices: list[str]

    def line(self, is_running: bool) -> str:
        if self.report is None:
            return f"The {'present image is' if is_running else 'last image was'} made without OneDiff."
        if region := self.report.compiling:
            return f"Preparing the {region.partition('.')[0]} for this size…"
        if is_running and not self.report.sped_up and not self.notices:
            return "Starting…"
        line = in_words(self.report)
        asked = modes_for(self.request.preset, self.request.modes).levels
        unused = [MODES[name].noun for name in asked if name not in self.report.modes]
        if unused and (self.report.sped_up or self.report.stepped_aside) and not is_running:
            line += f" Made without {' and '.join(unused)}."
        is_complete = line in ("Compiled.", verdict_in_words(self.report))
        return f"{line} Advanced says why." if self.notices and not is_complete else line
