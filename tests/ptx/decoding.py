"""Finds the function that carries out an opcode.

A pattern must match the whole opcode, so a modifier that nobody has thought about is an error. The function takes the
block, then the operands, and the pattern's named groups as keywords.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from ptx.faults import Unsupported


@dataclass(frozen=True)
class Meaning:
    run: Callable | None
    gathers: str | None = None  # "warp" or "block", if its threads wait here for each other


_PATTERNS = []
# A block follows these itself.
_JUMPS = ("bra", "bra.uni", "ret", "exit")


def instruction(pattern, gathers=None):
    """In `pattern`, a dot is a dot, and `(name=...)` is a named group."""
    expression = re.compile(re.sub(r"\((\w+)=", r"(?P<\1>", pattern.replace(".", r"\.")))

    def register(function):
        _PATTERNS.append((expression, Meaning(function, gathers)))
        return function

    return register


@functools.cache
def decode(opcode):
    if opcode in _JUMPS:
        return Meaning(None)
    for expression, meaning in _PATTERNS:
        if found := expression.fullmatch(opcode):
            return replace(meaning, run=functools.partial(meaning.run, **found.groupdict()))
    raise Unsupported(f"the emulator does not know the instruction `{opcode}`")
