"""Reads from a cubin what each kernel needs of a multiprocessor."""

import struct
from typing import NamedTuple

_REGISTERS, _FRAME_BYTES = 0x2F, 0x11  # attributes in `.nv.info`
_WITH_A_SIZE = 4  # an attribute's format


class Needs(NamedTuple):
    registers: int  # for each thread
    stack_bytes: int  # for each thread; a spilled register goes there
    shared_bytes: int  # for each block


def needs_in(cubin):
    """By the kernel's name."""

    def text_at(start):
        return cubin[start : cubin.index(0, start)].decode()

    table, size, count, names = struct.unpack_from("<40xQ10xHHH", cubin)
    headers = [struct.unpack_from("<I20xQQ", cubin, table + size * index) for index in range(count)]
    sections = {text_at(headers[names][1] + name): (start, length) for name, start, length in headers}
    attributes, (at, length) = {}, sections[".nv.info"]
    end = at + length
    while at < end:
        form, attribute, size = struct.unpack_from("<BBH", cubin, at)
        if attribute in (_REGISTERS, _FRAME_BYTES):
            symbol, value = struct.unpack_from("<II", cubin, at + 4)
            (name,) = struct.unpack_from("<I", cubin, sections[".symtab"][0] + 24 * symbol)
            attributes[text_at(sections[".strtab"][0] + name), attribute] = value
        at += 4 + (size if form == _WITH_A_SIZE else 0)
    return {
        name: Needs(registers, attributes[name, _FRAME_BYTES], sections.get(f".nv.shared.{name}", (0, 0))[1])
        for (name, attribute), registers in attributes.items()
        if attribute == _REGISTERS
    }
