"""Converts between the lines of an `ss.window` and the MLIR affine map that holds them."""

from __future__ import annotations

from collections.abc import Sequence

from torch_mlir import ir

from shapescript.dialect.lines import Line
from shapescript.dialect.sizes import ZERO, Size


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
