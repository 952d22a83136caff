"""Emits a group of ops as one `scf.forall`, with every op once, on a tile."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from torch_mlir import ir
from torch_mlir.dialects import scf

from shapescript.dialect import scalars
from shapescript.dialect.sizes import ZERO, Size
from shapescript.lowering.fusion.budget import Budget
from shapescript.lowering.fusion.grouping import Group, TileAxis, source_dimension
from shapescript.lowering.fusion.masked_loops import Shortening, find_shortening
from shapescript.lowering.fusion.tile_sizes import Arithmetic, Tile, choose_tiles
from shapescript.lowering.linalg.generics import Generic, loop_index, make_generic
from shapescript.lowering.linalg.shapes import Shapes, Window, reassociation, root_of, whole

COMBINES = "ss.combines"  # marks the op that combines a kernel's partial results


def replaced(value: ir.Value, made: Mapping[ir.Value, ir.Value]) -> ir.Value:
    """`value`, or the same view of what now stands for its root."""
    if value in made or root_of(value) not in made:
        return made.get(value, value)
    source = replaced(value.owner.operands[0], made)
    copy = value.owner.operation.clone()
    copy.operands[0] = source
    return copy.result


class Tiler:
    """Emits ops on one tile. `origins` and `extents` are the tile's along each tile axis."""

    def __init__(
        self,
        shapes: Shapes,
        axes: Sequence[TileAxis],
        origins: list[Size],
        extents: list[Size],
        made: Mapping[ir.Value, ir.Value],
    ) -> None:
        self.shapes, self.axes, self.origins, self.extents, self.made = shapes, axes, origins, extents, made
        self.tiles: dict[ir.Value, ir.Value] = {}

    def axes_of(self, op: Generic) -> dict[int, int]:
        return {axis[op]: k for k, axis in enumerate(self.axes) if op in axis}

    def window(self, shape: Sequence[Size], axes: Mapping[int, int]) -> Window:
        """The tile's part of a tensor, whose dimension `d` lies along tile axis `axes[d]`."""
        starts = [self.origins[axes[d]] if d in axes else ZERO for d in range(len(shape))]
        return Window(
            starts, [self.extents[axes[d]] if d in axes else size for d, size in enumerate(shape)], [1] * len(shape)
        )

    def operand(self, value: ir.Value, axes: Mapping[int, int]) -> ir.Value:
        window = self.window(self.shapes.of(value), axes)
        if root_of(value) not in self.tiles:
            value = replaced(value, self.made)
            return self.shapes.slice(value, window) if axes else value
        if value in self.tiles:
            return self.tiles[value]
        view = value.owner
        inner = {source: k for d, k in axes.items() if (source := source_dimension(self.shapes, view, d)) is not None}
        source = self.operand(view.operands[0], inner)
        if view.name != "tensor.extract_slice":
            return self.shapes.regrouped(view.name, source, reassociation(view), window.lengths)
        own = self.shapes.window_of(view)
        return self.shapes.slice(source, Window(own.starts, window.lengths, own.steps))

    def emit(self, op: Generic) -> None:
        axes = self.axes_of(op)
        inputs = [
            (self.operand(value, {d: axes[loop] for d, loop in enumerate(map_) if loop in axes}), map_)
            for value, map_ in op.inputs
        ]
        origins = {loop: self.shapes.emit(self.origins[k]) for loop, k in axes.items() if loop in op.indexed_loops}

        def index(loop: int) -> ir.Value:
            return scalars.op("arith.addi", origins[loop], loop_index(loop)) if loop in origins else loop_index(loop)

        with op.op.location:
            extents = self.window(op.extents, axes).lengths
            self.tiles[op.result] = make_generic(
                self.shapes, extents, inputs, op.element, lambda *x: op.replay(x, index), op.rank, op.combiner
            )
        op.copy_hints(self.tiles[op.result])


def _at_most(shapes: Shapes, bound: Size, value: ir.Value, mark: str, number: int = 0) -> Size:
    """An extent inside a kernel. The mark tells the kernel reader to take it apart again."""
    extent = scalars.op("arith.minsi", shapes.emit(bound), value)
    extent.owner.attributes[mark] = ir.IntegerAttr.get(ir.IndexType.get(), number)
    return shapes.symbol(extent)


def _emit_forall(
    shapes: Shapes,
    group: Group,
    tiles: Sequence[Tile],
    targets: Mapping[Generic, ir.Value],
    place: Callable[[list[Size], Tiler], Sequence[Window]],
    made: Mapping[ir.Value, ir.Value] | None,
    shortening: Shortening | None,
) -> list[ir.Value]:
    """`place` is given the tile's position, and says where in its target each output's tile goes."""
    counts = [shapes.emit(tile.count) for tile in tiles] or [1]
    kernel = scf.ForallOp([0] * len(counts), counts, [1] * len(counts), list(targets.values()))
    kernel.attributes["ss.reason"] = ir.StringAttr.get(group.reason)
    with ir.InsertionPoint(kernel.body):
        axes, positions = list(group.axes), [shapes.symbol(value) for value in kernel.induction_variables][: len(tiles)]
        origins, extents = [position * tile.size for position, tile in zip(positions, tiles, strict=True)], []
        for origin, size, tile in zip(origins, group.extents, tiles, strict=True):
            left = scalars.op("arith.subi", shapes.emit(size), shapes.emit(origin))
            extents.append(_at_most(shapes, tile.size, left, "ss.chain", tile.chain))
        if shortening:
            needed = shapes.emit(shortening.length(group, origins, extents))
            length = _at_most(shapes, shortening.size, needed, "ss.limit")
            first = shortening.size - length if shortening.is_late else ZERO
            axes, origins, extents = [*axes, shortening.loops], [*origins, first], [*extents, length]
        tiler = Tiler(shapes, axes, origins, extents, made or {})
        for op in group.ops:
            tiler.emit(op)
        last = kernel.terminator()
    for op, shared, window in zip(targets, kernel.inner_iter_args, place(positions, tiler), strict=True):
        with ir.InsertionPoint(last):
            insert = shapes.windowed("tensor.parallel_insert_slice", [], [tiler.tiles[op.result], shared], window)
        last.block.append(insert)
    return list(kernel.results)


def _combined(shapes: Shapes, op: Generic, partial: ir.Value, counts: Sequence[Size]) -> ir.Value:
    extents = [*op.shape, *counts]
    inputs = [(partial, (*range(op.rank, len(extents)), *range(op.rank)))]
    with op.op.location:
        result = make_generic(shapes, extents, inputs, op.element, lambda x: x, op.rank, op.combiner)
    result.owner.attributes[COMBINES] = ir.UnitAttr.get()
    return result


def emit_tiles(
    shapes: Shapes,
    group: Group,
    tiles: Sequence[Tile],
    outputs: Sequence[Generic],
    made: Mapping[ir.Value, ir.Value] | None = None,
    into: tuple[ir.Value, Window] | None = None,
    shortening: Shortening | None = None,
) -> list[ir.Value]:
    """An op that reduces over tile axes writes a partial result for each step of them. Those are then combined."""
    summed = {op: [k for k, axis in enumerate(group.axes) if axis[op] >= op.rank] for op in outputs}
    counts = {op: [tiles[k].count for k in axes] for op, axes in summed.items()}

    def place(positions: list[Size], tiler: Tiler) -> list[Window]:
        windows = []
        for op, axes in summed.items():
            inner, outer = tiler.window(op.shape, tiler.axes_of(op)), into[1] if into else whole(op.shape)
            starts = [a + b * step for a, b, step in zip(outer.starts, inner.starts, outer.steps, strict=True)]
            numbers, ones = [positions[k] for k in axes], [1] * len(axes)
            windows.append(Window([*numbers, *starts], [*map(Size.of, ones), *inner.lengths], [*ones, *outer.steps]))
        return windows

    targets = {op: into[0] if into else shapes.empty([*counts[op], *op.shape], op.element) for op in outputs}
    results = zip(outputs, _emit_forall(shapes, group, tiles, targets, place, made, shortening), strict=True)
    return [_combined(shapes, op, result, counts[op]) if counts[op] else result for op, result in results]


def _fixed_tiles(shapes: Shapes, group: Group, budget: Budget) -> list[Tile]:
    """Where a sum starts decides how it rounds, so these tiles do not depend on the number of workers."""
    do, rows, tiles = Arithmetic(shapes), Size.of(budget.masked_rows), list[Tile]()
    for extent in reversed(group.extents):
        tiles.insert(0, do.tile(extent, do.most(do.least(rows, extent), 1), chain=0))
        rows = do.down(rows, extent)
    return tiles


def emit_kernel(
    shapes: Shapes,
    group: Group,
    outputs: Sequence[Generic],
    budget: Budget,
    made: Mapping[ir.Value, ir.Value] | None = None,
    into: tuple[ir.Value, Window] | None = None,
) -> list[ir.Value]:
    """Outputs go to new tensors, or the one output goes `into` a window of an old one."""
    shortening = find_shortening(group, outputs)
    if shortening and shortening.is_late:
        tiles = _fixed_tiles(shapes, group, budget)
    else:
        tiles = choose_tiles(shapes, group, budget, is_masked=shortening is not None)
    return emit_tiles(shapes, group, tiles, outputs, made, into, shortening)
