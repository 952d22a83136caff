"""Finds the operands of a tiled product that Hopper's tensor memory accelerator (TMA) can load."""

from __future__ import annotations

from dataclasses import dataclass

from torch_mlir import ir

from shapescript.dialect.sizes import Size
from shapescript.lowering.cuda.alignment import VECTOR_BYTES, Alignment
from shapescript.lowering.cuda.blocks import Blocks, Dim, Kind, Use
from shapescript.lowering.cuda.steps import Element
from shapescript.lowering.linalg.shapes import element_bytes

DESCRIPTOR_BYTES = 128


@dataclass(frozen=True)
class Descriptor:
    """A matrix in `buffer`, from `start` on, whose rows lie `stride` apart and run along `dims[1]`."""

    buffer: ir.Value
    start: Size
    stride: Size
    dims: tuple[Dim, Dim]


def _describe(blocks: Blocks, element: Element, dims: tuple[Dim, Dim], alignment: Alignment) -> Descriptor | None:
    lanes = VECTOR_BYTES // element_bytes(element.root.type.element_type)
    for outer, inner in (dims, dims[::-1]):
        stride, rest = element.offset.linear(outer.symbol) or (None, element.offset)
        step, start = rest.linear(inner.symbol) or (None, rest)
        if stride is None or step != 1 or blocks.dims_of([stride, start]) or element.root in alignment.loose:
            continue
        if alignment.divides(stride, lanes) and alignment.divides(start, lanes):
            return Descriptor(element.root, start, stride, (outer, inner))
    return None


def find_descriptors(blocks: Blocks, alignment: Alignment) -> dict[Use, list[Descriptor]]:
    """The left and the right operand's, if the kernel has one product, and that reads both as they lie in memory."""
    sums = [use for uses in blocks.uses.values() for use in uses.values() if use.step.op.combiner]
    if len(sums) != 1 or blocks.read_back or blocks.steps.kernel.masked:
        return {}
    (use,), product = sums, sums[0].step.op.contraction
    if not (product and use.sides and use.loops and all(len(x) == 1 and x[0].kind is Kind.GRID for x in use.sides)):
        return {}
    found = [
        _describe(blocks, source.at(use.everywhere), (side, use.summed[0]), alignment)
        for read, (side,) in zip((product.left, product.right), use.sides, strict=True)
        if isinstance(source := use.step.sources.get(read.element), Element)
    ]
    descriptors = [descriptor for descriptor in found if descriptor]
    return {use: descriptors} if len(descriptors) == 2 else {}
