"""Moves the widening of quantised weights into the contraction that reads them, so that only the narrow ones are read.

Other elementwise work stays outside a contraction, which would repeat it for each tile of rows. Here that costs less
than writing and reading the wide tensor would.

    %w = linalg.generic ins(%bytes, %scales) { sitofp, mulf }       %y = linalg.generic ins(%x, %bytes, %scales)
    %y = linalg.generic ins(%x, %w) { mulf, addf }             =>          attrs = {ss.prologue} { sitofp, mulf, mulf, addf }
"""

from __future__ import annotations

from collections.abc import Container

from torch_mlir import ir

from shapescript.dialect import mlir, sizes
from shapescript.lowering.fusion.elementwise import ElementwiseFuser, Site
from shapescript.lowering.linalg.generics import PROLOGUE, Generic
from shapescript.lowering.linalg.shapes import Shapes, element_bytes

_MOST_COST = 24


def fuse_prologues(module: ir.Module) -> None:
    shapes, chosen = Shapes(), dict[ir.Block, set[ir.Value]]()
    for op in (op for function in mlir.functions(module) for op in mlir.walk(function) if op.name == "linalg.generic"):
        if any(_is_narrow_integer(value) for value in op.operands) and _is_prologue(Generic(op, shapes)):
            chosen.setdefault(op.operation.block, set()).add(op.result)
            mlir.users(op.result)[0].attributes[PROLOGUE] = ir.UnitAttr.get()
    for block, values in chosen.items():
        _PrologueFuser(block, values).run()
        mlir.erase_dead_ops(block)


def _is_narrow_integer(tensor: ir.Value) -> bool:
    element = tensor.type.element_type
    return isinstance(element, ir.IntegerType) and 1 < element.width <= 16


def _is_prologue(op: Generic) -> bool:
    """Whether it reads fewer bytes than it gives, and gives them only to a contraction beside it, as the right operand."""
    users = mlir.users(op.result)
    if op.combiner or op.gathered or op.cost > _MOST_COST or [user.name for user in users] != ["linalg.generic"]:
        return False
    found = Generic(users[0], op.shapes).contraction if users[0].operation.block == op.op.operation.block else None
    if found is None or found.right.has_prologue or found.right.reads[0].tensor != op.result:
        return False

    def bytes_in(tensor: ir.Value) -> int:
        return sizes.estimate(sizes.product(op.shapes.of(tensor))) * element_bytes(tensor.type.element_type)

    return sum(bytes_in(value) for value, _ in op.inputs) < bytes_in(op.result)


class _PrologueFuser(ElementwiseFuser):
    def __init__(self, block: ir.Block, chosen: Container[ir.Value]) -> None:
        super().__init__(block)
        self.chosen = chosen

    def is_free_at(self, op: Generic, place: Site) -> bool:
        return op.result in self.chosen

    def is_worth_it(self, op: Generic, places: set[Site]) -> bool:
        return False
