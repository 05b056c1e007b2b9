"""What an entry is for, in words that a person knows. It is shown, and never used to find a graph."""

from __future__ import annotations

import json
from typing import NamedTuple


class Subject(NamedTuple):
    family: str = ""  # SDXL
    part: str = ""  # UNet
    size: str = ""  # of the image: 512x768
    batch: int = 0


class About(NamedTuple):
    subject: Subject = Subject()
    engine: str = ""
    labels: tuple[str, ...] = ()

    def dumps(self) -> str:
        return json.dumps({**self.subject._asdict(), "engine": self.engine, "labels": self.labels})

    @classmethod
    def loads(cls, line: bytes) -> About:
        try:
            fields = json.loads(line)
            subject = Subject(str(fields["family"]), str(fields["part"]), str(fields["size"]), int(fields["batch"]))
            return cls(subject, str(fields["engine"]), tuple(map(str, fields["labels"])))
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            return cls(Subject(part="damaged"))
