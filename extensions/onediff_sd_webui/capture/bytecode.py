"""What a function's code names: its globals and its imports."""

import dis
import functools
import importlib.util
import types


@functools.lru_cache(maxsize=4096)
def global_chains(code: types.CodeType) -> tuple[tuple[str, ...], ...]:
    """The globals that the code names, each with the attributes read from it: ("torch", "nn", "functional")."""
    chains: list[tuple[str, ...]] = []
    in_chain = False
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
            chains.append((instruction.argval,))
            in_chain = True
        elif in_chain and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            chains[-1] += (instruction.argval,)
        elif instruction.opname != "EXTENDED_ARG":
            in_chain = False
    return tuple(dict.fromkeys(chains))


@functools.lru_cache(maxsize=4096)
def imports(code: types.CodeType, package: str | None) -> tuple[str, ...]:
    """The modules that the code imports for itself, whose contents it then reads through local names."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    return tuple(
        importlib.util.resolve_name("." * level.argval + instruction.argval, package)
        for level, instruction in zip(instructions, instructions[2:], strict=False)
        if instruction.opname == "IMPORT_NAME"
    )
