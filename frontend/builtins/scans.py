"""Running totals along an axis, and the search of a sorted one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from shapescript.dialect import sizes
from shapescript.dialect.sizes import ONE, ZERO, Size
from shapescript.dialect.types import DType, Index, Kind, ScalarType, TensorType
from shapescript.frontend.builtins.registry import Use, builtin
from shapescript.frontend.diagnostics import error
from shapescript.frontend.rules import operations as ops
from shapescript.frontend.rules.axes import describe
from shapescript.frontend.rules.promotion import as_dtype, common_dtype
from shapescript.frontend.typed.tree import Expr
from shapescript.frontend.typed.types import show_shape

if TYPE_CHECKING:
    from shapescript.dialect.builder import Builder, Value

# It takes the earlier and the later operands, each with a first axis of pairs, and combines every pair.
Combine = Callable[[Sequence["Value"], Sequence["Value"]], list["Value"]]
_CHUNK = 16  # `associative_scan` combines this many neighbours one after another.


def _running_rule(use: Use) -> Expr:
    x = use.tensor("x")
    x = x if x.tensor.dtype.is_float or use.name == "cummax" else ops.convert(x, DType.I64)
    return use.apply(TensorType(x.tensor.dtype, x.tensor.axes), x, axis=use.along(x, single=True)[0])


@builtin("cumsum", "x over?", _running_rule, "{0}.cumsum(dim={axis})")
def cumsum(g: Builder, x: Value, axis: int) -> Value:
    return x.widened().scan("add", axis).to(x.dtype)


@builtin("cumprod", "x over?", _running_rule, "{0}.cumprod(dim={axis})")
def cumprod(g: Builder, x: Value, axis: int) -> Value:
    wide = x.widened()
    result = wide.with_derivatives().scan("mul", axis)
    if not x.dtype.is_float:
        return result
    # The derivative is that of the same product written with sums. A single zero is left out and multiplied in last.
    is_zero = wide.equals(0)
    factors, zeros = g.where(is_zero, 1.0, wide), is_zero.to(DType.I64).scan("add", axis)
    fixed = factors.with_derivatives()
    others = fixed.scan("mul", axis) * (factors / fixed).map("log").scan("add", axis).map("exp")
    with_zero = g.where(zeros.equals(1), others * g.where(is_zero, wide, 0.0).scan("add", axis), 0.0)
    return result.with_derivatives((g.where(zeros.equals(0), others, with_zero), 1.0)).to(x.dtype)


@builtin("cummax", "x over?", _running_rule, "{0}.cummax(dim={axis}).values")
def cummax(g: Builder, x: Value, axis: int) -> Value:
    if not x.dtype.is_float:
        return x.to(DType.I64).scan("max", axis).to(x.dtype)
    wide = x.widened()
    result = wide.with_derivatives().scan("max", axis)
    # As in PyTorch, the gradient goes to the last of equal maxima.
    latest = g.where(wide.equals(result) | wide.differs(wide), g.iota(x.shape[axis], axis, x.rank), 0).scan("max", axis)
    return result.with_derivatives((wide.take(axis, latest), 1.0)).to(x.dtype)


def _bit_length(g: Builder, size: Size) -> Size:
    if size.literal is not None:
        return Size.of(size.literal.bit_length())

    def step(bit: Size, _: list[Value]) -> list[Value]:
        return [g.value(bit), g.value(size).map("shift_right", bit).equals(0)]

    return g.symbol("n", g.loop("t", Size.of(64), [g.value(0), g.value(False)], step, breaks=True)[0].ir)


def associative_scan(g: Builder, sequences: Sequence[Value], combine: Combine) -> list[Value]:
    """Scans along the first axis with any associative function, in linear work and a logarithmic number of steps.

    1. The axis is cut into short chunks, and all chunks are scanned side by side, one element at a step.
    2. The chunks' totals are scanned by doubling: each step combines a total with the one twice as far back.
    3. Each element is combined with the total of the chunks before its own.
    """
    length = sequences[0].shape[0]
    chunk, chunks = sizes.maximum(sizes.minimum(length, _CHUNK), 1), sizes.cdiv(length, _CHUNK)

    def rows(x: Value, at: Value) -> Value:
        return x.take(0, at.align([0], x.rank))

    def where(condition: Value, xs: Sequence[Value], ys: Sequence[Value]) -> list[Value]:
        return [g.where(condition.align([0], x.rank), x, y) for x, y in zip(xs, ys, strict=True)]

    def tiled(x: Value) -> Value:
        """The result has the axes `[chunk chunks ...]`. The last chunk is filled up with the last element."""
        at = (g.iota(chunk, 0, x.rank + 1) + g.iota(chunks, 1, x.rank + 1) * _CHUNK).map("min", length - 1)
        return x.gather([at, *range(2, x.rank + 1)], [chunk, chunks, *x.shape[1:]])

    def layer(tiles: Sequence[Value], i: Size) -> list[Value]:
        return [x.narrow(0, i, ONE).squeeze([0]) for x in tiles]

    def within_chunks(i: Size, tiles: list[Value]) -> list[Value]:
        combined = combine(layer(tiles, i), layer(tiles, i + 1))
        return [
            x.update(y.align(range(1, x.rank), x.rank), [i + 1, *[ZERO] * y.rank], [1] * x.rank)
            for x, y in zip(tiles, combined, strict=True)
        ]

    def across_chunks(power: Size, totals: list[Value]) -> list[Value]:
        back = g.iota(chunks) - g.value(1).map("shift_left", power)
        return where(back >= 0, combine([rows(x, back.map("max", 0)) for x in totals], totals), totals)

    tiles = g.loop("t", chunk - 1, [tiled(x) for x in sequences], within_chunks)
    totals = g.loop("t", _bit_length(g, sizes.maximum(chunks - 1, 0)), layer(tiles, chunk - 1), across_chunks)
    own, place = g.iota(length).map("shift_right", _CHUNK.bit_length() - 1), g.iota(length) & (_CHUNK - 1)
    within = [
        x.gather(
            [place.align([0], x.rank - 1), own.align([0], x.rank - 1), *range(1, x.rank - 1)], [length, *x.shape[2:]]
        )
        for x in tiles
    ]
    return where(own > 0, combine([rows(x, (own - 1).map("max", 0)) for x in totals], within), within)


def _search_rule(use: Use) -> Expr:
    table, values = use.tensor("sorted", Kind.INT, Kind.FLOAT), use.values["values"]
    axes = table.tensor.axes
    if not axes or axes[-1].is_block:
        raise error("E0401", "`searchsorted` needs a last axis to search along", table.span, describe(table))
    dtype = common_dtype([table, values], use.user, use.span)
    table, values = (as_dtype(use.scope, value, dtype) for value in (table, values))
    if isinstance(values.type, ScalarType):
        values = ops.fill(values, TensorType(dtype, ()), values.span)
    own = values.tensor.axes
    pairs = zip(axes[:-1], own, strict=False)
    if axes[1:] and not (
        len(own) == len(axes) and all(use.scope.same_size(a.size, b.size, use.span) for a, b in pairs)
    ):
        message = f"`searchsorted` needs values with the axes `{show_shape(axes[:-1])}` and one more"
        raise error("E0401", message, values.span, describe(table), describe(values))
    type_ = TensorType(DType.I64, own, Index(axes[-1].size + 1))
    return use.apply(type_, table, values, use.scalar("right", DType.BOOL, False))


@builtin(
    "searchsorted",
    "sorted values right?",
    _search_rule,
    "torch.searchsorted({0}.contiguous(), {1}.contiguous(), right={2})",
)
def searchsorted(g: Builder, table: Value, values: Value, right: Value) -> Value:
    """This is a binary search, which finds the bits of each answer from the highest to the lowest."""
    length = table.shape[-1]
    bits = _bit_length(g, length)

    def step(done: Size, found: list[Value]) -> list[Value]:
        tried = found[0] + g.value(1).map("shift_left", bits - 1 - done)
        entry = table.gather([*range(table.rank - 1), tried.map("min", length) - 1], values.shape)
        is_past = g.where(right, entry > values, entry >= values) | (tried > length)
        return [g.where(is_past, found[0], tried)]

    found = [g.broadcast(0, values.shape, DType.I64)]
    if bits.literal is None:
        return g.loop("t", bits, found, step)[0]
    for done in range(bits.literal):  # Steps that are written out fuse into one kernel.
        found = step(Size.of(done), found)
    return found[0]
