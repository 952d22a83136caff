"""The size that an axis must have, as an expression in a function's generic sizes."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Mapping
from typing import NamedTuple

from shapescript.runtime.errors import Json

# `...` stands for any number of axes. Compiled code sees them as one, whose size is the generic of this name.
BLOCK = "..."


def _extreme(builtin: Callable[[int, int], int]) -> Callable[[int, int], int]:
    """While PyTorch traces, a size may be a `torch.SymInt`, and comparing one would tie the trace to its value."""
    return lambda a, b: (
        builtin if type(a) is type(b) is int else getattr(sys.modules["torch"], f"sym_{builtin.__name__}")
    )(a, b)


# They are in the order of `Extent::Operator` in `core/signature.h`.
OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "min": _extreme(min),
    "max": _extreme(max),
}


class Extent(NamedTuple):
    # In reverse Polish notation: numbers, operators, and the names of generics, each alone in a tuple.
    postfix: tuple[int | str | tuple[str], ...]
    # If the expression is `factor * generic + offset`, these three. An axis of that size then reveals the generic.
    solves: tuple[str, int, int] | None = None

    @staticmethod
    def read(described: Json | str) -> Extent:
        if isinstance(described, str):
            return Extent(((BLOCK,),), (BLOCK, 1, 0))
        postfix = tuple((token[0],) if isinstance(token, list) else token for token in described["value"])
        return Extent(postfix, tuple(described["solves"]) if "solves" in described else None)

    @property
    def symbols(self) -> list[str]:
        return [token[0] for token in self.postfix if isinstance(token, tuple)]

    def evaluate(self, sizes: Mapping[str, int]) -> int | None:
        """Gives None if one of its generics is not in `sizes`."""
        stack: list[int] = []
        for token in self.postfix:
            if isinstance(token, str):
                stack[-2:] = [OPERATORS[token](*stack[-2:])]
            elif isinstance(token, int):
                stack.append(token)
            elif token[0] in sizes:
                stack.append(sizes[token[0]])
            else:
                return None
        return stack[0]
