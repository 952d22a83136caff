"""Runs a scan backwards, in place of flipping its operand and its result. Only a CPU's scan can do that.

%1 = ss.window %x, (i) -> (n - 1 - i)
%2 = ss.scan add %1                       =>    %3 = ss.scan add %x {reversed}
%3 = ss.window %2, (i) -> (n - 1 - i)
"""

from __future__ import annotations

from torch_mlir import ir

from shapescript.dialect import mlir, ops, sizes
from shapescript.dialect.builder import Builder, Value
from shapescript.dialect.lines import Line


def reverse_scans(module: ir.Module) -> None:
    for function in mlir.functions(module):
        for op in [op for op in mlir.walk(function) if op.name == "ss.window"]:
            scan = mlir.defined_by(_before_reshapes(op.operands[0]), "ss.scan")
            first = None if scan is None else mlir.defined_by(_before_reshapes(scan.operands[0]), "ss.window")
            if scan is not None and first is not None and _flips(first, scan) and _flips(op, scan):
                with ir.InsertionPoint(op), scan.location:
                    op.result.replace_all_uses_with(_reversed(Builder.resume(function), first, scan, op).ir)
        mlir.erase_dead_ops(mlir.body(function))


def _before_reshapes(value: ir.Value) -> ir.Value:
    while (op := mlir.defined_by(value, "ss.rearrange")) is not None:
        if (order := mlir.numbers(op, "order")) != sorted(order):
            break
        value = op.operands[0]
    return value


def _axis(window: ir.OpView, scan: ir.OpView) -> int | None:
    """The axis of a window's result that is the one that is scanned."""
    shape, wanted = ops.tensor_type(window.result).shape, ops.tensor_type(scan.result).shape
    return next((i for i in range(len(shape)) if (sizes.product(shape[:i]), shape[i]) == wanted[:2]), None)


def _flips(window: ir.OpView, scan: ir.OpView) -> bool:
    shape, axis = ops.tensor_type(window.result).shape, _axis(window, scan)
    flipped = [Line.along(i, size - 1, -1) if i == axis else Line.along(i) for i, size in enumerate(shape)]
    is_whole = ops.tensor_type(window.operands[0]).shape == shape and "reversed" not in scan.attributes
    return axis is not None and is_whole and ops.lines_of(window) == flipped


def _reversed(g: Builder, first: ir.OpView, scan: ir.OpView, last: ir.OpView) -> Value:
    def groups(window: ir.OpView) -> list[range]:
        axis = _axis(window, scan) or 0
        return [range(axis), range(axis, axis + 1), range(axis + 1, ops.tensor_type(window.result).rank)]

    flat, type_ = g.wrap(first.operands[0]).regroup(groups(first)), ops.tensor_type(last.result)
    totals = g.emit("ss.scan", flat.type, [flat], function=mlir.text(scan, "function"), reversed=True)
    return g.conform(totals.ungroup(groups(last), type_.shape), type_)
