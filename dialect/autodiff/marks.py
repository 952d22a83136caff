"""Removes what only differentiation reads, once no more of it is to come.

%1 = ss.map detach %y                =>    every use of %2 is now one of %y
%2 = ss.map derivative %1, %x, %d
"""

from __future__ import annotations

from torch_mlir import ir

from shapescript.dialect import mlir, ops
from shapescript.dialect.autodiff.replay import POSTPONED, sink_postponed
from shapescript.dialect.builder import Builder
from shapescript.dialect.transforms.pruning import prune

HAS_PULLBACK = "ss.has_pullback"  # marks a function whose loops may stack residuals that nothing reads
IN_GRADIENT = "in_gradient"  # marks the ops that a `grad` has added, if the builder `is_for_nan_checks`


def erase_marks(module: ir.Module) -> None:
    for function in mlir.functions(module):
        g, is_postponed = Builder.resume(function), False
        for op in list(mlir.walk(function))[1:]:
            is_postponed |= POSTPONED in op.attributes
            if op.name == "ss.map" and mlir.text(op, "function") in ("detach", "derivative"):
                with ir.InsertionPoint(op), op.location:
                    op.result.replace_all_uses_with(g.conform(g.wrap(op.operands[0]), ops.from_mlir(op.result.type)).ir)
        if HAS_PULLBACK in function.attributes:
            del function.attributes[HAS_PULLBACK]
            prune(function)
        if is_postponed:
            sink_postponed(mlir.body(function))
