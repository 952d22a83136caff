"""Lets a kernel write straight into the tensor that an update would copy its result into.

`expose_copies` runs before fusion, and gives each update a copy as its source. That copy joins a kernel like any other
op. `fuse_updates` then moves the update into the kernel, and makes the updated tensor the kernel's destination:

    %row = "kernel.fused"(%empty) ({             %new = "kernel.fused"(%cache) ({
      "kernel.yield"(%tanh) })             =>    ^bb0(%destination):
    %new = tensor.insert_slice %row into %cache    %all = tensor.insert_slice %tanh into %destination
                                                   "kernel.yield"(%all) })

A kernel that also reads the updated tensor is left alone, because one tile could overwrite what another reads.
"""

from __future__ import annotations

from collections.abc import Mapping

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.lowering.kernel.ops import kernels_in
from shapescript.lowering.linalg.generics import make_copy
from shapescript.lowering.linalg.shapes import Shapes, is_tensor, root_of


def expose_copies(module: ir.Module) -> None:
    """Gives each update a source of its own, by a copy that can fuse like any other op."""
    shapes = Shapes()
    for update in [op for op in mlir.walk(module.operation) if op.name == "tensor.insert_slice"]:
        views, source = list[ir.OpView](), update.operands[0]
        while (view := mlir.defined_by(source, "tensor.expand_shape")) is not None and _adds_only_units(shapes, view):
            views, source = [view, *views], view.operands[0]
        with ir.InsertionPoint(update), update.location:
            source = make_copy(shapes, source, shapes.of(source))
            for view in views:
                copy = view.operation.clone()
                copy.operands[0], source = source, copy.result
        update.operands[0] = source
    mlir.clean(module)


def _adds_only_units(shapes: Shapes, view: ir.OpView) -> bool:
    return [size for size in shapes.of(view.result) if size != 1] == list(shapes.of(view.operands[0]))


def fuse_updates(module: ir.Module) -> None:
    for kernel in kernels_in(module):
        shapes = Shapes()
        read = {root_of(value) for op in mlir.walk(kernel) for value in op.operands if is_tensor(value)}
        found = ((position, _only_reader(shapes, result)) for position, result in enumerate(kernel.results))
        updates = {position: x for position, x in found if x is not None and root_of(x.operands[1]) not in read}
        if updates and (last := _common_place(kernel, updates)) is not None:
            kernel.move_before(last)  # There its checks have been made, and nothing else still reads a target.
            for position, update in updates.items():
                _write_into(kernel, position, update)
    mlir.clean(module)


def _only_reader(shapes: Shapes, result: ir.Value) -> ir.OpView | None:
    """The update that takes a kernel's result as it is, but for axes of size 1."""
    value = result
    while len(users := mlir.users(value)) == 1 and users[0].name == "tensor.expand_shape":
        value = users[0].result
    if len(users) != 1 or users[0].name != "tensor.insert_slice" or users[0].operands[0] != value:
        return None
    is_beside = users[0].operation.block == mlir.owner(result).operation.block
    own, wanted = ([size for size in shapes.of(x) if size != 1] for x in (result, value))
    return users[0] if is_beside and own == wanted else None


def _common_place(kernel: ir.OpView, updates: Mapping[int, ir.OpView]) -> ir.OpView | None:
    """The last update, if nothing before it needs what the kernel will give."""
    last = next(x for x in updates.values() if not any(x.is_before_in_block(other) for other in updates.values()))
    given = [updates[i].result if i in updates else result for i, result in enumerate(kernel.results)]
    return last if all(mlir.comes_after(user, last) for value in given for user in mlir.users(value)) else None


def _write_into(kernel: ir.OpView, position: int, update: ir.OpView) -> None:
    """Moves an update, and the views that lead to it, into the kernel whose result it takes."""
    result, body, target = kernel.results[position], mlir.body(kernel), update.operands[1]
    moved, last = [update], mlir.terminator(body)
    while (view := mlir.defined_by(moved[0].operands[0], "tensor.expand_shape")) is not None:
        moved.insert(0, view)
    for op in moved:
        op.move_before(last)
    update.result.replace_all_uses_with(result)
    moved[0].operands[0], update.operands[1] = last.operands[position], body.arguments[position]
    last.operands[position] = update.result
    kernel.operands[len(kernel.operands) - len(kernel.results) + position] = target
    for value in (body.arguments[position], result):
        value.set_type(target.type)
