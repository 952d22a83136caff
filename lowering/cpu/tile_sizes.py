"""Turns each kernel's schedule into the arithmetic by which the host finds its tile sizes.

The kernel gets two size operands for each shared axis: the size of a tile, and the number of tiles.

    "kernel.fused"(%empty) ({ ... }) {schedule = {rule = "requested", tiles = [32]}}
    =>
    %tile = max(min(32, %n), 1)
    %count = (%n + %tile - 1) / %tile
    "kernel.fused"(%tile, %count, %empty) ({ ... }) {schedule = {rule = "requested", tiles = [32]}}

If the schedule lists candidates, the arithmetic asks the runtime which of them the tuner has picked.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch_mlir import ir

from shapescript.dialect import mlir, scalars, sizes
from shapescript.dialect.sizes import ONE, ZERO, Size
from shapescript.lowering.cpu.schedule import (
    ROW_MULTIPLE,
    VECTOR_MULTIPLE,
    Balanced,
    CpuSchedule,
    Fixed,
    Requested,
    Split,
    read_schedule,
    row_loops,
    strip_axes,
)
from shapescript.lowering.fusion import choices
from shapescript.lowering.kernel import ops
from shapescript.lowering.kernel.axes import FusedOps, work
from shapescript.lowering.kernel.reading import read_kernel
from shapescript.lowering.linalg import intrinsics
from shapescript.lowering.linalg.shapes import Shapes, element_bytes, root_of

_PARTIAL_WORK, _PARTIAL_STEPS = (
    1 << 14,
    64,
)  # the least work that a partial result is made for, and a divisor of its steps
_WORK_PER_PARTIAL = 256  # A tile does this much work for each element of its partial results, so those cost little.
_LITTLE_WORK = 1 << 17  # Workers would gain nothing from sharing this much.
_FEWEST_ROWS = 6  # These fill the widest microkernel.
_USUAL_CACHE = 1024  # KiB of a core's second-level cache, which the schedules' numbers are for
_NOMINAL_WORKERS = 32  # The tiles of a sum decide its rounding, so they may not depend on the real number.
_FOLDS: dict[str, Callable[[int, int], int]] = {"arith.minui": min, "arith.maxui": max, "arith.divui": int.__floordiv__}


class Tiles(NamedTuple):
    """How one shared axis is cut."""

    size: Size
    number: Size


def size_tiles(module: ir.Module) -> None:
    for op in ops.kernels_in(module):
        if not ops.size_operands(op) and (kernel := read_kernel(op)).axes:
            with ir.InsertionPoint(op), op.location:
                attach_tiles(op, kernel.shapes, emit_tiles(kernel, read_schedule(kernel)))
    mlir.clean(module)


def attach_tiles(op: ir.OpView, shapes: Shapes, tiles: Sequence[Tiles]) -> ir.OpView:
    with ir.InsertionPoint(op):
        return ops.with_sizes(op, [shapes.emit(size) for pair in tiles for size in pair])


def emit_tiles(fused: FusedOps, schedule: CpuSchedule) -> list[Tiles]:
    """Emits the arithmetic of a schedule, and gives the tiles along each shared axis."""
    do = _Arithmetic(fused.ops[0].shapes)
    match schedule:
        case Balanced():
            found = _balanced(do, fused, schedule)
        case Requested():
            found = _requested(do, fused, schedule)
        case Fixed():
            found = _fixed(do, fused, schedule)
        case Split():
            found = _split(do, fused, schedule)
    return [Tiles(found[k], do.up(extent, found[k])) for k, extent in enumerate(fused.extents)]


class _Arithmetic:
    """Emits unsigned arithmetic. Each result is a new symbol, because the size algebra need not see through it."""

    def __init__(self, shapes: Shapes) -> None:
        self.shapes = shapes

    def _step(self, name: str, a: Size | int, b: Size | int) -> Size:
        a, b = Size.of(a), Size.of(b)
        if a.literal is not None and b.literal is not None and min(a.literal, b.literal) >= 0:
            return Size.of(_FOLDS[name](a.literal, b.literal))
        return self.shapes.symbol(scalars.op(name, self.shapes.emit(a), self.shapes.emit(b)))

    def least(self, a: Size | int, b: Size | int) -> Size:
        return self._step("arith.minui", a, b)

    def most(self, a: Size | int, b: Size | int) -> Size:
        return self._step("arith.maxui", a, b)

    def down(self, a: Size | int, b: Size | int) -> Size:
        """Divides and rounds down. A divisor of 0 counts as 1."""
        return self._step("arith.divui", a, b if sizes.at_least(Size.of(b), 1) else self.most(b, 1))

    def up(self, a: Size | int, b: Size | int) -> Size:
        return self.down(Size.of(a) + (b := self.most(b, 1)) - 1, b)

    def workers(self, fused: FusedOps) -> Size:
        return Size.of(_NOMINAL_WORKERS) if fused.sums else choices.workers(self.shapes)

    def for_the_cache(self, rows: int) -> Size:
        """Scales rows that suit the usual cache to a larger one, by up to two. Fewer were no faster in a smaller one."""
        size = self.shapes.symbol(intrinsics.call("cache_kibibytes", [], [ir.IndexType.get()]).result)
        within = self.least(self.most(size, _USUAL_CACHE), _USUAL_CACHE * 2)
        return self.down(within * rows, _USUAL_CACHE)

    def scaled(self, size: Size, pick: ir.Value, percentages: Sequence[int]) -> Size:
        """Takes the percentage of `size` that `pick` names, counting from 1. With a pick of 0 it takes all."""
        factor = self.shapes.emit(Size.of(100))
        for number, own in enumerate(percentages, 1):
            factor = scalars.select(scalars.compare("eq", pick, number), own, factor)
        return self.most(self.down(size * self.shapes.symbol(factor), 100), 1)

    def evenly(self, extent: Size, most: Size, workers: Size) -> Size:
        """Gives a tile size of up to `most`, such that each worker gets the same number of tiles."""
        return self.up(extent, self.up(self.up(extent, most), workers) * workers)

    def spread(self, fused: FusedOps, nest: Sequence[int], units: Size, multiple: int) -> dict[int, Size]:
        """Gives a nest a tile of about `units` positions. It fills the innermost axis first, and evens out each."""
        tiles: dict[int, Size] = {}
        for k in reversed(nest):
            extent = fused.extents[k]
            even = self.up(extent, self.up(extent, units))
            tile = self.up(even, multiple) * multiple
            if multiple == ROW_MULTIPLE:  # If so much rounding would save a tile, one worker would be left short.
                excess = self.least(self.up(extent, even) - self.up(extent, tile), 1)
                tile -= excess * (tile - self.up(even, _FEWEST_ROWS) * _FEWEST_ROWS)
            tiles[k] = self.most(self.least(tile, extent), 1)
            units, multiple = self.most(self.down(units, extent), 1), 1
        return tiles


def _volume(fused: FusedOps, axes: Sequence[int]) -> Size:
    return sizes.product(fused.extents[k] for k in axes)


def _bytes_per_position(fused: FusedOps) -> Size:
    """Counts the bytes that a tile touches for each of its positions, less the operands that all tiles share."""
    touched: dict[ir.Value, Size] = {}
    for op in fused.ops:
        for value, loops in (*op.inputs, (op.result, tuple(range(op.rank)))):
            if set(fused.shared_loops(op)) <= set(loops):
                bytes_ = fused.unshared_volume(op, loops) * element_bytes(value.type.element_type)
                touched.setdefault(root_of(value), bytes_)
    return sum(touched.values(), ZERO)


def _wanted_rows(do: _Arithmetic, fused: FusedOps, schedule: Balanced, columns: Size) -> Size:
    rows = do.down(schedule.tile_bytes, _bytes_per_position(fused) * columns)
    for op in fused.ops:
        if op.contraction and row_loops(op) & set(fused.shared_loops(op)):
            # The larger the operand that all rows share, the more rows should use it once it is loaded.
            right = op.contraction.right
            weights = fused.unshared_volume(op, right.loops) * columns * element_bytes(right.element.type)
            most = do.for_the_cache(schedule.rows_for_weights) if schedule.follows_cache else schedule.rows_for_weights
            reusing = do.least(do.most(do.down(weights, 1024), ROW_MULTIPLE), most)
            rows = do.most(rows, do.down(reusing, fused.unshared_volume(op, row_loops(op))))
    rows = do.most(rows, schedule.row_multiple)
    return do.least(rows, schedule.most_rows) if schedule.most_rows else rows


def _always_whole(fused: FusedOps, schedule: Balanced) -> dict[int, Size]:
    """The last axes of the rows, while they are known and little work. Their loops then have no remainder to test for."""
    if fused.sums or schedule.columns or any(map(row_loops, fused.ops)):
        return {}
    whole: dict[int, Size] = {}
    total, bytes_ = sizes.estimate(sum(map(work, fused.ops), ZERO)), sizes.estimate(_bytes_per_position(fused))
    for i, k in reversed(list(enumerate(schedule.rows))[1:]):
        inner, outer = _volume(fused, schedule.rows[i:]).literal, sizes.estimate(_volume(fused, schedule.rows[:i]))
        if not inner or inner * bytes_ > schedule.tile_bytes // 4 or total > outer * _LITTLE_WORK:
            break
        whole[k] = fused.extents[k]
    return whole


def _balanced(do: _Arithmetic, fused: FusedOps, schedule: Balanced) -> dict[int, Size]:
    workers, all_rows, all_columns = do.workers(fused), _volume(fused, schedule.rows), _volume(fused, schedule.columns)
    columns = do.least(all_columns, schedule.most_columns) if schedule.columns else ONE
    rows = _wanted_rows(do, fused, schedule, columns)
    if pairs := schedule.candidates:
        names = [f"{r / 100:g} times the rows" if r != 100 else f"{c / 100:g} times the columns" for r, c in pairs]
        pick = choices.tuned_pick(names)
        rows, columns = do.scaled(rows, pick, [r for r, _ in pairs]), do.scaled(columns, pick, [c for _, c in pairs])
    if schedule.columns:  # If there are few rows, it is the columns that the workers share.
        columns = do.most(columns, do.down(schedule.least_elements, all_rows))
        columns = do.most(do.evenly(all_columns, columns, do.up(workers, do.up(all_rows, rows))), VECTOR_MULTIPLE)
    rows = do.most(do.evenly(all_rows, rows, do.up(workers, do.up(all_columns, columns))), 1)
    if fused.sums:
        row_work = do.down(sum(map(work, fused.ops), ZERO), all_rows)
        rows = do.most(rows, do.up(fused.partial_elements * _WORK_PER_PARTIAL + _PARTIAL_WORK, row_work))
    tiles = do.spread(fused, schedule.rows, rows, schedule.row_multiple) | _always_whole(fused, schedule)
    return tiles | do.spread(fused, schedule.columns, columns, VECTOR_MULTIPLE)


def _requested(do: _Arithmetic, fused: FusedOps, schedule: Requested) -> dict[int, Size]:
    def tile(request: int | str, extent: Size) -> Size:
        if isinstance(request, int):
            return do.least(request, extent)
        return do.up(extent, do.workers(fused)) if request == "parallel" else extent

    tiles = {k: do.most(tile(request, fused.extents[k]), 1) for k, request in enumerate(schedule.tiles)}
    return tiles | {k: do.up(tiles[k], VECTOR_MULTIPLE) * VECTOR_MULTIPLE for k in strip_axes(fused)}


def _fixed(do: _Arithmetic, fused: FusedOps, schedule: Fixed) -> dict[int, Size]:
    rows, tiles = Size.of(schedule.most_rows), dict[int, Size]()
    for k in reversed(schedule.rows):
        tiles[k], rows = do.most(do.least(rows, fused.extents[k]), 1), do.down(rows, fused.extents[k])
    return tiles


def _split(do: _Arithmetic, fused: FusedOps, schedule: Split) -> dict[int, Size]:
    width = do.least(sizes.product(fused.ops[0].shape), schedule.most_columns)
    steps = do.most(do.up(_volume(fused, schedule.reduced), schedule.most_partials), do.down(_PARTIAL_WORK, width))
    tiles = do.spread(fused, schedule.reduced, do.most(steps, schedule.least_steps), _PARTIAL_STEPS)
    return tiles | do.spread(fused, schedule.parallel, do.most(width, 1), VECTOR_MULTIPLE)
