"""Chooses a kernel's tile sizes, as arithmetic that the host does once the sizes are known.

Tile axes form chains. Along a chain, an axis has a tile above 1 only if all later ones are whole, so
a tile is one run of consecutive rows. A product's columns are a chain of their own.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch_mlir import ir

from shapescript.dialect import scalars, sizes
from shapescript.dialect.sizes import ONE, ZERO, Size
from shapescript.lowering.fusion.budget import Budget
from shapescript.lowering.fusion.grouping import LARGE_WEIGHTS, Group, work
from shapescript.lowering.linalg import intrinsics
from shapescript.lowering.linalg.generics import Generic
from shapescript.lowering.linalg.shapes import Shapes, element_bytes, root_of

_PARTIAL_WORK, _PARTIAL_STEPS, _PARTIAL_WIDTH, _MOST_PARTIALS = 1 << 14, 64, 2048, 512
_NOMINAL_WORKERS = 32  # The tiles of a sum decide its rounding, so they may not depend on the real number.
_WORK_PER_PARTIAL = 256  # for each element of a tile's partial results, so that those cost little


@dataclass(frozen=True)
class Tile:
    size: Size
    count: Size
    chain: int


class Arithmetic:
    """Emits steps that the algebra need not see through. Each result is a symbol."""

    def __init__(self, shapes: Shapes) -> None:
        self.shapes = shapes

    def _step(self, name: str, a: Size | int, b: Size | int) -> Size:
        return self.shapes.symbol(scalars.op(name, self.shapes.emit(Size.of(a)), self.shapes.emit(Size.of(b))))

    def least(self, a: Size | int, b: Size | int) -> Size:
        return self._step("arith.minui", a, b)

    def most(self, a: Size | int, b: Size | int) -> Size:
        return self._step("arith.maxui", a, b)

    def down(self, a: Size | int, b: Size | int) -> Size:
        return self._step("arith.divui", a, b if sizes.at_least(Size.of(b), 1) else self.most(b, 1))

    def up(self, a: Size | int, b: Size | int) -> Size:
        return self.down(Size.of(a) + (b := self.most(b, 1)) - 1, b)

    def tile(self, extent: Size, size: Size, chain: int) -> Tile:
        return Tile(size, self.up(extent, size), chain)

    def workers(self) -> Size:
        return self.shapes.symbol(intrinsics.call("workers", [], [ir.IndexType.get()]).result)

    def choose(self, candidates: Sequence[str]) -> ir.Value:
        """The candidate that tuning has picked, counted from 1, or else 0."""
        names = ir.ArrayAttr.get([ir.StringAttr.get(name) for name in candidates])
        return intrinsics.call("choose", [], [ir.IndexType.get()], candidates=names).result

    def scaled(self, size: Size, pick: ir.Value, quarters: Sequence[int]) -> Size:
        """`size` times the picked one of `quarters`, over 4."""
        factor = self.shapes.emit(Size.of(4))
        for number, own in enumerate(quarters, 1):
            factor = scalars.select(scalars.compare("eq", pick, number), own, factor)
        return self.most(self.down(size * self.shapes.symbol(factor), 4), 1)


def _untiled(op: Generic, loops: Iterable[int], tiled: list[int]) -> Size:
    return sizes.product(op.extents[loop] for loop in loops if loop not in tiled)


def _row_bytes(group: Group) -> Size:
    """What a tile touches for each of its units, less the operands that all tiles share."""
    touched: dict[ir.Value, Size] = {}
    for op in group.ops:
        tiled = group.tiled_loops(op)
        for value, loops in (*op.inputs, (op.result, tuple(range(op.rank)))):
            if set(tiled) <= set(loops):
                touched.setdefault(root_of(value), _untiled(op, loops, tiled) * element_bytes(value.type.element_type))
    return sum(touched.values(), ZERO)


def _column_axes(group: Group) -> list[int]:
    for op in group.ops:
        if op.product and group.splits_columns(op):
            return [k for k, axis in enumerate(group.axes) if axis[op] not in op.product.left.loops]
    for op in group.ops:  # A transpose wants square tiles too.
        turned = [loops[-1] for _, loops in op.inputs if op.rank - 1 in loops[:-1]]
        if not op.combiner and group.splits_columns(op) and set(turned) & set(group.tiled_loops(op)):
            return [group.tiled_loops(op).index(op.rank - 1)]
    return []


def _runs_along_memory(group: Group, op: Generic) -> bool:
    """Whether the contiguous axis of an op's widest operand is a tile axis."""
    widest = [loops for _, loops in op.inputs if len(loops) == len(op.extents)] or [tuple(range(op.rank))]
    is_statistic = any(other.rank > op.rank for other in group.ops) or (
        not op.combiner and any(o.combiner for o in group.ops)
    )
    return (
        not is_statistic
        and any(loops and loops[-1] in group.tiled_loops(op) for loops in widest)
        and not any(o.product for o in group.ops)
    )


def _wanted_rows(group: Group, budget: Budget, do: Arithmetic, columns: Size) -> tuple[Size, int]:
    """How many units a tile should have, and what that should be a multiple of."""
    rows, step = do.down(budget.tile_bytes, _row_bytes(group) * columns), 1
    for op in group.ops:
        tiled = group.tiled_loops(op)
        if op.product:
            left, right, value = op.product.left.loops, op.product.right.loops, op.product.right.tensor
            if any(loop in left and loop not in right for loop in tiled):
                # The larger the operand that all rows share, the more rows should use it once it is loaded.
                shared = _untiled(op, right, tiled) * columns * element_bytes(value.type.element_type)
                inner = sizes.product(
                    op.extents[loop] for loop in left if loop < op.rank and loop not in (*right, *tiled)
                )
                rows = do.most(
                    rows, do.down(do.least(do.most(do.down(shared, 1024), budget.row_step), budget.product_rows), inner)
                )
                step = budget.row_step if inner == 1 else step
        elif _runs_along_memory(group, op):
            step = budget.column_step  # It must fill whole vectors.
    return do.most(rows, step), step


def _spread(do: Arithmetic, extents: list[Size], units: Size, step: int) -> list[Size]:
    """Tiles of about `units` in all, filled from the innermost axis and evened out along each."""
    tiles: list[Size] = []
    for extent in reversed(extents):
        even = do.up(extent, do.up(extent, units))
        tiles.append(do.most(do.least(do.up(even, step) * step, extent), 1))
        units, step = do.most(do.down(units, extent), 1), 1
    return tiles[::-1]


def _evenly(do: Arithmetic, extent: Size, most: Size, shares: Size) -> Size:
    """A tile size of up to `most`, such that each of `shares` workers gets the same number of tiles."""
    return do.up(extent, do.up(do.up(extent, most), shares) * shares)


def _scheduled(group: Group) -> dict[int, int]:
    """What `@schedule` asks of each tile axis: a tile size, or 0 to run it in parallel."""
    wishes: dict[int, int] = {}
    for op in group.ops:
        if "ss.tiles" in op.op.attributes and op not in group.sums:
            asked = op.op.attributes["ss.tiles"]
            wishes |= {k: asked[axis[op]] for k, axis in enumerate(group.axes) if asked[axis[op]] >= 0}
    return wishes


def choose_tiles(shapes: Shapes, group: Group, budget: Budget, is_masked: bool) -> list[Tile]:
    do, extents = Arithmetic(shapes), group.extents
    if not extents:
        return []
    workers, column_axes = Size.of(_NOMINAL_WORKERS) if group.sums else do.workers(), _column_axes(group)
    if wishes := _scheduled(group):
        chosen = [
            do.least(wishes[k], n) if wishes.get(k) else do.up(n, workers) if k in wishes else n
            for k, n in enumerate(extents)
        ]
        return [do.tile(extents[k], do.most(size, 1), chain=k) for k, size in enumerate(chosen)]
    row_axes = [k for k in range(len(extents)) if k not in column_axes]
    all_rows, all_columns = (sizes.product(extents[k] for k in axes) for axes in (row_axes, column_axes))
    columns = do.least(all_columns, budget.product_columns) if column_axes else ONE
    rows, step = _wanted_rows(group, budget, do, columns)
    if is_masked:  # A tile goes as far as its last row needs, so a lower one wastes less.
        rows = do.least(rows, budget.masked_rows)
    if budget.is_tunable and budget.tile_candidates and not group.sums:
        candidates = [pair for pair in budget.tile_candidates if column_axes or pair[1] == 4]
        pick = do.choose(
            [f"{r / 4:g} times the rows" if r != 4 else f"{c / 4:g} times the columns" for r, c in candidates]
        )
        rows, columns = (
            do.scaled(size, pick, [pair[i] for pair in candidates]) for i, size in enumerate((rows, columns))
        )
    if column_axes:  # With few rows, it is the columns that are shared among the workers.
        columns = do.most(columns, do.down(budget.product_elements, all_rows))
        columns = do.most(_evenly(do, all_columns, columns, do.up(workers, do.up(all_rows, rows))), budget.column_step)
    rows = do.most(_evenly(do, all_rows, rows, do.up(workers, do.up(all_columns, columns))), 1)
    if group.sums:
        row_work = do.down(sum(map(work, group.ops), ZERO), all_rows)
        rows = do.most(rows, do.up(group.partial * _WORK_PER_PARTIAL + _PARTIAL_WORK, row_work))
    tiles: dict[int, Tile] = {}
    for chain, (axes, units, multiple) in enumerate(
        ((row_axes, rows, step), (column_axes, columns, budget.column_step))
    ):
        tiles |= {
            k: do.tile(extents[k], size, chain)
            for k, size in zip(axes, _spread(do, [extents[k] for k in axes], units, multiple), strict=True)
        }
    return [tiles[k] for k in range(len(extents))]


def reduction_tiles(shapes: Shapes, group: Group) -> list[Tile]:
    """Tiles along one op's reduced loops, few enough to combine cheaply, and then along any parallel ones."""
    do, op = Arithmetic(shapes), group.ops[0]
    summed, parallel = group.extents[: len(op.extents) - op.rank], group.extents[len(op.extents) - op.rank :]
    width = do.least(sizes.product(op.shape), _PARTIAL_WIDTH)
    units = do.most(
        do.most(do.up(sizes.product(summed), _MOST_PARTIALS), do.down(_PARTIAL_WORK, width)), _PARTIAL_STEPS
    )
    chains = (
        (summed, _spread(do, summed, units, _PARTIAL_STEPS)),
        (parallel, _spread(do, parallel, do.most(width, 1), 64)),
    )
    return [
        do.tile(extent, size, chain) for chain, pair in enumerate(chains) for extent, size in zip(*pair, strict=True)
    ]


def _width(group: Group) -> Size:
    last = group.ops[-1]
    return _untiled(last, range(last.rank), group.tiled_loops(last))


def always_splits_columns(group: Group, budget: Budget) -> bool:
    """Whether `splits_columns` need not be asked, because a kernel over whole rows would never pay."""
    limits = (group.weights, budget.fused_weights), (_width(group), budget.fused_width)
    return any(most is not None and (size.literal or 0) > most for size, most in limits)


def splits_columns(shapes: Shapes, group: Group, budget: Budget) -> ir.Value:
    """Whether the workers would be better used on the products' columns than on the rows."""
    enough = Arithmetic(shapes).workers() * (budget.product_rows // 2)
    suits = scalars.compare("ult", shapes.emit(sizes.product(group.extents)), shapes.emit(enough))
    if budget.fused_width is not None:
        suits = scalars.op("arith.ori", suits, scalars.compare("ugt", shapes.emit(_width(group)), budget.fused_width))
    suits = scalars.op("arith.andi", suits, scalars.compare("ugt", shapes.emit(group.weights), LARGE_WEIGHTS))
    if not budget.is_tunable:
        return suits
    pick = Arithmetic(shapes).choose(["a kernel for each product", "one kernel"])
    return scalars.select(scalars.compare("eq", pick, 0), suits, scalars.compare("eq", pick, 1))
