"""Says what a profiler shows of a kernel: its lines, and the arithmetic and the memory traffic that it stands for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch_mlir import ir

from shapescript.dialect import mlir, sizes
from shapescript.dialect.sizes import ZERO, Size
from shapescript.lowering.kernel.axes import work
from shapescript.lowering.kernel.ops import REASON
from shapescript.lowering.kernel.reading import Kernel
from shapescript.lowering.kernel.recurrences import WHOLE_LOOP, Recurrence
from shapescript.lowering.linalg.generics import Generic
from shapescript.lowering.linalg.shapes import Shapes, element_bytes, root_of
from shapescript.lowering.locations import caller_places, source_places

_Place = tuple[str, int]
_NO_ARITHMETIC = (
    "arith.constant",
    "arith.extf",
    "arith.truncf",
    "arith.bitcast",
    "arith.select",
    "tensor.extract",
    "scf.if",
)


class Workload(NamedTuple):
    """`described` has the kernel's `reason` to end, its `places` and their `callers`.

    Each of those is a file, a line, and the share of the kernel's work that is done there, or in calls from there.
    """

    described: dict[str, Any]
    flops: Size = ZERO
    bytes: Size = ZERO  # It counts each tensor that is read or written once, and no intermediate of the kernel.


def _described(parts: Sequence[tuple[ir.Location, int]], reason: str) -> dict[str, Any]:
    """Each part comes with an estimate of its work, which its lines share equally."""
    own, inside, total = defaultdict[_Place, float](float), defaultdict[_Place, float](float), sum(x for _, x in parts)
    for location, amount in parts:
        for place in (places := source_places(location)):
            own[place] += amount / len(places) / total
        for place in caller_places(location):
            inside[place] += amount / total
    listed = ([[*place, round(share, 4)] for place, share in shares.items()] for shares in (own, inside))
    return dict(zip(("places", "callers"), listed, strict=True)) | {"reason": reason}


def _flops(op: Generic) -> Size:
    """Each function of floats counts as one, so a multiply-add is two. Steps that a mask lets a tile skip count too."""
    if op.contraction:
        return sizes.product(op.extents) * 2
    floats = [x for x in op.nested if len(x.results) == 1 and isinstance(x.result.type, ir.FloatType)]
    combines = op.combiner is not None and isinstance(op.element, ir.FloatType)
    return sizes.product(op.extents) * (sum(x.name not in _NO_ARITHMETIC for x in floats) + combines)


def _bytes(kernel: Kernel) -> Size:
    own, counts = {op.result for op in kernel.ops}, dict[ir.Value, Size]()
    for op in kernel.ops:
        for tensor in op.gathered:  # A lookup in a table reads no more elements than it has steps.
            counts.setdefault(tensor, sizes.minimum(sizes.product(kernel.shapes.of(tensor)), sizes.product(op.extents)))
        counts |= {tensor: sizes.product(kernel.shapes.of(tensor)) for tensor, _ in op.inputs}
    read = (count * element_bytes(x.type.element_type) for x, count in counts.items() if root_of(x) not in own)
    return sum((*read, *(sizes.product(op.shape) * element_bytes(op.element) for op in kernel.outputs)), ZERO)


def workload_of(kernel: Kernel) -> Workload:
    parts = [(op.op.location, 1 + abs(sizes.estimate(work(op)))) for op in kernel.ops]
    described = _described(parts, mlir.text(kernel.op, REASON))
    return Workload(described, sum(map(_flops, kernel.ops), ZERO), _bytes(kernel))


def recurrence_workload(recurrence: Recurrence) -> Workload:
    ops, lanes = [step.op for step in recurrence.steps], sizes.product(recurrence.lanes)
    moving = {x.root for x in recurrence.layouts if x.offset.symbols()}
    moved = recurrence.count * lanes * sum(element_bytes(root.type.element_type) for root in moving)
    described = _described([(op.op.location, 1 + op.cost) for op in ops], WHOLE_LOOP)
    return Workload(described, recurrence.count * sum(map(_flops, ops), ZERO), moved)


def plain_workload(reason: str, shapes: Shapes, tensors: Sequence[ir.Value] = ()) -> Workload:
    """That of a primitive or a check at the current location, which goes once through each of `tensors`."""
    moved = (sizes.product(shapes.of(x)) * element_bytes(x.type.element_type) for x in tensors)
    return Workload(_described([(mlir.current_location(), 1)], reason), ZERO, sum(moved, ZERO))
