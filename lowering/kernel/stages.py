"""Describes what each op of a kernel reads and writes on one tile, as offsets and strides in memory.

The target chooses the tile, and may describe it with symbols of its own.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.dialect.sizes import ONE, ZERO, Size
from shapescript.lowering.kernel.axes import Span, source_dimension
from shapescript.lowering.kernel.reading import Kernel
from shapescript.lowering.linalg.generics import Generic, Read
from shapescript.lowering.linalg.shapes import VIEWS, Layout, Window, ravel, root_of, row_major, whole

SCRATCH_ALIGNMENT = 64  # bytes
Spans = Mapping[int, Span]  # a tile's range along some loops of an op, or along some dimensions of a tensor


@dataclass(frozen=True)
class Stage:
    """One op on one tile. Its loops count from the tile's first element."""

    op: Generic
    extents: tuple[Size, ...]  # of its loops
    origins: dict[int, Size]  # where the tile starts along each loop whose `linalg.index` the body needs
    elements: tuple[ir.Value, ...]  # the value in the body that holds an element of each input
    operands: tuple[Layout, ...]  # the inputs and then the result, each with a stride for every loop
    body: tuple[ir.OpView, ...]  # the ops that are left to do once the inputs have been loaded
    gathered: dict[ir.Value, Layout]  # the tensors that the body reads at computed places

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.extents[: self.op.rank]


def backward_slice(
    body: Sequence[ir.OpView], value: ir.Value, given: Sequence[ir.Value]
) -> tuple[list[ir.OpView], list[ir.Value]]:
    """Finds the ops of a body that are needed to compute `value`, and which of the `given` values those use."""
    wanted, ops = {value}, []
    for inner in reversed(body):
        if inner.result in wanted and inner.result not in given:
            wanted.update(operand for nested in mlir.walk(inner) for operand in nested.operands)
            ops.append(inner)
    return ops[::-1], [element for element in given if element in wanted]


def read_stages(kernel: Kernel, tile: Sequence[Span], guards_gathers: bool) -> list[Stage]:
    """`tile` has a span for each shared axis.

    An output lies in the buffer of the kernel's result. Any other result lies densely in a buffer that holds only this
    tile of it, and whose root is the op's own result.

    A gather at linear places, such as a stencil's, is normally read as one more strided input. With `guards_gathers` it
    stays a gather that can be masked, because a failed check on its indices does not stop a GPU.
    """
    reader = _StageReader(kernel, tile, guards_gathers)
    return [reader.stage(op) for op in kernel.ops]


def _window(shape: Sequence[Size], spans: Spans) -> Window:
    parts = [spans.get(dimension, Span(ZERO, size)) for dimension, size in enumerate(shape)]
    return Window([part.origin for part in parts], [part.extent for part in parts], [1] * len(shape))


def _over_loops(read: Read, layout: Layout, extents: tuple[Size, ...], origins: Sequence[Size]) -> Layout:
    """Gives the layout of a read with one dimension for each loop, where the loops start at `origins`."""
    pairs = list(zip(read.steps, layout.strides, strict=True))
    strides = [sum((steps[i] * stride for steps, stride in pairs if i in steps), ZERO) for i in range(len(extents))]
    offset = layout.offset + ravel(read.starts, layout.strides) + ravel(origins, strides)
    return Layout(layout.root, extents, tuple(strides), offset)


class _StageReader:
    def __init__(self, kernel: Kernel, tile: Sequence[Span], guards_gathers: bool) -> None:
        self.kernel, self.shapes, self.tile, self.guards_gathers = kernel, kernel.shapes, tile, guards_gathers
        self.results: dict[ir.Value, Layout] = {}  # where the tile of each earlier op's result lies

    def stage(self, op: Generic) -> Stage:
        spans, masked = dict(zip(self.kernel.shared_loops(op), self.tile, strict=True)), self.kernel.masked
        if masked and op in masked.loops:
            spans[masked.loops[op]] = masked.span
        loops = _window(op.extents, spans)
        extents, reads = tuple(loops.lengths), op.reads[: len(op.inputs) if self.guards_gathers else None]
        operands = []
        for i, read in enumerate(reads):
            if root_of(read.tensor) in self.results:
                along = {dimension: spans[loop] for dimension, loop in enumerate(op.inputs[i][1]) if loop in spans}
                operands.append(_over_loops(read, self.tile_of(read.tensor, along), extents, [ZERO] * len(extents)))
            else:
                operands.append(_over_loops(read, self.shapes.layout(read.tensor), extents, loops.starts))
        result = self.results[op.result] = self.place(op, _window(op.shape, spans))
        operands.append(replace(result, strides=(*result.strides, *[ZERO] * (len(extents) - op.rank))))

        elements = tuple(read.element for read in reads)
        body, _ = backward_slice(op.body, op.value, elements)
        nested = [inner for outer in body for inner in mlir.walk(outer)]
        indexed = sorted({ir.IntegerAttr(x.attributes["dim"]).value for x in nested if x.name == "linalg.index"})
        gathered = {x.operands[0]: self.shapes.layout(x.operands[0]) for x in nested if x.name == "tensor.extract"}
        origins = {loop: loops.starts[loop] for loop in indexed}
        return Stage(op, extents, origins, elements, tuple(operands), tuple(body), gathered)

    def place(self, op: Generic, window: Window) -> Layout:
        """Gives the memory that a window of an op's result is written to."""
        if op not in self.kernel.outputs:
            return Layout(op.result, tuple(window.lengths), row_major(window.lengths))
        output = self.kernel.outputs[op]
        layout = self.shapes.layout(output.result)
        if numbers := [self.tile[k].number for k in self.kernel.reduced_axes(op)]:
            rest = whole(op.shape)
            own = Window([*numbers, *rest.starts], [*[ONE] * len(numbers), *rest.lengths], [1] * len(layout.shape))
            layout = layout.window(own).squeezed(op.shape)
        elif output.window:
            layout = layout.window(output.window).squeezed(op.shape)
        return layout.window(window)

    def tile_of(self, value: ir.Value, spans: Spans) -> Layout:
        """Gives the memory of the tile's part of an earlier result, or of a view of one."""
        if (view := mlir.defined_by(value, *VIEWS)) is None:
            return self.results[value]
        along = {k: span for d, span in spans.items() if (k := source_dimension(self.shapes, view, d)) is not None}
        source, shape = self.tile_of(view.operands[0], along), _window(self.shapes.of(value), spans).lengths
        if view.name == "tensor.extract_slice":
            return source.window(replace(self.shapes.window_of(view), lengths=shape))
        return source.regrouped(view, shape)
