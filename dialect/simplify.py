"""Rewrites on the `ss` dialect that make later stages' work cheaper."""

from __future__ import annotations

from torch_mlir import ir

from shapescript.dialect import mlir, ops
from shapescript.dialect.builder import Builder, Value
from shapescript.dialect.types import TensorType


def _extent(value: ir.Value) -> int:
    type_ = ops.from_mlir(value.type)
    return sum(size != 1 for size in type_.shape) if isinstance(type_, TensorType) else 0


def _is_root(value: ir.Value) -> bool:
    while (op := mlir.defined_by(value, "ss.rearrange", "ss.cast")) is not None:
        value = op.operands[0]
    op = mlir.defined_by(value, "ss.map")
    return op is not None and ops.text(op, "function") == "sqrt"


def simplify(module: ir.Module) -> None:
    """Turns division by a broadcast square root into one reciprocal and many multiplications.

    Only a root is safe: its reciprocal can neither overflow nor be subnormal.
    """
    g = Builder()
    for op in mlir.walk(module.operation):
        if op.name == "ss.map" and ops.text(op, "function") == "div" and _is_root(op.operands[1]):
            top, bottom = (Value(g, value, ops.from_mlir(value.type)) for value in op.operands)
            if _extent(bottom.ir) < _extent(op.result) and top.dtype is top.dtype.working:
                with ir.InsertionPoint(op), op.location:
                    op.operands[1] = (1.0 / bottom).ir
                op.attributes["function"] = ir.StringAttr.get("mul")
