"""Turns a claim about a tensor's least and greatest value into one op, which a GPU makes inside another kernel.

The front end spells such a check with two reductions, so that every other pass can take it as it is.

    %1 = ss.reduce min %x
    %2 = ss.reduce max %x                          =>    ss.range_check true, %x, 0.0, 1.0 {above = ">=", below = "<"}
    ss.claim (%1 >= 0.0 & %2 < 1.0) | %1 > %2
"""

from __future__ import annotations

import json

from torch_mlir import ir

from shapescript.dialect import mlir, ops
from shapescript.dialect.builder import Builder
from shapescript.dialect.types import DType, ScalarType

_RELATIONS = {"ge": ">=", "gt": ">", "le": "<=", "lt": "<"}


def form_range_checks(module: ir.Module) -> None:
    for function in mlir.functions(module):
        g, value_checks = Builder.resume(function), mlir.body(function).arguments[0]
        for claim in [op for op in mlir.walk(function) if op.name == "ss.claim"]:
            if "found" in json.loads(mlir.text(claim, "site")):
                with claim.location:
                    _replace(g, claim, value_checks)
    mlir.clean(module)


def _reduced(extreme: ir.Value) -> ir.Value | None:
    """The tensor that a least or greatest value is taken of, before it was widened."""
    while (op := mlir.defined_by(extreme, "ss.map", "ss.rearrange", "ss.cast")) is not None:
        extreme = op.operands[0]
    if (op := mlir.defined_by(extreme, "ss.reduce")) is None:
        return None
    value: ir.Value = op.operands[0]
    while (op := mlir.defined_by(value, "ss.map", "ss.cast")) is not None:
        source, result = ops.from_mlir(op.operands[0].type).dtype, ops.tensor_type(value).dtype
        widens = source.is_float == result.is_float and source.bytes < result.bytes
        if op.name == "ss.map" and not (mlir.text(op, "function") == "convert" and widens):
            break
        value = op.operands[0]
    return value


def _replace(g: Builder, claim: ir.OpView, value_checks: ir.Value) -> None:
    holds, least, greatest, *values = claim.operands
    tensor, parent = _reduced(least), mlir.parent(claim)
    if tensor is None or tensor != _reduced(greatest):  # It is masked, in one way for each.
        return
    is_optional = parent.operation.name == "scf.if" and parent.operands[0] == value_checks
    if is_optional:  # The branch holds nothing else, and a kernel outside it is to make the check.
        for op in list(claim.operation.block.operations)[:-1]:
            op.move_before(parent)
    above, below = (mlir.owner(side) for side in mlir.owner(mlir.owner(holds).operands[0]).operands)
    wide = DType.F64 if ops.tensor_type(tensor).dtype.is_float else DType.I64
    with ir.InsertionPoint(claim):
        bounds = [g.conform(g.wrap(side.operands[1]), ScalarType(wide.kind)) for side in (above, below)]
        g.create(
            "ss.range_check",
            [],
            [value_checks if is_optional else True, tensor, *bounds, *values],
            site=mlir.text(claim, "site"),
            above=_RELATIONS[mlir.text(above, "function")],
            below=_RELATIONS[mlir.text(below, "function")],
        )
    claim.erase()
