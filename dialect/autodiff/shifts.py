"""Finds a value that cancels out of all that is computed from it, as the maximum that a softmax subtracts does.

Its gradient is zero, so it need not be computed. Adding `c` to the value is followed through the ops that read it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch_mlir import ir

from shapescript.dialect import mlir, ops
from shapescript.dialect.autodiff.copies import followed
from shapescript.dialect.builder import Builder


class _Change(NamedTuple):
    """A tensor becomes `x + offset * c` or `x * exp(power * c)`. `axes` says where the axes of `c` are in it."""

    offset: int = 0
    power: int = 0
    axes: tuple[int | None, ...] = ()


def _of_map(function: str, changes: Sequence[_Change], constants: Sequence[float | None]) -> tuple[int, int] | None:
    a, b, sign = changes[0], changes[-1], -1 if function in ("sub", "div") else 1
    match function:
        case "convert":
            return a.offset, a.power
        case "add" | "sub" if a.power == b.power:
            return a.offset + sign * b.offset, a.power
        case "mul" | "div" if not a.offset and not b.offset:
            return 0, a.power + sign * b.power
        case "exp" if not a.power:
            return 0, a.offset
        case "log" if not a.offset:
            return a.power, 0
        case "where":
            for own, other in ((changes[1], constants[2]), (changes[2], constants[1])):
                if other == (0 if own.power else -math.inf):
                    return own.offset, own.power
    return None


def _after(op: ir.OpView, changes: Sequence[_Change]) -> _Change | None:
    """How an op's result changes, if that is known."""
    first, places = changes[0], {change.axes for change in changes if change.offset or change.power}
    if op.name in ("ss.cast", "ss.broadcast"):
        return first
    if op.name == "ss.map" and len(places) == 1:
        found = _of_map(mlir.text(op, "function"), changes, [Builder().wrap(x).constant for x in op.operands])
        return found and _Change(*found, *places)
    if op.name == "ss.rearrange":
        moves = {before: after for after, before in followed(op).items()}
    elif op.name == "ss.reduce" and mlir.text(op, "function") == "add" and not first.offset:
        moves = {i: i for i in range(ops.tensor_type(op.result).rank) if i not in mlir.numbers(op, "axes")}
    elif op.name == "ss.contract" and _Change() in changes and not any(change.offset for change in changes):
        first, side = (changes[1], "right") if first == _Change() else (first, "left")
        labels = enumerate(mlir.numbers(op, f"{side}_labels"))
        moves = {i: label for i, label in labels if label < ops.tensor_type(op.result).rank}
    else:
        return None
    axes = tuple(None if i is None else moves.get(i, -1) for i in first.axes)
    return None if -1 in axes else first._replace(axes=axes)


def cancels_out(value: ir.Value) -> bool:
    axes = tuple(None if size == 1 else i for i, size in enumerate(ops.tensor_type(value).shape))
    changes, block = {value: _Change(1, 0, axes)}, mlir.owner(value).operation.block
    for op in (inner for outer in block.operations for inner in mlir.walk(outer)):
        if any(x in changes for x in op.operands):
            if (change := _after(op, [changes.get(x, _Change()) for x in op.operands])) is None:
                return False
            if change.offset or change.power:
                changes[op.result] = change
    return True
