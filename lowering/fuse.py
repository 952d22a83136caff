"""Turns each group of ops into a kernel: an `scf.forall` over tiles, with every op emitted once on a tile."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch_mlir import ir
from torch_mlir.dialects import scf

from shapescript.dialect import mlir, scalars
from shapescript.dialect.sizes import ZERO, Size
from shapescript.lowering.budget import Budget
from shapescript.lowering.generics import Generic, loop_index, make_generic
from shapescript.lowering.grouping import Group, form_groups, source_dimension
from shapescript.lowering.shapes import VIEWS, Shapes, Window, reassociation, root_of, whole
from shapescript.lowering.tile_sizes import Arithmetic, choose_tiles, has_few_rows, may_have_large_weights


def fuse(module: ir.Module, budget: Budget) -> None:
    for function in mlir.functions(module):
        _fuse_block(mlir.body(function), budget)
    mlir.clean(module)


def _fuse_block(block: ir.Block, budget: Budget) -> None:
    shapes, ops = Shapes(), list(block.operations)
    for op in ops:
        if op.name in ("scf.for", "scf.if"):
            for inner in mlir.blocks(op):
                _fuse_block(inner, budget)
    # The last group goes first, so that each still finds the ops that it was formed from.
    for group in reversed(form_groups(shapes, ops, budget)):
        outputs = _outputs(group.ops)
        with ir.InsertionPoint.after(group.ops[-1].op), ir.Location.fused([op.op.location for op in group.ops]):
            results = _emit_plans(shapes, group, outputs, budget)
            for op, result in zip(outputs, results, strict=True):
                _redirect(op.result, result, {member.op.operation for member in group.ops})
        for op in reversed(group.ops):
            _erase_with_views(op.op)


def _readers(value: ir.Value) -> list[ir.OpView]:
    return [
        reader for user in mlir.users(value) for reader in (_readers(user.result) if user.name in VIEWS else [user])
    ]


def _outputs(ops: Sequence[Generic]) -> list[Generic]:
    members = {op.op.operation for op in ops}
    return [op for op in ops if any(reader.operation not in members for reader in _readers(op.result))]


def _redirect(old: ir.Value, new: ir.Value, members: set[ir.Operation]) -> None:
    """Gives `new` to the readers outside the group. Views that stand before it are made again after it."""
    for user, position in [(use.owner, use.operand_number) for use in old.uses]:
        if (
            user.name in VIEWS
            and user.operation.block == new.owner.operation.block
            and user.is_before_in_block(new.owner)
        ):
            copy = user.operation.clone()
            copy.operands[0] = new
            _redirect(user.result, copy.result, members)
        elif user.operation not in members:
            user.operands[position] = new


def _erase_with_views(op: ir.OpView) -> None:
    for user in mlir.users(op.result):
        _erase_with_views(user)
    op.erase()


def _emit_plans(shapes: Shapes, group: Group, outputs: Sequence[Generic], budget: Budget) -> Sequence[ir.Value]:
    """A kernel over rows leaves cores idle if there are few. Then the host takes a plan with a kernel a product."""
    if not may_have_large_weights(group):
        return emit_kernel(shapes, group, outputs, budget)
    branch = scf.IfOp(has_few_rows(shapes, group, budget), [op.result.type for op in outputs], has_else=True)
    branch.attributes["ss.plans"] = ir.StringAttr.get("few rows meet large weights")
    with ir.InsertionPoint(branch.then_block):
        made: dict[ir.Value, ir.Value] = {}
        for part in form_groups(shapes, [op.op for op in group.ops], budget, split_columns=True):
            leaving = _outputs(part.ops)
            with ir.Location.fused([op.op.location for op in part.ops]):
                made.update(
                    zip((op.result for op in leaving), emit_kernel(shapes, part, leaving, budget, made), strict=True)
                )
        scf.YieldOp([made[op.result] for op in outputs])
    with ir.InsertionPoint(branch.else_block):
        scf.YieldOp(emit_kernel(shapes, group, outputs, budget))
    return list(branch.results)


def _replaced(value: ir.Value, made: Mapping[ir.Value, ir.Value]) -> ir.Value:
    """`value`, or the same view of what now stands for its root."""
    if value in made or root_of(value) not in made:
        return made.get(value, value)
    source = _replaced(value.owner.operands[0], made)
    copy = value.owner.operation.clone()
    copy.operands[0] = source
    return copy.result


class _Tiler:
    """Emits ops on one tile. `origins` and `extents` are the tile's along each tile axis."""

    def __init__(
        self, shapes: Shapes, group: Group, origins: list[Size], extents: list[Size], made: Mapping[ir.Value, ir.Value]
    ) -> None:
        self.shapes, self.group, self.origins, self.extents, self.made = shapes, group, origins, extents, made
        self.tiles: dict[ir.Value, ir.Value] = {}

    def window(self, shape: Sequence[Size], axes: Mapping[int, int]) -> Window:
        """The tile's part of a tensor, whose dimension `d` lies along tile axis `axes[d]`."""
        starts = [self.origins[axes[d]] if d in axes else ZERO for d in range(len(shape))]
        return Window(
            starts, [self.extents[axes[d]] if d in axes else size for d, size in enumerate(shape)], [1] * len(shape)
        )

    def operand(self, value: ir.Value, axes: Mapping[int, int]) -> ir.Value:
        window = self.window(self.shapes.of(value), axes)
        if root_of(value) not in self.tiles:
            value = _replaced(value, self.made)
            return self.shapes.slice(value, window) if axes else value
        if value in self.tiles:
            return self.tiles[value]
        view = value.owner
        inner = {source: k for d, k in axes.items() if (source := source_dimension(self.shapes, view, d)) is not None}
        source = self.operand(view.operands[0], inner)
        if view.name != "tensor.extract_slice":
            return self.shapes.regrouped(view.name, source, reassociation(view), window.lengths)
        own = self.shapes.window_of(view)
        return self.shapes.slice(source, Window(own.starts, window.lengths, own.steps))

    def emit(self, op: Generic) -> None:
        axes = {loop: k for k, loop in enumerate(self.group.tiled_loops(op))}
        inputs = [
            (self.operand(value, {d: axes[loop] for d, loop in enumerate(map_) if loop in axes}), map_)
            for value, map_ in op.inputs
        ]
        origins = {loop: self.shapes.emit(self.origins[k]) for loop, k in axes.items() if loop in op.indexed_loops}

        def index(loop: int) -> ir.Value:
            return scalars.op("arith.addi", origins[loop], loop_index(loop)) if loop in origins else loop_index(loop)

        with op.op.location:
            extents = self.window(op.extents, axes).lengths
            self.tiles[op.result] = make_generic(
                self.shapes, extents, inputs, op.element, lambda *x: op.replay(x, index), op.rank, op.combiner
            )


def emit_kernel(
    shapes: Shapes,
    group: Group,
    outputs: Sequence[Generic],
    budget: Budget,
    made: Mapping[ir.Value, ir.Value] | None = None,
    into: tuple[ir.Value, Window] | None = None,
) -> list[ir.Value]:
    """Outputs go to new tensors, or the one output goes `into` a window of an old one."""
    tiles, do = choose_tiles(shapes, group, budget), Arithmetic(shapes)
    targets = [into] if into else [(shapes.empty(op.shape, op.element), whole(op.shape)) for op in outputs]
    counts = [shapes.emit(do.up(extent, tile.size)) for extent, tile in zip(group.extents, tiles, strict=True)] or [1]
    kernel = scf.ForallOp([0] * len(counts), counts, [1] * len(counts), [tensor for tensor, _ in targets])
    kernel.attributes["ss.reason"] = ir.StringAttr.get(group.reason)
    with ir.InsertionPoint(kernel.body):
        origins, extents = [], []
        for position, size, tile in zip(kernel.induction_variables, group.extents, tiles, strict=False):
            origins.append(shapes.symbol(position) * tile.size)
            # `ss.chain` marks a tile's extent, which the kernel reader takes apart again.
            extent = scalars.op(
                "arith.minsi",
                shapes.emit(tile.size),
                scalars.op("arith.subi", shapes.emit(size), shapes.emit(origins[-1])),
            )
            extent.owner.attributes["ss.chain"] = ir.IntegerAttr.get(ir.IndexType.get(), tile.chain)
            extents.append(shapes.symbol(extent))
        tiler = _Tiler(shapes, group, origins, extents, made or {})
        for op in group.ops:
            tiler.emit(op)
        last = kernel.terminator()
    for op, (_, outer), shared in zip(outputs, targets, kernel.inner_iter_args, strict=True):
        inner = tiler.window(op.shape, {loop: k for k, loop in enumerate(group.tiled_loops(op))})
        starts = [a + b * step for a, b, step in zip(outer.starts, inner.starts, outer.steps, strict=True)]
        with ir.InsertionPoint(last):
            insert = shapes.windowed(
                "tensor.parallel_insert_slice",
                [],
                [tiler.tiles[op.result], shared],
                Window(starts, inner.lengths, outer.steps),
            )
        last.block.append(insert)
    return list(kernel.results)
