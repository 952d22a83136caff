"""One op of a kernel, as a nest of loops over strided memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.dialect.sizes import ZERO, Size, Symbol
from shapescript.lowering.linalg.generics import Generic, Read
from shapescript.lowering.linalg.shapes import Layout, ravel


@dataclass(frozen=True)
class TileAxis:
    """Tile number `position` has `extent` units: `tile`, or what is left of `size`."""

    position: Symbol
    extent: Symbol
    tile: Size
    size: Size
    count: Size
    chain: int


@dataclass(frozen=True, eq=False)
class Loop:
    """One loop of a stage, or several that memory lets run as one. The strides are the inputs', then the output's."""

    extent: Size
    strides: tuple[Size, ...]
    is_reduction: bool
    dimension: int | None = None  # which `linalg.index` it is, if the body asks


@dataclass(frozen=True)
class Stage:
    op: Generic
    elements: tuple[ir.Value, ...]  # what each input is called in the body
    operands: tuple[Layout, ...]  # the inputs, then the output
    loops: tuple[Loop, ...]
    body: tuple[ir.OpView, ...]  # the ops that are still needed once the inputs are read
    gathered: dict[ir.Value, Layout]

    @property
    def parallel(self) -> list[Loop]:
        return [loop for loop in self.loops if not loop.is_reduction]

    @property
    def reductions(self) -> list[Loop]:
        return [loop for loop in self.loops if loop.is_reduction]

    @property
    def factors(self) -> tuple[int, int] | None:
        """Which inputs are the left and the right operand, if this is a product."""
        product = self.op.product
        if product is None or len(self.elements) != 2:
            return None
        return self.elements.index(product.left.element), self.elements.index(product.right.element)

    def product_loops(self) -> tuple[list[Loop], list[Loop], list[Loop]]:
        """A product's batch, row and column loops."""
        assert self.factors
        left, right = self.factors
        rows = [loop for loop in self.parallel[:-1] if loop.strides[right] == 0]
        columns = [loop for loop in self.parallel if loop.strides[left] == 0 and loop not in rows]
        return [loop for loop in self.parallel if loop not in rows + columns], rows, columns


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


def needed(
    body: Sequence[ir.OpView], value: ir.Value, given: Sequence[ir.Value]
) -> tuple[list[ir.OpView], list[ir.Value]]:
    """The ops of a body, and those of the values that are given, that one of its values comes from."""
    wanted, ops = {value}, []
    for inner in reversed(body):
        if inner.result in wanted and inner.result not in given:
            wanted.update(operand for nested in mlir.walk(inner) for operand in nested.operands)
            ops.append(inner)
    return ops[::-1], [element for element in given if element in wanted]


def _over_loops(read: Read, layout: Layout, op: Generic) -> Layout:
    """A read's layout with a dimension for each loop."""
    offset = layout.offset + ravel(read.starts, layout.strides)
    pairs = list(zip(read.steps, layout.strides, strict=True))
    strides = [
        sum((steps[loop] * stride for steps, stride in pairs if loop in steps), ZERO) for loop in range(len(op.extents))
    ]
    return Layout(layout.root, op.extents, tuple(strides), offset)


def read_stage(op: Generic, placed: dict[ir.Value, Layout], axes: Sequence[TileAxis], guards_gathers: bool) -> Stage:
    """With `guards_gathers`, a stencil stays a gather: the check on its indices may not have stopped the device."""
    reads, output = op.reads[: len(op.inputs) if guards_gathers else None], op.shapes.layout(op.result, placed)
    layouts = [_over_loops(read, op.shapes.layout(read.tensor, placed), op) for read in reads]
    layouts.append(replace(output, strides=(*output.strides, *[ZERO] * (len(op.extents) - op.rank))))
    elements = tuple(read.element for read in reads)
    body, _ = needed(op.body, op.value, elements)
    nested = [inner for outer in body for inner in mlir.walk(outer)]
    indexed = {inner.attributes["dim"].value for inner in nested if inner.name == "linalg.index"}
    loops: list[Loop] = []
    for i, extent in reversed(list(enumerate(op.extents))):
        loop = Loop(extent, tuple(layout.strides[i] for layout in layouts), i >= op.rank, i if i in indexed else None)
        if loops and _follows_on(loop, loops[0], axes):
            loops[0] = replace(loops[0], extent=extent * loops[0].extent)
        else:
            loops.insert(0, loop)
    gathered = {
        inner.operands[0]: op.shapes.layout(inner.operands[0]) for inner in nested if inner.name == "tensor.extract"
    }
    return Stage(op, elements, tuple(layouts), tuple(loops), tuple(body), gathered)
