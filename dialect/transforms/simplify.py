"""Rewrites on the `ss` dialect that do the same arithmetic in a cheaper order.

A softmax that feeds a contraction is normalised after it, where there are fewer elements:

    %p = ss.map mul %exp, %inverse : f32[n m]      =>    %1 = ss.contract %exp, %v : f32[n d]
    %y = ss.contract %p, %v : f32[n d]                   %y = ss.map mul %1, %inverse : f32[n d]
"""

from __future__ import annotations

from torch_mlir import ir

from shapescript.dialect import mlir, ops, sizes
from shapescript.dialect.builder import Builder


def simplify(module: ir.Module) -> None:
    for function in mlir.functions(module):
        g = Builder.resume(function)
        for op in list(mlir.walk(function))[1:]:
            with ir.InsertionPoint(op), op.location:
                _scale_after_contraction(g, op)


def _scale_after_contraction(g: Builder, op: ir.OpView) -> None:
    """`(exp(x) * r) @ v` to `(exp(x) @ v) * r`: a softmax is normalised on the smaller tensor."""
    scaled = ops.mapped(op.operands[0], "mul") if op.name == "ss.contract" else None
    if scaled is None or ops.mapped(scaled.operands[0], "exp") is None or len(mlir.users(scaled.result)) > 1:
        return
    weights, scale = map(g.wrap, scaled.operands)
    inverse = ops.mapped(scale.ir, "div")
    total = None if inverse is None else mlir.defined_by(inverse.operands[1], "ss.reduce")
    if total is None or total.operands[0] != weights.ir:
        return
    labels, result = mlir.numbers(op, "left_labels"), ops.tensor_type(op.result)
    if all(label < result.rank or size == 1 for label, size in zip(labels, scale.shape, strict=True)):
        product = g.contract(
            weights, labels, g.wrap(op.operands[1]), mlir.numbers(op, "right_labels"), range(result.rank)
        )
        # Over an empty axis the total is 0, and the product must stay 0.
        is_empty = g.value(sizes.product(weights.shape[i] for i in mlir.numbers(total, "axes"))).equals(0)
        factor = g.where(is_empty, 0.0, scale).align(
            [label if label < result.rank else -1 for label in labels], result.rank
        )
        op.result.replace_all_uses_with(g.conform(product * factor, result).ir)
