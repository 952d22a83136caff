"""Finds how large a size can be, so that a tensor whose shape depends on values can have a buffer that does not.

XLA wants every shape once it knows those of the arguments. A size is *fixed* if it follows from them. Any other, such
as that of `x[:t]` in a loop or of `x[x > 0]`, is *varying*. An axis of a varying size is stored at a fixed upper bound,
its *capacity*. The places past its end hold anything, so an op that combines the places along it masks them first.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

from shapescript.dialect import sizes
from shapescript.dialect.sizes import ONE, ZERO, Atom, Call, Size, Symbol

NO_LIMIT = 2**40  # A bound as large as this, such as that on a `while` loop's steps, is of no use for a buffer.


class Unbounded(Exception):
    """A varying size has no upper bound."""

    def __init__(self, size: Size) -> None:
        self.size = size


class _Ends(NamedTuple):
    """Fixed sizes that a size lies between. None stands for no bound."""

    low: Size | None
    high: Size | None


def _sum(a: Size | None, b: Size | None) -> Size | None:
    return None if a is None or b is None else a + b


def _magnitude(ends: _Ends) -> Size | None:
    return None if ends.low is None or ends.high is None else sizes.maximum(sizes.maximum(ends.high, -ends.low), 0)


def _is_natural(ends: _Ends) -> bool:
    return ends.low is not None and sizes.at_least(ends.low, 0)


def _times(a: _Ends, b: _Ends) -> _Ends:
    if a == (ONE, ONE):
        return b
    if a.low is not None and b.low is not None and _is_natural(a) and _is_natural(b):
        return _Ends(a.low * b.low, None if a.high is None or b.high is None else a.high * b.high)
    left, right = _magnitude(a), _magnitude(b)
    return _Ends(None, None) if left is None or right is None else _Ends(-left * right, left * right)


class Bounds:
    def __init__(self) -> None:
        self.limits: dict[Symbol, Size | None] = {}  # the greatest value of each varying symbol, if it has one

    def varies(self, size: Size) -> bool:
        return any(symbol in self.limits for symbol in size.symbols())

    def greatest(self, size: Size) -> Size | None:
        high = self._ends(size).high
        return None if high is None or (self.varies(size) and (high.literal or 0) >= NO_LIMIT) else high

    def capacity(self, size: Size) -> Size:
        """It is never negative, not even behind a check that fails."""
        if size.literal is not None:
            return size if size.literal >= 0 else ZERO
        if (high := self.greatest(size)) is None:
            raise Unbounded(size)
        # With no symbols, only a division by zero is not a number.
        return sizes.maximum(high, 0) if high.symbols() or high.literal is not None else ZERO

    def capacities(self, shape: Iterable[Size]) -> tuple[Size, ...]:
        return tuple(map(self.capacity, shape))

    def _ends(self, size: Size) -> _Ends:
        if not self.varies(size):
            return _Ends(size, size)
        total = _Ends(ZERO, ZERO)
        for monomial, factor in size.terms:
            factors = (self._atom_ends(atom) for atom, power in monomial for _ in range(power))
            low, high = (None if x is None else x * factor for x in functools.reduce(_times, factors, _Ends(ONE, ONE)))
            low, high = (low, high) if factor > 0 else (high, low)
            total = _Ends(_sum(total.low, low), _sum(total.high, high))
        return total._replace(low=ZERO) if not _is_natural(total) and sizes.at_least(size, 0) else total

    def _atom_ends(self, atom: Atom) -> _Ends:
        if not self.varies(own := Size.of(atom)):
            return _Ends(own, own)
        if not isinstance(atom, Call):
            assert isinstance(atom, Symbol)
            limit = self.limits[atom]
            return _Ends(ZERO, None if limit is None else sizes.maximum(limit, 0))
        left, right = self._ends(atom.left), self._ends(atom.right)
        if atom.function == "//":
            if not self.varies(atom.right) and sizes.at_least(atom.right, 1):
                return _Ends(*(None if end is None else end // atom.right for end in left))
            most = _magnitude(left)
            return _Ends(ZERO if _is_natural(left) and _is_natural(right) else None if most is None else -most, most)
        pick = sizes.CALLS[atom.function]

        def of_both(a: Size | None, b: Size | None) -> Size | None:
            return None if a is None or b is None else pick(a, b)

        def of_either(a: Size | None, b: Size | None) -> Size | None:
            return b if a is None else a if b is None else pick(a, b)

        if atom.function == "min":
            return _Ends(of_both(left.low, right.low), of_either(left.high, right.high))
        return _Ends(of_either(left.low, right.low), of_both(left.high, right.high))
