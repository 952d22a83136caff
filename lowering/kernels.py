"""Reads an `scf.forall` as what a code generator needs: loop nests over strided memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch_mlir import ir

from shapescript.dialect import mlir, sizes
from shapescript.dialect.sizes import ZERO, Size, Symbol
from shapescript.lowering.generics import Generic
from shapescript.lowering.grouping import work
from shapescript.lowering.shapes import Layout, Shapes, element_bytes, is_tensor, root_of

SCRATCH_ALIGNMENT = 64


@dataclass(frozen=True)
class TileAxis:
    """Tile number `position` has `extent` units: `tile`, or what is left of `size`."""

    position: Symbol
    extent: Symbol
    tile: Size
    size: Size
    count: Size
    chain: int


@dataclass(frozen=True)
class Loop:
    """One loop of a stage, or several that memory lets run as one. The strides are the inputs', then the output's."""

    extent: Size
    strides: tuple[Size, ...]
    is_reduction: bool
    dimension: int | None = None  # which `linalg.index` it is, if the body asks


@dataclass(frozen=True)
class Stage:
    op: Generic
    operands: tuple[Layout, ...]  # the inputs, then the output
    loops: tuple[Loop, ...]
    gathered: dict[ir.Value, Layout]

    @property
    def parallel(self) -> list[Loop]:
        return [loop for loop in self.loops if not loop.is_reduction]

    @property
    def reductions(self) -> list[Loop]:
        return [loop for loop in self.loops if loop.is_reduction]

    def product_loops(self) -> tuple[list[Loop], list[Loop], list[Loop]]:
        """A product's batch, row and column loops."""
        assert self.op.product
        rows = [
            loop for loop in self.parallel if loop.strides[self.op.product.right] == 0 and loop is not self.parallel[-1]
        ]
        columns = [loop for loop in self.parallel if loop.strides[self.op.product.left] == 0 and loop not in rows]
        return [loop for loop in self.parallel if loop not in rows + columns], rows, columns


@dataclass
class Kernel:
    """Its arguments are 8 bytes each: the addresses of `buffers`, then `scalars`."""

    shapes: Shapes
    axes: list[TileAxis]
    stages: list[Stage] = field(default_factory=list)
    buffers: list[ir.Value] = field(default_factory=list)
    scalars: list[ir.Value] = field(default_factory=list)
    scratch: dict[ir.Value, Size] = field(
        default_factory=dict
    )  # each intermediate's place in a tile's scratch, in bytes
    scratch_bytes: Size = ZERO
    work: Size = ZERO

    @property
    def tiles(self) -> Size:
        return sizes.product(axis.count for axis in self.axes)


@dataclass(frozen=True)
class Primitive:
    """A kernel that linalg cannot express. Its arguments are buffers' addresses, then sizes.

    | name        | buffers                  | sizes                 | one tile                   |
    | `scan`      | source, result           | outer, length, inner  | a strip of one outer slice |
    | `sort`      | keys, result             | rows, length          | a row                      |
    | `scatter`   | target, ids, rows        | height, count, width  | a strip of columns         |
    | `count`     | mask, counts             | length                | a block, after a first 0   |
    | `positions` | mask, starts, result     | length                | a block                    |
    """

    name: str
    element: ir.Type


@dataclass(frozen=True)
class Report:
    """A kernel that writes the status record if a check has failed, and no earlier one has.

    Its arguments are the check's number, the address of its condition, then the values for its message:
    an address for each of `in_memory` that is true, and otherwise the value itself.
    """

    in_memory: tuple[bool, ...]


STRIP = 64  # the columns in one tile of a `scan` or a `scatter`


def _tile_axes(op: ir.OpView, shapes: Shapes) -> list[TileAxis]:
    axes = []
    extents = [inner for inner in mlir.body(op).operations if "ss.chain" in inner.attributes]
    for position, count, extent in zip(op.induction_variables, op.dynamicUpperBound, extents, strict=False):
        tile, size = shapes.read(extent.operands[0]), shapes.read(extent.operands[1].owner.operands[0])
        (at,), (length,) = shapes.read(position).symbols(), shapes.read(extent.result).symbols()
        axes.append(TileAxis(at, length, tile, size, shapes.read(count), extent.attributes["ss.chain"].value))
    return axes


def _follows_on(outer: Loop, inner: Loop, axes: Sequence[TileAxis]) -> bool:
    """Whether a step of `outer` goes on where `inner` ends, in every operand."""
    if outer.is_reduction != inner.is_reduction or outer.dimension is not None or inner.dimension is not None:
        return False
    spans = [inner.extent]
    for i, axis in enumerate(axes):
        if outer.extent == Size.of(axis.extent):
            # If this loop has a second step, the later axes of its chain are whole.
            spans.append(inner.extent.substitute({a.extent: a.size for a in axes[i + 1 :] if a.chain == axis.chain}))
    return all(any(a == b * span for span in spans) for a, b in zip(outer.strides, inner.strides, strict=True))


def _stage(op: Generic, shapes: Shapes, placed: dict[ir.Value, Layout], axes: Sequence[TileAxis]) -> Stage:
    operands = [*op.inputs, (op.result, tuple(range(op.rank)))]
    layouts = tuple(shapes.layout(value, placed) for value, _ in operands)
    loops: list[Loop] = []
    for i, extent in reversed(list(enumerate(op.extents))):
        strides = tuple(
            layout.strides[map_.index(i)] if i in map_ else ZERO
            for layout, (_, map_) in zip(layouts, operands, strict=True)
        )
        loop = Loop(extent, strides, i >= op.rank, i if i in op.indexed_loops else None)
        if loops and _follows_on(loop, loops[0], axes):
            loops[0] = replace(loops[0], extent=extent * loops[0].extent)
        else:
            loops.insert(0, loop)
    return Stage(op, layouts, tuple(loops), {value: shapes.layout(value) for value in op.gathered})


def _lay_out_scratch(kernel: Kernel, inner: Sequence[Generic]) -> None:
    """An intermediate takes the place of a dead one of the same size, which is then still in cache."""
    largest = {axis.extent: axis.tile for axis in kernel.axes}
    last_read = {layout.root: i for i, stage in enumerate(kernel.stages) for layout in stage.operands}
    places: list[tuple[Size, Size, int]] = []  # offset, bytes, and the last stage that needs it
    for i, stage in enumerate(kernel.stages):
        if stage.op in inner:
            bytes_ = (sizes.product(stage.op.shape) * element_bytes(stage.op.element)).substitute(largest)
            free = next((j for j, (_, size, last) in enumerate(places) if size == bytes_ and last < i), len(places))
            if free == len(places):
                places.append((kernel.scratch_bytes, bytes_, i))
                kernel.scratch_bytes += sizes.cdiv(bytes_, SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
            places[free] = (places[free][0], bytes_, last_read[stage.op.result])
            kernel.scratch[stage.op.result] = places[free][0]


def _captured(op: Generic) -> list[ir.Value]:
    """The scalars that a body takes from outside itself."""
    own = {*op.block.arguments, *(result for inner in op.nested for result in inner.results)}
    return [
        value
        for value in (op.value, *(v for inner in op.nested for v in inner.operands))
        if value not in own and not is_tensor(value)
    ]


def read_kernel(op: ir.OpView, shapes: Shapes) -> Kernel:
    """An output's buffer is named by the kernel's result."""
    kernel, body = Kernel(shapes, _tile_axes(op, shapes)), mlir.body(op)
    placed: dict[ir.Value, Layout] = {}
    for insert, result in zip(mlir.body(mlir.terminator(body)).operations, op.results, strict=True):
        placed[insert.operands[0]] = shapes.layout(result).window(shapes.window_of(insert))
    ops = [Generic(inner, shapes) for inner in body.operations if inner.name == "linalg.generic"]
    kernel.stages = [_stage(generic, shapes, placed, kernel.axes) for generic in ops]
    _lay_out_scratch(kernel, [generic for generic in ops if generic.result not in placed])
    kernel.work = sum(map(work, ops), ZERO).substitute({axis.extent: axis.size for axis in kernel.axes})

    layouts = [layout for stage in kernel.stages for layout in (*stage.operands, *stage.gathered.values())]
    kernel.buffers = list(
        dict.fromkeys(root_of(layout.root) for layout in layouts if layout.root not in kernel.scratch)
    )
    captured = [value for generic in ops for value in _captured(generic) if mlir.constant_value(value) is None]
    used = [size for layout in layouts for size in (layout.offset, *layout.shape, *layout.strides)]
    used += [size for axis in kernel.axes for size in (axis.tile, axis.size, axis.count)]
    used += [size for generic in ops for size in generic.extents]
    used += [shapes.read(value) for value in captured if isinstance(value.type, ir.IndexType)]
    own = {symbol for axis in kernel.axes for symbol in (axis.position, axis.extent)}
    symbols = [shapes.values[symbol] for size in used for symbol in size.symbols() if symbol not in own]
    kernel.scalars = list(
        dict.fromkeys([*symbols, *(value for value in captured if not isinstance(value.type, ir.IndexType))])
    )
    return kernel
