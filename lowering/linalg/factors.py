"""Keeps each axis split into its finest known factors, so that most reshapes never reach linalg.

Joining axes only regroups the factors. Ops then loop over the factors, and a reshape is emitted, as a
view, only where an operand is split more coarsely than another or in a way that conflicts.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch_mlir import ir

from shapescript.dialect.ops import runs
from shapescript.dialect.sizes import ONE, Size, divide_exactly, product
from shapescript.lowering.linalg.generics import make_copy
from shapescript.lowering.linalg.shapes import Shapes

Factors = tuple[Size, ...]


def unsplit(size: Size) -> Factors:
    """An axis of size 1 has no factor, and so no dimension."""
    return () if size == 1 else (size,)


def flat(axes: Iterable[Factors]) -> list[Size]:
    return [size for axis in axes for size in axis]


def numbered(axes: Sequence[Factors]) -> list[list[int]]:
    """The dimensions that each axis is made of."""
    return runs(range(len(flat(axes))), [len(axis) for axis in axes])


def finest(choices: Iterable[Factors]) -> Factors:
    return max(choices, key=len)


def refined(choices: Sequence[Factors]) -> Factors:
    """The finest of the choices, split further where that makes it fit the others too."""
    best = finest(choices)
    for other in filter(None, choices):
        best = max(best, tuple(flat(partition(best, other))), key=len)
    return best


def partition(factors: Factors, parts: Sequence[Size]) -> list[Factors]:
    """Factors for each of the `parts` that an axis is split into, keeping those it has where they fit."""
    pending, result = list(factors), []
    for part in parts:
        taken: list[Size] = []
        while part != 1:
            if pending and (rest := divide_exactly(part, pending[0])) is not None:
                taken, part = [*taken, pending.pop(0)], rest
            elif pending and (rest := divide_exactly(pending[0], part)) is not None:
                taken, pending[0], part = [*taken, part], rest, ONE
            else:
                return [unsplit(size) for size in parts]
        result.append(tuple(taken))
    return result if not pending else [unsplit(size) for size in parts]


def _segments(old: Sequence[Size], new: Sequence[Size]) -> list[tuple[list[int], list[int]]]:
    """Cuts two shapes of one volume into the shortest runs of equal volume."""
    segments: list[tuple[list[int], list[int]]] = []
    i = j = 0
    while i < len(old) and j < len(new):
        left, right, i, j = [i], [j], i + 1, j + 1
        while (a := product(old[k] for k in left)) != (b := product(new[k] for k in right)):
            if j == len(new) or (i < len(old) and divide_exactly(b, a) is not None):
                left, i = [*left, i], i + 1
            else:
                right, j = [*right, j], j + 1
        segments.append((left, right))
    if segments:
        segments[-1][0].extend(range(i, len(old)))
        segments[-1][1].extend(range(j, len(new)))
    return segments


@dataclass(frozen=True)
class Factored:
    """A tensor of the `ss` dialect: a builtin tensor, with one dimension for each factor of each axis."""

    shapes: Shapes
    tensor: ir.Value
    axes: tuple[Factors, ...]
    is_dense: bool = True

    def dense(self) -> Factored:
        return (
            self
            if self.is_dense
            else Factored(self.shapes, make_copy(self.shapes, self.tensor, flat(self.axes)), self.axes)
        )

    def refactored(self, axes: Iterable[Factors]) -> Factored:
        """The same elements in the same order, under other factors."""
        axes = tuple(axes)
        old, new, source = flat(self.axes), flat(axes), self
        if old == new:
            return Factored(self.shapes, self.tensor, axes, self.is_dense)
        if product(old) == 0:
            return Factored(self.shapes, self.shapes.empty(new, self.tensor.type.element_type), axes)
        segments = _segments(old, new)
        if any(sum(old[i] != 1 for i in left) > 1 for left, _ in segments):
            source = self.dense()
        tensor = source.tensor
        if len(segments) < len(old):
            joined = [product(old[i] for i in left) for left, _ in segments]
            tensor = self.shapes.regrouped("tensor.collapse_shape", tensor, [left for left, _ in segments], joined)
        if len(segments) < len(new):
            tensor = self.shapes.regrouped("tensor.expand_shape", tensor, [right for _, right in segments], new)
        return Factored(self.shapes, tensor, axes, source.is_dense)

    def plain(self) -> Factored:
        """With exactly one dimension for each axis."""
        return self.refactored((product(axis),) for axis in self.axes)

    def without_units(self) -> Factored:
        return self.refactored(tuple(size for size in axis if size != 1) for axis in self.axes)
