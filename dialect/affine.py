"""The places that an `ss.window` reads, and their form as an MLIR affine map."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from torch_mlir import ir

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


def to_map(lines: Sequence[Line], rank: int) -> tuple[ir.Attribute, list[Size]]:
    """Gives the map from a position in the result to one in the source, and the size that each of its symbols is."""
    symbols: dict[Size, int] = {}

    def term(size: Size) -> ir.AffineExpr:
        if size.literal is not None:
            return ir.AffineConstantExpr.get(size.literal)
        return ir.AffineSymbolExpr.get(symbols.setdefault(size, len(symbols)))

    def expression(line: Line) -> ir.AffineExpr:
        total = term(ZERO)
        for axis, step in line.steps.items():
            total = total + ir.AffineDimExpr.get(axis) * term(step)
        return total + term(line.start)

    results = list(map(expression, lines))
    return ir.AffineMapAttr.get(ir.AffineMap.get(rank, len(symbols), results)), list(symbols)


def from_map(attribute: ir.Attribute, symbols: Sequence[Size]) -> list[Line]:
    def read(expression: ir.AffineExpr) -> Line:
        match expression:
            case ir.AffineConstantExpr():
                return Line(Size.of(expression.value))
            case ir.AffineSymbolExpr():
                return Line(symbols[expression.position])
            case ir.AffineDimExpr():
                return Line.along(expression.position)
            case ir.AffineAddExpr():
                return read(expression.lhs) + read(expression.rhs)
            case ir.AffineMulExpr() if product := read(expression.lhs).times(read(expression.rhs)):
                return product
        raise ValueError(f"{expression} is not linear")

    return [read(expression) for expression in ir.AffineMapAttr(attribute).value.results]
