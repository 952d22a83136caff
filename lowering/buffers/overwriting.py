"""Finds what keeps an op from writing a buffer in place, and ways round it that cost less than a copy of the buffer.

The op can wait until the buffer has been read, or the parts that are still to be read can be copied.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.lowering.buffers.ownership import taken_operands
from shapescript.lowering.linalg import intrinsics
from shapescript.lowering.linalg.shapes import VIEWS, Shapes, root_of


class Use(NamedTuple):
    value: ir.Value
    user: ir.OpView
    position: int
    outer: ir.Operation  # the user, or the op around it that stands in the writer's block


def roots_taken(op: ir.OpView) -> list[ir.Value]:
    """The buffers that an op may take over. A branch does so through the ops in it."""
    inner = [each for block in mlir.blocks(op) for each in block.operations] if op.name == "scf.if" else []
    return [root_of(op.operands[i]) for i in taken_operands(op)] + [root for x in inner for root in roots_taken(x)]


def _late_uses(root: ir.Value, op: ir.OpView, through_views: bool) -> Iterator[Use]:
    """The uses of a buffer by `op` and after it. A view that is made there is a use, unless it is looked through."""
    pending = [root]
    for value in pending:
        for user, position in [(use.owner, use.operand_number) for use in value.uses]:
            outer = user.operation
            while outer.name != "func.func" and outer.block != op.operation.block:
                outer = mlir.parent(outer).operation
            is_late = outer.name != "func.func" and not outer.is_before_in_block(op)
            if user.name in VIEWS and (through_views or not is_late):
                pending.append(user.result)
            elif is_late and not (intrinsics.name_of(user) == "store" and position):  # A store's target is not read.
                yield Use(value, user, position, outer)


def parts_outliving(shapes: Shapes, root: ir.Value, op: ir.OpView) -> dict[ir.Value, list[Use]] | None:
    """The views of `root` that keep `op` from taking it over, with their uses. None if all of it may be needed."""
    parts: dict[ir.Value, list[Use]] = {}
    for use in _late_uses(root, op, through_views=False):
        if use.outer == op.operation and op.name == "scf.if":
            continue  # A branch sees to its own reads.
        if not shapes.is_whole(use.value):
            parts.setdefault(use.value, []).append(use)
        elif use.user.operation != op.operation or use.position not in taken_operands(op):
            return None
    return parts


def wait_for_readers(root: ir.Value, op: ir.OpView) -> None:
    """Moves `op`, and what follows from it, after the last op that reads `root`, if no reader or check needs it."""
    readers = {use.outer for use in _late_uses(root, op, through_views=True)} - {op.operation}
    if not readers or op.name in ("scf.for", "scf.if", "scf.yield"):
        return
    ops, moved, made = list(op.operation.block.operations), [op], set(op.results)
    for each in ops[ops.index(op) + 1 : -1]:
        if any(value in made for inner in mlir.walk(each) for value in inner.operands):
            if each.operation in readers or mlir.has_effects(each):
                return
            moved.append(each)
            made.update(each.results)
        readers.discard(each.operation)
        if not readers:
            for waiting in reversed(moved if intrinsics.name_of(each) != "store" else ()):
                waiting.move_after(each)
            return
