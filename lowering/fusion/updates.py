"""Lets a kernel write straight into the tensor that its result would be copied into by an update."""

from __future__ import annotations

from collections.abc import Mapping

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.dialect.sizes import ONE, ZERO
from shapescript.lowering.linalg.generics import make_copy
from shapescript.lowering.linalg.shapes import Shapes, Window, is_tensor, root_of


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
    for kernel in [op for op in mlir.walk(module.operation) if op.name == "scf.forall"]:
        shapes = Shapes()
        read = {root_of(value) for op in mlir.walk(kernel) for value in op.operands if is_tensor(value)}
        found = ((position, _only_reader(shapes, result)) for position, result in enumerate(kernel.results))
        updates = {position: x for position, x in found if x is not None and root_of(x.operands[1]) not in read}
        if updates and (last := _common_place(kernel, updates)) is not None:
            kernel.move_before(last)  # There its checks have been made, and nothing else still reads a target.
            for position, update in updates.items():
                _write_into(shapes, kernel, position, update)
    mlir.clean(module)


def _only_reader(shapes: Shapes, result: ir.Value) -> ir.OpView | None:
    """The update that takes a kernel's result as it is, but for axes of size 1."""
    value = result
    while len(users := mlir.users(value)) == 1 and users[0].name == "tensor.expand_shape":
        value = users[0].result
    if len(users) != 1 or users[0].name != "tensor.insert_slice" or users[0].operands[0] != value:
        return None
    is_beside = users[0].operation.block == result.owner.operation.block
    own, wanted = ([size for size in shapes.of(x) if size != 1] for x in (result, value))
    return users[0] if is_beside and own == wanted else None


def _common_place(kernel: ir.OpView, updates: Mapping[int, ir.OpView]) -> ir.OpView | None:
    """The last update, if nothing before it needs what the kernel will give."""
    last = next(x for x in updates.values() if not any(x.is_before_in_block(other) for other in updates.values()))
    given = [updates[i].result if i in updates else result for i, result in enumerate(kernel.results)]
    return last if all(mlir.comes_after(user, last) for value in given for user in mlir.users(value)) else None


def _write_into(shapes: Shapes, kernel: ir.OpView, position: int, update: ir.OpView) -> None:
    source, target = list(update.operands)[:2]
    shared, last, outer = kernel.inner_iter_args[position], mlir.terminator(kernel.body), shapes.window_of(update)
    old = mlir.body(last).operations[position]
    tile = shapes.window_of(old)
    triples = zip(tile.starts, tile.lengths, shapes.of(kernel.results[position]), strict=True)
    parts = ((start, length) for start, length, size in triples if size != 1)
    inner = [(ZERO, ONE) if length == 1 else next(parts) for length in outer.lengths]
    starts = [first + start * step for first, (start, _), step in zip(outer.starts, inner, outer.steps, strict=True)]
    kernel.operands[len(kernel.operands) - len(kernel.results) + position] = target
    for value in (shared, kernel.results[position]):
        value.set_type(target.type)
    with ir.InsertionPoint(last), old.location:
        window = Window(starts, [length for _, length in inner], outer.steps)
        shapes.windowed("tensor.parallel_insert_slice", [], [old.operands[0], shared], window).move_before(old)
    old.erase()
    update.result.replace_all_uses_with(kernel.results[position])
    update.erase()
    while (view := mlir.defined_by(source, "tensor.expand_shape")) is not None:
        source = view.operands[0]
        view.erase()
