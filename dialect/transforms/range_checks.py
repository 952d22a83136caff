"""Turns a claim about a tensor's least and greatest value into one op, which a GPU makes inside another kernel.

The front end spells such a check with two reductions, so that every other pass can take it as it is.

    %1 = ss.reduce min %x
    %2 = ss.reduce max %x                          =>    ss.range_check true, %x, 0.0, 1.0 {above = ">=", below = "<"}
    ss.claim (%1 >= 0.0 & %2 < 1.0) | %1 > %2

The claims of a comprehension are those of its first step that fails, as `Batcher.claim_at_first_failure` spells it.
They become range checks only all together, and go before the comprehension's work, whose kernel then makes them.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

from torch_mlir import ir

from shapescript.dialect import mlir, ops
from shapescript.dialect.builder import Builder
from shapescript.dialect.types import DType, ScalarType

_RELATIONS = {"ge": ">=", "gt": ">", "le": "<=", "lt": "<"}


class _Check(NamedTuple):
    claim: ir.OpView
    tensor: ir.Value
    sides: list[ir.OpView]  # the comparisons with the two bounds
    steps: tuple[ir.Value, ...]  # the step that it is made at, in each comprehension around it, the outermost first


def form_range_checks(module: ir.Module) -> None:
    for function in mlir.functions(module):
        g, value_checks = Builder.resume(function), mlir.body(function).arguments[0]
        groups: dict[object, list[_Check]] = {}
        for check in filter(None, (_read(op) for op in mlir.walk(function) if op.name == "ss.claim")):
            groups.setdefault(check.steps or check.claim, []).append(check)
        for group in groups.values():
            if not group[0].steps or len(group) == _claims_behind(group[0].steps[0]):
                with group[0].claim.location:
                    _replace(g, group, value_checks)
    mlir.clean(module)


def _before(value: ir.Value, *names: str) -> ir.Value:
    while (op := mlir.defined_by(value, *names)) is not None:
        value = op.operands[0]
    return value


def _reduced(extreme: ir.Value, step_axes: int) -> ir.Value | None:
    """The tensor that a least or greatest value is taken of, before it was widened."""
    if (op := mlir.defined_by(_before(extreme, "ss.map", "ss.rearrange", "ss.cast"), "ss.reduce")) is None:
        return None
    value: ir.Value = op.operands[0]
    if mlir.numbers(op, "axes") != list(range(step_axes, ops.tensor_type(value).rank)):
        return None
    while (op := mlir.defined_by(value, "ss.map", "ss.cast")) is not None:
        source, result = ops.from_mlir(op.operands[0].type).dtype, ops.tensor_type(value).dtype
        widens = source.is_float == result.is_float and source.bytes < result.bytes
        if op.name == "ss.map" and not (mlir.text(op, "function") == "convert" and widens):
            break
        value = op.operands[0]
    return value


def _read(claim: ir.OpView) -> _Check | None:
    if "found" not in json.loads(mlir.text(claim, "site")):
        return None
    (holds, _, _, *values), steps = claim.operands, list[ir.Value]()
    while True:
        either = ops.mapped(holds, "or")
        first = holds if either is None else either.operands[0]
        if (pick := mlir.defined_by(_before(first, "ss.rearrange"), "ss.gather")) is None:
            break
        holds = pick.operands[0]
        steps.append(pick.operands[1])
    if either is None or (both := ops.mapped(first, "and")) is None:
        return None
    sides = [mlir.owner(side) for side in both.operands]
    least, greatest = (_reduced(side.operands[0], len(steps)) for side in sides)
    varies = any(isinstance(x.type, ops.Tensor) for x in (*values, *(side.operands[1] for side in sides)))
    # A masked tensor is masked in one way for each extreme.
    return None if least is None or least != greatest or varies else _Check(claim, least, sides, tuple(steps))


def _claims_behind(step: ir.Value) -> int:
    """The number of claims among which this is the first step to fail."""

    def terms(value: ir.Value) -> int:
        both = ops.mapped(value, "and")
        return 1 if both is None else sum(map(terms, both.operands))

    choice = ops.mapped(_before(step, "ss.reduce"), "where")
    return 0 if choice is None else terms(choice.operands[0])


def _switch(g: Builder, group: Sequence[_Check], value_checks: ir.Value) -> ir.Value | bool:
    """Takes a group out of a branch on whether values are checked, so that a kernel outside can make it.

    Gives the condition on which it is then to be made.
    """
    claim = group[0].claim
    parent, block = mlir.parent(claim), claim.operation.block
    is_switched = parent.operation.name == "scf.if" and parent.operands[0] == value_checks
    if not is_switched or sum(map(mlir.has_effects, block.operations)) != len(group):
        return True
    for op in list(block.operations)[:-1]:
        op.move_before(parent)
    with ir.InsertionPoint(claim):
        return value_checks if block == mlir.body(parent) else g.where(g.wrap(value_checks), False, True).ir


def _put_off_work(checks: Sequence[ir.OpView]) -> None:
    """Moves behind the checks what stands before them and is not theirs to read, back to the last op with effects."""
    needed, before = set[ir.Value](), list(checks[0].operation.block.operations)
    for op in reversed(before[: before.index(checks[-1]) + 1]):
        if op in checks or not needed.isdisjoint(op.results):
            needed |= mlir.reads(op)
        elif mlir.has_effects(op):
            return
        else:
            op.move_after(checks[-1])


def _replace(g: Builder, group: Sequence[_Check], value_checks: ir.Value) -> None:
    is_on, made = _switch(g, group, value_checks), list[ir.OpView]()
    for claim, tensor, sides, steps in group:
        wide = DType.F64 if ops.tensor_type(tensor).dtype.is_float else DType.I64
        with ir.InsertionPoint(claim), claim.location:
            bounds = [g.conform(g.wrap(side.operands[1]), ScalarType(wide.kind)) for side in sides]
            above, below = (_RELATIONS[mlir.text(side, "function")] for side in sides)
            stepping = {"step_axes": len(steps), "joins": bool(made)} if steps else {}
            operands = [is_on, tensor, *bounds, *list(claim.operands)[3:]]
            made.append(
                g.create(
                    "ss.range_check", [], operands, site=mlir.text(claim, "site"), above=above, below=below, **stepping
                )
            )
        claim.erase()
    if group[0].steps:
        _put_off_work(made)
