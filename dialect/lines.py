"""An index that is affine in the position in a result. Importing this loads no MLIR."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from shapescript.dialect.sizes import ONE, ZERO, Size, at_least


@dataclass(frozen=True)
class Line:
    """An index that is `start`, plus the position along each result axis times that axis's step."""

    start: Size
    steps: Mapping[int, Size] = field(default_factory=dict)

    @staticmethod
    def along(axis: int, start: Size = ZERO, step: Size | int = ONE) -> Line:
        return Line(start) + Line(ZERO, {axis: Size.of(step)})

    @property
    def axis(self) -> int | None:
        """The result axis whose position this is, if it is no more than that."""
        return next(iter(self.steps)) if self.start == 0 and list(self.steps.values()) == [ONE] else None

    def __add__(self, other: Line) -> Line:
        steps = {i: self.steps.get(i, ZERO) + other.steps.get(i, ZERO) for i in sorted({*self.steps, *other.steps})}
        return Line(self.start + other.start, {axis: step for axis, step in steps.items() if step != 0})

    def __mul__(self, factor: Size | int) -> Line:
        return Line(ZERO) + self.with_sizes(lambda size: size * factor)

    def times(self, other: Line) -> Line | None:
        """The product, if that is still a line."""
        return self * other.start if not other.steps else other * self.start if not self.steps else None

    def with_sizes(self, change: Callable[[Size], Size]) -> Line:
        return Line(change(self.start), {axis: change(step) for axis, step in self.steps.items()})

    def without_units(self, length: Size, shape: Sequence[Size]) -> Line:
        """A step along an axis of size 1 is never taken. One stays if the line is that whole axis, of `length` 1."""
        steps = {axis: step for axis, step in self.steps.items() if shape[axis] != 1}
        return self if self.axis is not None and length == 1 else Line(self.start, steps)

    def bounds(self, shape: Sequence[Size]) -> tuple[Size, Size] | None:
        """The least and the greatest place in a result that is not empty, if the sign of each step is known."""
        ends = [self.start, self.start]
        for axis, step in self.steps.items():
            if not (rises := at_least(step, 0)) and not at_least(-step, 0):
                return None
            ends[rises] += step * (shape[axis] - 1)
        return ends[0], ends[1]

    def moved(self, new_axis: Callable[[int], int]) -> Line:
        return Line(self.start, {new_axis(axis): step for axis, step in self.steps.items()})
