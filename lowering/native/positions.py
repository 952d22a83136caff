"""Compares positions that rise evenly across the lanes with 32 bits in each lane, where i64 would take twice the registers.

a + lane < b    =>    lane < clamp(b - a)
"""

from __future__ import annotations

from torch_mlir import ir
from torch_mlir.dialects import arith

from shapescript.dialect import mlir
from shapescript.dialect.scalars import compare, op
from shapescript.lowering.native import code
from shapescript.lowering.native.code import Int

_REACH = 1 << 30


def _is_position(value: ir.Value) -> bool:
    """Whether it is made of indices, sizes and small numbers, and so is too small to wrap round from lane to lane."""
    if isinstance(value.type, ir.IndexType):
        return True
    if (number := mlir.constant_value(value)) is not None:
        return bool(abs(number) < _REACH)
    maker = mlir.defined_by(value, "arith.index_cast", "arith.addi", "arith.subi")
    return maker is not None and all(map(_is_position, maker.operands))


def compare_positions(comparison: ir.OpView, a: ir.Value, b: ir.Value, step: int, lanes: int) -> ir.Value | None:
    """`a` and `b` are the first lane's operands, and `a - b` grows by `step` in each next one. None if it cannot."""
    predicate = arith.CmpIPredicate(mlir.number(comparison, "predicate")).name
    if abs(step) * lanes >= _REACH or not all(map(_is_position, comparison.operands)):
        return None
    ramp = code.ramp(lanes, 32)
    offsets = op("arith.muli", ramp, mlir.constant(step, ramp.type))

    def against(predicate: str, bound: Int) -> ir.Value:
        gap = (bound - Int(a)).max(-_REACH).min(_REACH)
        return compare(predicate, offsets, code.splat(op("arith.trunci", gap.ir, to=code.integer(32)), lanes))

    if predicate == "ult":  # It asks whether a place is inside a size, which is the same in all lanes.
        return op("arith.andi", against("sge", Int(0)), against("slt", Int(b)))
    return None if predicate.startswith("u") else against(predicate, Int(b))
