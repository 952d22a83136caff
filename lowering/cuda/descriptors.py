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
    """A matrix in `buffer`, from `start` on, or one for each position of a batch. It runs along the last of `dims`."""

    buffer: ir.Value
    start: Size
    strides: tuple[Size, ...]  # of the other dimensions
    dims: tuple[Dim, ...]


def _describe(blocks: Blocks, element: Element, sides: tuple[Dim, Dim], alignment: Alignment) -> Descriptor | None:
    lanes = VECTOR_BYTES // element_bytes(element.root.type.element_type)
    start, strides = element.offset, dict[Dim, Size]()
    for dim in (*(x for x in blocks.dims_of([start]) if x.is_scalar), *sides):
        if (line := start.linear(dim.symbol)) is None:
            return None
        strides[dim], start = line
    inner = next((dim for dim in reversed(sides) if strides[dim] == 1), None)
    if inner is None or element.root in alignment.loose:
        return None
    del strides[inner]
    offsets = (start, *strides.values())
    if blocks.dims_of(offsets) or not all(alignment.divides(offset, lanes) for offset in offsets):
        return None
    return Descriptor(element.root, start, tuple(strides.values()), (*strides, inner))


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
