"""A kernel's one parameter: a struct of pointers, 64-bit integers and doubles, whose layout is read from its source."""

import re
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

Field = Tensor | int | float | None
Fields = Field | Sequence[Field]  # several for an array or an inner struct

_KINDS = {"Size": ("integer",), "double": ("double",)}
_COMMENT = re.compile(r"\s*//.*")
_STRUCT = re.compile(r"^struct (\w+) \{\n((?:  [^\n(){}]+;\n)+)", re.MULTILINE)  # its fields come first
_DECLARATION = re.compile(r"(?:const )?(\w+)(.*);")
_DECLARATOR = re.compile(r"(\*?) *(\w+)(?:\[(\d+)\])?")
_ENTRY = re.compile(r'^(?:extern "C"|KERNEL).* (\w+)\((?:const Team&.*const )?(\w+)&? job\)', re.MULTILINE)


class Struct(NamedTuple):
    name: str
    kinds: Mapping[str, tuple[str, ...]]  # of each field's words

    @property
    def size_check(self) -> str:
        """A line of C++, so that a struct which was misread here does not compile."""
        return f"static_assert(sizeof({self.name}) == {8 * sum(map(len, self.kinds.values()))});"

    def in_order(self, given: Mapping[str, Fields]) -> list[Field]:
        if differing := sorted(given.keys() ^ self.kinds.keys()):
            raise TypeError(f"only one of Python and the struct {self.name} has {', '.join(differing)}")
        words: list[Field] = []
        for name, wanted in self.kinds.items():
            these = value if isinstance(value := given[name], Sequence) else [value]
            if (kinds := tuple(map(_kind_of, these))) != wanted:
                raise TypeError(f"{self.name}.{name} takes {', '.join(wanted)}, but Python gave {', '.join(kinds)}")
            words += these
        return words


def structs_of_entries(source: str) -> dict[str, Struct]:
    """For each function that can be launched."""
    source = _COMMENT.sub("", source)
    bodies = dict(_STRUCT.findall(source))

    def fields_of(name: str) -> dict[str, tuple[str, ...]]:
        return {
            field: (("pointer",) if star else words_of(kind)) * int(length or 1)
            for kind, declarators in _DECLARATION.findall(bodies[name])
            for star, field, length in _DECLARATOR.findall(declarators)
        }

    def words_of(kind: str) -> tuple[str, ...]:
        if kind not in _KINDS and kind not in bodies:
            raise TypeError(f"a kernel's struct holds pointers, Size, double and such structs, but no {kind}")
        return _KINDS.get(kind) or sum(fields_of(kind).values(), ())

    return {entry: Struct(name, fields_of(name)) for entry, name in _ENTRY.findall(source)}


def _kind_of(field: Field) -> str:
    return "pointer" if field is None or isinstance(field, Tensor) else "double" if type(field) is float else "integer"


def packed(*fields: Field) -> bytes:
    values = [field.data_ptr() if isinstance(field, Tensor) else 0 if field is None else field for field in fields]
    return struct.pack("".join("d" if isinstance(value, float) else "q" for value in values), *values)
