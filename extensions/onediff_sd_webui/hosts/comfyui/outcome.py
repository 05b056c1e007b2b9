"""What one node did in one run of a workflow, over all the samplers that it feeds, in an artist's words."""

import collections
import dataclasses

from ...capture.vouched import PACKED
from ...modes.base import Level
from ...modes.registry import MODES
from ...runtime.job import Report
from ..parts import CONTROL_MODEL, VAE_DECODER, VAE_ENCODER
from ..patchers import overrides
from ..summary import changes_in_words, exceptions, verdict_in_words
from .authors import node_behind
from .measuring import Gain
from .progress import WatchedReport
from .shares import Ran, Shares, percent, shares_of

_NOUNS = {CONTROL_MODEL: "ControlNet", VAE_DECODER: "VAE", VAE_ENCODER: "VAE"}
_BESIDE_THE_SHARE = {
    Ran.IN_A_HOST_CALL: "{}% of the {} is in quantised or offloaded layers, which ComfyUI's own code computes. "
    "The work between them is compiled.",
    Ran.SOMETIMES_IN_GRAPHS: "{}% of the {} was compiled for only a part of the run.",
}
_SHORTEST_WAIT = 0.1  # seconds; less is not worth a line


@dataclasses.dataclass
class Use:
    """One sampling, or one call of a VAE. It holds no model."""

    shares: dict[str, Shares]  # by the models' nouns
    has_compiled: bool
    modes: dict[str, Level]
    remarks: list[str]
    seconds_preparing: float
    verdict: str | None  # in words

    @classmethod
    def of(cls, report: WatchedReport) -> "Use":
        shares = collections.defaultdict[str, Shares](Shares)
        for name, module in report.models:
            shares[_NOUNS.get(name, "model")].update(shares_of(module, name, report))
        remarks = [*_left_out(report), *_notices(report)]
        return cls(
            shares,
            bool(report.sped_up),
            dict(report.modes),
            remarks,
            report.seconds_preparing,
            verdict_in_words(report),
        )


@dataclasses.dataclass
class Outcome:
    uses: list[Use] = dataclasses.field(default_factory=list)
    gains: list[Gain] = dataclasses.field(default_factory=list)
    remark: str = ""  # about the node's own inputs

    def in_words(self) -> str:
        """One statement a line, the main one first."""
        measured = Gain.total(self.gains).lines() if self.gains else self._verdicts()
        modes = {name: level for use in self.uses for name, level in use.modes.items()}
        changes = [changes_in_words(modes)] if modes else []
        lines = [*measured, *self._shares(), *changes, *self._remarks(), self.remark and _sentence(self.remark)]
        if (seconds := sum(use.seconds_preparing for use in self.uses)) >= _SHORTEST_WAIT:
            lines.append(f"This run spent {seconds:.1f} s preparing.")
        return "\n".join(filter(None, lines))

    def _verdicts(self) -> list[str]:
        """One that holds for only some passes says so."""
        counts, uses = collections.Counter(use.verdict for use in self.uses if use.verdict), len(self.uses)
        return [text if count == uses else f"In {count} of {uses} passes: {text}" for text, count in counts.items()]

    def _shares(self) -> list[str]:
        if not any(use.has_compiled for use in self.uses):
            return [] if all(use.verdict for use in self.uses) and self.uses else ["Nothing was compiled."]
        total = collections.defaultdict[str, Shares](Shares)
        for use in self.uses:
            for noun, shares in use.shares.items():
                total[noun].update(shares)
        parts = " and ".join(f"{percent(shares, Ran.IN_GRAPHS)}% of the {noun}" for noun, shares in total.items())
        others = (
            words.format(percent(shares, ran), noun)
            for noun, shares in total.items()
            for ran, words in _BESIDE_THE_SHARE.items()
            if percent(shares, ran)
        )
        return [f"Compiled {parts}, counted by weights.", *others]

    def _remarks(self) -> list[str]:
        counts = collections.Counter(remark for use in self.uses for remark in dict.fromkeys(use.remarks))
        uses = len(self.uses)
        return [
            _sentence(remark) if count == uses else f"In {count} of {uses} passes, {remark}."
            for remark, count in counts.items()
        ]


def _sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."


def _left_out(report: WatchedReport) -> list[str]:
    patched = {name: cause for name, cause in report.patched.items() if cause != PACKED}  # the share tells of those
    phrases = exceptions(Report(sped_up=report.sped_up, left_out=report.left_out, patched=patched), node_behind)
    if report.attention_override and any(cause.endswith(overrides.KEY) for _, cause in report.notices):  # as a break
        phrases.append(f"the attention that {node_behind(f'({report.attention_override})')} replaces")
    remarks = [f"OneDiff does not compile {phrase}" for phrase in phrases]
    if not all(map(node_behind, set(report.left_out.values()))):
        remarks.append("ComfyUI's console says why")
    return remarks


def _notices(report: WatchedReport) -> list[str]:
    """Those about settings. One about a region names functions and layers, so only the console has it."""
    regions = tuple(f"{name}{end}" for name, _ in report.models for end in ". ")
    notices = [text for (_, cause), text in report.notices.items() if cause == text and not text.startswith(regions)]
    for name in report.modes:  # it changed the picture all the same
        notices = [each.replace(f"{MODES[name].noun} is off", f"{MODES[name].noun} was partly off") for each in notices]
    return [each.rstrip(".") for each in notices]
