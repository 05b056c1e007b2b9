"""LoRAs picked in the panel. They become tags in the prompt, so the host's own Lora applies and records them."""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

KEY = "OneDiff LoRAs"
_TAG = re.compile(r"<lora:([^:>]+):([^:>]+)>")
_SPECIAL_IN_A_PROMPT = ":>#="


class Pick(NamedTuple):
    name: str
    strength: float

    @property
    def tag(self) -> str:
        return f"<lora:{self.name}:{self.strength:g}>"

    def is_named_in(self, prompt: str) -> bool:
        uncommented = re.sub("#.*", "", prompt)
        return re.search(f"<(lora|lyco):{re.escape(self.name)}[:>]", uncommented) is not None


def check(picks: Sequence[Pick]) -> None:
    for name, strength in picks:
        if any(sign in name for sign in _SPECIAL_IN_A_PROMPT):
            raise ValueError(f"the LoRA {name!r} cannot be named in a prompt; rename its file without : > # or =")
        if not isinstance(strength, (int, float)) or not math.isfinite(strength):
            raise ValueError(f"the LoRA {name!r} has no strength; give it a number")


def repeats(names: Sequence[str]) -> list[str]:
    """A sentence for each name that is there more than once."""
    repeated = (name for name in dict.fromkeys(names) if names.count(name) > 1)
    return [f"{name} is picked more than once. Only its first row counts." for name in repeated]


@contextlib.contextmanager
def applied(p: Any, picks: Sequence[Pick]) -> Iterator[None]:
    """A tag that the prompt has already wins. img2img's Batch tab reuses `p`, so it is put back."""
    names = [pick.name for pick in picks]
    p.extra_generation_params.pop(KEY, None)
    for sentence in repeats(names):
        p.comment(f"OneDiff: {sentence}")
    picks = [pick for row, pick in enumerate(picks) if names.index(pick.name) == row]
    texts = p.prompt if isinstance(p.prompt, list) else [p.prompt]  # Prompt matrix gives one for each image
    for pick in [pick for pick in picks if all(map(pick.is_named_in, texts))]:
        p.comment(f"OneDiff: the prompt names the LoRA {pick.name!r} too, and its strength is used")
        picks.remove(pick)
    prompts = {name: getattr(p, name) for name in ("prompt", "hr_prompt") if picks and hasattr(p, name)}
    for name, prompt in prompts.items():
        if isinstance(prompt, list):
            setattr(p, name, [with_tags(text, picks) for text in prompt])
        elif prompt or name == "prompt":  # a blank hires prompt means the first one
            setattr(p, name, with_tags(prompt, picks))
    if picks:  # it stays, since a plot writes its grid's infotext afterwards
        p.extra_generation_params[KEY] = " ".join(pick.tag for pick in picks)
    try:
        yield
    finally:
        for name, prompt in prompts.items():
            setattr(p, name, prompt)


def with_tags(prompt: str, picks: Sequence[Pick]) -> str:
    tags = " ".join(pick.tag for pick in picks if not pick.is_named_in(prompt))
    if not (prompt and tags):
        return prompt or tags
    ends_in_a_comment = "#" in prompt.rpartition("\n")[2]
    return prompt + ("\n" if ends_in_a_comment else " ") + tags


def without_tags(prompt: str, picks: Sequence[Pick]) -> str:
    for pick in reversed(picks):
        before, found, after = prompt.rpartition(pick.tag)
        if found:
            prompt = (before[:-1] if before.endswith((" ", "\n")) else before) + after
    return prompt


def parse(text: str) -> list[Pick]:
    picks = []
    for name, strength in _TAG.findall(text):
        with contextlib.suppress(ValueError):
            picks.append(Pick(name, float(strength)))
    return picks
