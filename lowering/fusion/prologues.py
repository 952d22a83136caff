"""Moves the widening of quantised weights into the contraction that reads them, so that only the narrow ones are read.

Other elementwise work stays outside a contraction, which would repeat it for each tile of rows. Here that costs less
than writing and reading the wide tensor would.

    %w = linalg.generic ins(%bytes, %scales) { sitofp, mulf }       %y = linalg.generic ins(%x, %bytes, %scales)
    %y = linalg.generic ins(%x, %w) { mulf, addf }             =>          attrs = {ss.prologue} { sitofp, mulf, mulf, addf }
"""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence

from torch_mlir import ir

from shapescript.dialect import mlir, scalars, sizes
from shapescript.lowering.fusion.elementwise import ElementwiseFuser, Site
from shapescript.lowering.linalg.generics import PROLOGUE, Generic, Input, loop_index, make_generic
from shapescript.lowering.linalg.shapes import Shapes

_MOST_COST = 24


def fuse_prologues(module: ir.Module) -> None:
    shapes, chosen = Shapes(), dict[ir.Block, set[ir.Value]]()
    generics = [op for function in mlir.functions(module) for op in mlir.walk(function) if op.name == "linalg.generic"]
    for op in (_split_as_its_view(Generic(x, shapes)) for x in generics if any(map(_is_narrow_integer, x.operands))):
        if _is_prologue(Generic(op, shapes)):
            chosen.setdefault(op.operation.block, set()).add(op.result)
            mlir.users(op.result)[0].attributes[PROLOGUE] = ir.UnitAttr.get()
    for block, values in chosen.items():
        _PrologueFuser(block, values).run()
        mlir.erase_dead_ops(block)


def _is_narrow_integer(tensor: ir.Value) -> bool:
    element = tensor.type.element_type
    return isinstance(element, ir.IntegerType) and 1 < element.width <= 16


def _split_as_its_view(op: Generic) -> ir.OpView:
    """If an op is only read with its axes split, as by a product with all the heads, gives one that makes it so."""
    views, shapes = [op.op], op.shapes
    while [user.name for user in mlir.users(views[-1].result)] in (["tensor.expand_shape"], ["tensor.collapse_shape"]):
        views.append(mlir.users(views[-1].result)[0])
    shape, groups = shapes.of(views[-1].result), list[range]()
    for size in op.shape:
        start = groups[-1].stop if groups else 0
        ends = (end for end in range(start + 1, len(shape) + 1) if sizes.product(shape[start:end]) == size)
        groups.append(range(start, next(ends, start)))
    if len(views) == 1 or op.combiner or op.gathered or not groups or not all(groups) or groups[-1].stop != len(shape):
        return op.op

    def split(tensor: ir.Value, loops: Sequence[int]) -> Input:
        own = tuple(part for loop in loops for part in groups[loop])
        if len(own) == len(loops):
            return tensor, own
        runs = [[own.index(part) for part in groups[loop]] for loop in loops]
        return shapes.regrouped("tensor.expand_shape", tensor, runs, [shape[part] for part in own]), own

    def index(loop: int) -> ir.Value:
        def then(outer: ir.Value, part: int) -> ir.Value:
            return scalars.op("arith.addi", scalars.op("arith.muli", outer, extents[part]), loop_index(part))

        return functools.reduce(then, groups[loop][1:], loop_index(groups[loop][0]))

    with ir.InsertionPoint(views[-1]), op.op.location:
        extents, inputs = list(map(shapes.emit, shape)), [split(*each) for each in op.inputs]
        result = make_generic(shapes, shape, inputs, op.element, lambda *elements: op.replay(elements, index))
    views[-1].result.replace_all_uses_with(result)
    for each in reversed(views):
        each.erase()
    return mlir.owner(result)


def _is_prologue(op: Generic) -> bool:
    """Whether it reads fewer bytes than it gives, and gives them only to a contraction beside it, as the right operand."""
    users = mlir.users(op.result)
    if op.combiner or op.gathered or op.cost > _MOST_COST or [user.name for user in users] != ["linalg.generic"]:
        return False
    found = Generic(users[0], op.shapes).contraction if users[0].operation.block == op.op.operation.block else None
    if found is None or found.right.has_prologue or found.right.reads[0].tensor != op.result:
        return False
    bytes_in = op.shapes.estimated_bytes
    return sum(bytes_in(value) for value, _ in op.inputs) < bytes_in(op.result)


class _PrologueFuser(ElementwiseFuser):
    def __init__(self, block: ir.Block, chosen: Container[ir.Value]) -> None:
        super().__init__(block)
        self.chosen = chosen

    def is_free_at(self, op: Generic, place: Site) -> bool:
        return op.result in self.chosen

    def is_worth_it(self, op: Generic, places: set[Site]) -> bool:
        return False
