"""Lines of Triton source, and the blocks of values that they name.

Every name is made here: nothing from the user's program becomes an identifier. An expression is
computed once, in the innermost loop that it depends on.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shapescript.lowering.cuda.blocks import Dim, elements


class Settled(NamedTuple):
    """A mask is `constant` in every step before `position`, or with `is_after` in every step from there on."""

    constant: str
    position: str
    is_after: bool


@dataclass(eq=False)
class Scope:
    """A loop's body. It joins its parent's lines only once it is complete, so what it needs can still go before it."""

    parent: Scope | None = None
    counter: str = ""
    bounds: tuple[str, str, str] = ("", "", "")  # as `range` takes them
    loop: str = "range"
    lines: list[str] = field(default_factory=list)
    settled: dict[str, Settled] = field(default_factory=dict)  # by the name of a mask in the body

    @property
    def depth(self) -> int:
        return self.parent.depth + 1 if self.parent else 0

    def close(self, peels: bool = False) -> None:
        """With `peels`, the steps in which all masks are settled get a loop of their own, without them."""
        assert self.parent
        start, stop, step = self.bounds
        if peels and self.settled:
            ends, starts = (
                [x.position for x in self.settled.values() if x.is_after == after] for after in (False, True)
            )
            lines, names = self.parent.lines, [line.partition(" = ")[0] for line in self.lines]
            if starts:
                latest = functools.reduce("tl.maximum({}, {})".format, starts, "0")
                lines.append(f"{self.counter}_plain = (tl.minimum({latest}, {stop}) + {step} - 1) // {step} * {step}")
                self._join(start, start := f"{self.counter}_plain", self.lines)
            least = functools.reduce("tl.minimum({}, {})".format, ends, stop)
            lines.append(f"{self.counter}_masked = tl.maximum({least}, {start}) // {step} * {step}")
            plain = [
                f"{n} = {self.settled[n].constant}" if n in self.settled else x
                for n, x in zip(names, self.lines, strict=True)
            ]
            self._join(start, start := f"{self.counter}_masked", plain)
        self._join(start, stop, self.lines)

    def _join(self, start: str, stop: str, lines: list[str]) -> None:
        assert self.parent
        self.parent.lines.append(f"for {self.counter} in {self.loop}({start}, {stop}, {self.bounds[2]}):")
        self.parent.lines += [f"    {line}" for line in lines]


@dataclass(frozen=True)
class Block:
    """A Triton tensor, and the dimension that each of its axes runs along."""

    name: str
    dims: tuple[Dim, ...] = ()
    zero_past: frozenset[Dim] = frozenset()  # the dimensions past whose volume it is known to hold 0


def shape(dims: Sequence[Dim]) -> list[int]:
    return [dim.block for dim in dims]


class Text:
    def __init__(self, scope: Scope) -> None:
        self.outermost = scope
        self._numbers = itertools.count()
        self._scopes: dict[str, Scope] = {}
        self._known: dict[str, str] = {}

    def name(self, stem: str, scope: Scope) -> str:
        name = f"{stem}{next(self._numbers)}"
        self._scopes[name] = scope
        return name

    def variable(self, stem: str, value: str, scope: Scope) -> str:
        """A name of its own, in a given scope, that may be assigned to again."""
        name = self.name(stem, scope)
        scope.lines.append(f"{name} = {value}")
        return name

    def let(self, stem: str, value: str) -> str:
        if value not in self._known:
            scopes = [self._scopes[word] for word in re.findall(r"\w+", value) if word in self._scopes]
            self._known[value] = self.variable(stem, value, max([self.outermost, *scopes], key=lambda s: s.depth))
        return self._known[value]

    def aligned(self, block: Block, dims: Sequence[Dim]) -> str:
        """An expression that broadcasts to `dims`."""
        order, name = [dim for dim in dims if dim in block.dims], block.name
        if tuple(order) != block.dims:
            name = self.let("x", f"tl.permute({name}, {[block.dims.index(dim) for dim in order]})")
        if not order or len(order) == len(dims):
            return name
        return f"{name}[{', '.join(':' if dim in order else 'None' for dim in dims)}]"

    def filled(self, block: Block, dims: Sequence[Dim]) -> str:
        """An expression that has exactly `dims`."""
        name = self.aligned(block, dims)
        return name if len(block.dims) == len(dims) else self.let("x", f"tl.broadcast_to({name}, {shape(dims)})")

    def matrix(self, block: Block, rows: Sequence[Dim], columns: Sequence[Dim]) -> str:
        name = self.filled(block, [*rows, *columns])
        return name if len(rows) == len(columns) == 1 else f"tl.reshape({name}, {[elements(rows), elements(columns)]})"

    def combine(self, template: str, blocks: Sequence[Block], order: Sequence[Dim]) -> Block:
        """An elementwise expression, with the dimensions that any operand has, as they stand in `order`."""
        dims = tuple(dim for dim in order if any(dim in block.dims for block in blocks))
        return Block(self.let("x", template.format(*(self.aligned(block, dims) for block in blocks))), dims)
