"""Tells, from sizes alone, a product whose result is far larger than its operands, as attention's scores are."""

from __future__ import annotations

import functools

from shapescript.dialect import sizes
from shapescript.dialect.sizes import Size

_GROWTH = 4  # An MLP usually widens by this much.
_SQUARE_GROWTH = 16  # Two known sizes may be equal by chance, so they must be longer than that.
_WIDTH, _LENGTH = 64, 1 << 16


def extent(size: Size, depth: Size) -> int:
    """A stand-in value. An unknown size that the product sums over is taken for a width, and any other for a length."""
    return sizes.estimate(size.substitute(dict.fromkeys(depth.symbols(), Size.of(_WIDTH))), _LENGTH)


def grow_together(rows: Size, columns: Size) -> bool:
    return rows == columns or bool(set(rows.symbols()) & set(columns.symbols()))


@functools.lru_cache(maxsize=4096)
def is_outer(batch: Size, rows: Size, columns: Size, depth: Size, has_softmax: bool = False) -> bool:
    """Both sides must be far longer than the sum, and something must show that neither is a layer's width."""
    if min(extent(rows, depth), extent(columns, depth)) <= _GROWTH * extent(depth, depth):
        return False
    if batch != 1:
        return True
    if rows.literal is None and columns.literal is None:
        return grow_together(rows, columns) or has_softmax
    return rows == columns and extent(rows, depth) >= _SQUARE_GROWTH * extent(depth, depth)
