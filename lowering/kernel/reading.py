"""Reads a `kernel.fused` op. Both targets schedule a kernel, and generate its code, from this one description."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch_mlir import ir

from shapescript.dialect import mlir, sizes
from shapescript.dialect.attributes import from_attribute
from shapescript.dialect.sizes import ZERO, Size
from shapescript.lowering.kernel import ops
from shapescript.lowering.kernel.axes import FusedOps, work
from shapescript.lowering.kernel.masked_loops import MaskedLoop, prove_masked
from shapescript.lowering.linalg.generics import Generic
from shapescript.lowering.linalg.shapes import Shapes, Window, root_of


class Output(NamedTuple):
    """Where a generic's result goes: to one of the kernel's results, or only to a window of that."""

    result: ir.Value
    window: Window | None


@dataclass(eq=False)
class Kernel(FusedOps):
    op: ir.OpView
    shapes: Shapes
    sizes: list[Size]  # the size operands
    outputs: dict[Generic, Output]
    masked: MaskedLoop | None = None

    @property
    def schedule(self) -> dict[str, Any]:
        return dict(from_attribute(self.op.attributes[ops.SCHEDULE]))

    @property
    def has_few_rows(self) -> bool:
        return ops.FEW_ROWS in self.op.attributes

    @property
    def triangle(self) -> list[int]:
        return ops.loops_of(self.op, ops.TRIANGLE) if ops.TRIANGLE in self.op.attributes else []

    @property
    def work(self) -> Size:
        """Estimates the running time of all tiles together, in units of one multiply-add."""
        return sum((work(op) + _loading_time(op) for op in self.ops), ZERO)


def _loading_time(op: Generic) -> Size:
    """A contraction with few rows spends its time on reading its right operand."""
    return sizes.product(op.extents[loop] for loop in op.contraction.right.loops) * 4 if op.contraction else ZERO


def read_kernel(op: ir.OpView, shapes: Shapes | None = None) -> Kernel:
    """Without `shapes`, the run-time sizes are named `s0`, `s1` and so on, starting with the kernel's size operands."""
    shapes, body = shapes or Shapes(), mlir.body(op)
    operands = [shapes.read(value) for value in ops.size_operands(op)]
    generics = [Generic(inner, shapes) for inner in body.operations if inner.name == "linalg.generic"]
    loops = zip(*(ops.loops_of(generic.op) for generic in generics), strict=True)
    axes = [dict(zip(generics, axis, strict=True)) for axis in loops]
    producers, outputs = {generic.result: generic for generic in generics}, dict[Generic, Output]()
    for value, result in zip(mlir.terminator(body).operands, op.results, strict=True):
        write = mlir.defined_by(value, "tensor.insert_slice", ops.PARTIALS)
        window = None if write is None or write.name == ops.PARTIALS else shapes.window_of(write)
        outputs[producers[root_of(value if write is None else write.operands[0])]] = Output(result, window)
    kernel = Kernel(generics, axes, op, shapes, operands, outputs)
    if ops.MASKED in op.attributes:
        masked = {x: ops.loops_of(x.op, ops.MASKED_LOOP)[0] for x in generics if ops.MASKED_LOOP in x.op.attributes}
        kernel.masked = prove_masked(kernel, masked, from_attribute(op.attributes[ops.MASKED]) == "start")
    return kernel
