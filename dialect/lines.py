"""An index that is affine in the position in a result. Importing this loads no MLIR."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from shapescript.dialect.sizes import ONE, ZERO, Size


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

    def moved(self, new_axis: Callable[[int], int]) -> Line:
        return Line(self.start, {new_axis(axis): step for axis, step in self.steps.items()})
