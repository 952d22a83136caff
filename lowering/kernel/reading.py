"""Reads an `scf.forall` as what a code generator needs: its arguments, its stages and its scratch memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch_mlir import ir

from shapescript.dialect import mlir, sizes
from shapescript.dialect.sizes import ZERO, Size, Symbol
from shapescript.lowering.fusion.grouping import work
from shapescript.lowering.kernel.stages import Stage, TileAxis, read_stage
from shapescript.lowering.linalg.generics import Generic
from shapescript.lowering.linalg.shapes import Layout, Shapes, element_bytes, is_tensor, root_of

SCRATCH_ALIGNMENT = 64


@dataclass
class Kernel:
    """Its arguments are 8 bytes each: the addresses of `buffers`, then `scalars`."""

    shapes: Shapes
    axes: list[TileAxis]
    # A shortened loop takes the lesser of its size and the steps that the tile needs. They are its first or its last.
    limits: dict[Symbol, tuple[Size, Size]]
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
    | `sort`      | keys, result             | rows, length, needed  | a row                      |
    | `scatter`   | target, ids, rows        | height, count, width  | a strip of columns         |
    | `count`     | mask, counts             | length                | a block, after a first 0   |
    | `positions` | mask, starts, result     | length                | a block                    |
    """

    name: str
    element: ir.Type


STRIP = 64  # the columns in one tile of a `scan` or a `scatter`


def _tile_axes(op: ir.OpView, shapes: Shapes) -> list[TileAxis]:
    axes = []
    extents = [inner for inner in mlir.body(op).operations if "ss.chain" in inner.attributes]
    for position, count, extent in zip(op.induction_variables, op.dynamicUpperBound, extents, strict=False):
        tile, size = shapes.read(extent.operands[0]), shapes.read(extent.operands[1].owner.operands[0])
        (at,), (length,) = shapes.read(position).symbols(), shapes.read(extent.result).symbols()
        axes.append(TileAxis(at, length, tile, size, shapes.read(count), extent.attributes["ss.chain"].value))
    return axes


def _is_read_in_step(stage: Stage, root: ir.Value) -> bool:
    reads = [i for i, layout in enumerate(stage.operands) if layout.root == root]
    in_step = all(
        stage.operands[i].offset == 0 and loop.strides[i] == loop.strides[-1] for i in reads for loop in stage.loops
    )
    return in_step and element_bytes(root.type.element_type) == element_bytes(stage.op.element)


def _lay_out_scratch(kernel: Kernel, inner: Sequence[Generic]) -> None:
    """An intermediate takes the place of a dead one of the same size, which is then still in cache."""
    largest = {axis.extent: axis.tile for axis in kernel.axes} | {
        symbol: size for symbol, (size, _) in kernel.limits.items()
    }
    last_read = {layout.root: i for i, stage in enumerate(kernel.stages) for layout in stage.operands}
    places: list[tuple[Size, Size, int]] = []  # offset, bytes, and the last stage that needs it
    for i, stage in enumerate(kernel.stages):
        if stage.op in inner:
            bytes_ = (sizes.product(stage.op.shape) * element_bytes(stage.op.element)).substitute(largest)
            # An elementwise stage may overwrite an input that it reads in its own order, for the last time.
            own = [x.root for x in stage.operands[:-1] if not stage.op.combiner and _is_read_in_step(stage, x.root)]
            spent = [kernel.scratch[root] for root in own if root in kernel.scratch and last_read[root] == i]
            usable = [j for j, (at, size, last) in enumerate(places) if size == bytes_ and (last < i or at in spent)]
            free = max(usable, key=lambda j: places[j][2], default=len(places))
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


def _loading(op: Generic) -> Size:
    """With few rows, a product's time goes into reading its right operand."""
    return sizes.product(op.extents[loop] for loop in op.product.right.loops) * 4 if op.product else ZERO


def read_kernel(op: ir.OpView, shapes: Shapes, guards_gathers: bool) -> Kernel:
    """An output's buffer is named by the kernel's result."""
    body = mlir.body(op)
    limited = [inner for inner in body.operations if "ss.limit" in inner.attributes]
    limits = {
        shapes.read(x.result).symbols()[0]: (shapes.read(x.operands[0]), shapes.read(x.operands[1])) for x in limited
    }
    kernel = Kernel(shapes, _tile_axes(op, shapes), limits)
    placed: dict[ir.Value, Layout] = {}
    for insert, result in zip(mlir.body(mlir.terminator(body)).operations, op.results, strict=True):
        layout = shapes.layout(result).window(shapes.window_of(insert))
        placed[insert.operands[0]] = layout.squeezed(shapes.of(insert.operands[0]))
    ops = [Generic(inner, shapes) for inner in body.operations if inner.name == "linalg.generic"]
    kernel.stages = [read_stage(generic, placed, kernel.axes, guards_gathers) for generic in ops]
    _lay_out_scratch(kernel, [generic for generic in ops if generic.result not in placed])
    kernel.work = sum((work(op) + _loading(op) for op in ops), ZERO).substitute(
        {axis.extent: axis.size for axis in kernel.axes} | {symbol: size for symbol, (size, _) in limits.items()}
    )

    layouts = [layout for stage in kernel.stages for layout in (*stage.operands, *stage.gathered.values())]
    kernel.buffers = list(
        dict.fromkeys(root_of(layout.root) for layout in layouts if layout.root not in kernel.scratch)
    )
    captured = [value for generic in ops for value in _captured(generic) if mlir.constant_value(value) is None]
    used = [size for layout in layouts for size in (layout.offset, *layout.shape, *layout.strides)]
    used += [size for axis in kernel.axes for size in (axis.tile, axis.size, axis.count)]
    used += [size for stage in kernel.stages for loop in stage.loops for size in (loop.extent, *loop.strides)]
    used += [shapes.read(value) for value in captured if isinstance(value.type, ir.IndexType)]
    used += [size for pair in limits.values() for size in pair]
    own = {*limits, *(symbol for axis in kernel.axes for symbol in (axis.position, axis.extent))}
    symbols = [shapes.values[symbol] for size in used for symbol in size.symbols() if symbol not in own]
    kernel.scalars = list(
        dict.fromkeys([*symbols, *(value for value in captured if not isinstance(value.type, ir.IndexType))])
    )
    return kernel
