"""The other ways to group ops: the rules of the plans for few rows, and what saves a GPU a launch."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace

from torch_mlir import ir

from shapescript.dialect import mlir, sizes
from shapescript.dialect.sizes import Size, estimate
from shapescript.lowering.fusion.budget import Budget
from shapescript.lowering.fusion.elementwise import ElementwiseFuser, Site
from shapescript.lowering.fusion.grouping import Group, readers, why_not
from shapescript.lowering.linalg.generics import Generic
from shapescript.lowering.linalg.shapes import root_of

_SHORT = 256  # elements that one worker gets through in no time
_MANY_ROWS = 1024  # more than any GPU has multiprocessors
_SIDE_BY_SIDE = 64
_MOST_READERS, _MOST_COST = 3, 48


def _is_short(size: Size) -> bool:
    return size.literal is not None and size.literal <= _SHORT


def why_not_on_gpu(group: Group, budget: Budget, has_sums: bool) -> str | None:
    last = group.ops[-1]
    is_copy = not last.body and not last.combiner
    if is_copy and group.may_have_large_weights and any(x.name == "tensor.insert_slice" for x in readers(last.result)):
        return "a copy can write straight into an updated tensor only outside a choice of plans"
    # The worker that finishes a reduction to one value can go on with it.
    long = [op for op in group.ops if not _is_short(sizes.product(op.extents))]
    return None if len(long) == 1 and long[0].combiner and not long[0].rank else why_not(group, budget, has_sums)


def why_not_by_columns(group: Group, budget: Budget, has_sums: bool) -> str | None:
    if group.axes and any(op.contraction and not group.shares_columns(op) for op in group.ops):
        return "this plan shares a product's columns among the cores"
    return why_not(group, budget, has_sums)


def why_not_by_rows_and_columns(group: Group, budget: Budget, has_sums: bool) -> str | None:
    if group.axes and replace(group, counts_left=True).weights != 0:
        return "this plan shares a product's rows and columns among the cores"
    return why_not_by_columns(group, budget, has_sums)


def why_not_with_prologue(group: Group, budget: Budget, has_sums: bool) -> str | None:
    """Every tile of columns may repeat what comes before a product, but what follows it has only those columns."""
    widths: dict[ir.Value, Size] = {}  # of the products and of what follows them
    for op in group.ops:
        read, own = (
            {widths[root_of(v)] for v, _ in op.inputs if root_of(v) in widths},
            group.unshared_volume(op, range(op.rank)),
        )
        if read and (op.combiner or read != {own}):
            return "this plan shares a product's columns among the cores"
        widths |= {op.result: own} if read or op.contraction else {}
    if group.axes and group.weights != 0:
        return None
    return why_not_by_columns(group, budget, has_sums)


def why_not_in_passes(group: Group, budget: Budget, has_sums: bool) -> str | None:
    """Workers can share a kernel's tiles and one reduction, but not a row that they must all wait for."""
    if not all(_is_short(group.unshared_volume(op, range(op.rank))) for op in group.ops):
        return "this plan shares each row among the workers"
    if sum(not _is_short(group.unshared_volume(op, range(len(op.extents)))) for op in group.ops) > 1:
        return "this plan has a kernel for each pass over a row"
    return why_not(group, budget, has_sums)


def row_length(group: Group, long: int) -> Size | None:
    """The elements in a row of a group, if its rows may be few and long, and workers cannot share one as it is."""
    if not group.axes or any(op.contraction for op in group.ops):
        return None
    lengths = [group.unshared_volume(op, range(len(op.extents))) for op in group.ops]
    length, rows, tile = max(lengths, key=estimate), sizes.product(group.extents), rows_in_a_tile(group)
    if (rows.literal or 0) >= _MANY_ROWS * tile or (length.literal is not None and length.literal * tile < long):
        return None
    is_one_pass = sum(not _is_short(size) for size in lengths) == 1
    return (
        None
        if is_one_pass and all(_is_short(group.unshared_volume(op, range(op.rank))) for op in group.ops)
        else length
    )


def rows_in_a_tile(group: Group) -> int:
    """A reduction down columns takes many side by side, as they lie in memory."""
    widest = [(op, map_) for op in group.ops if op.combiner for _, map_ in op.inputs if len(map_) == len(op.extents)]
    return _SIDE_BY_SIDE if any(map_[-1] in group.shared_loops(op) for op, map_ in widest) else 1


class _Recomputer(ElementwiseFuser):
    def __init__(self, block: ir.Block, chosen: Container[ir.Value]) -> None:
        super().__init__(block)
        self.chosen = chosen

    def is_worth_it(self, op: Generic, places: set[Site]) -> bool:
        fits = all((len(map_) == len(root.extents) or not op.inputs) and not root.contraction for root, map_ in places)
        return op.result in self.chosen and fits


def _is_made_from_positions(op: Generic) -> bool:
    is_index = isinstance(op.element, ir.IntegerType) and not op.inputs
    return is_index and all(Generic(user, op.shapes).gathered for user in mlir.users(op.result))


def _only_passes_on(op: Generic) -> bool:
    is_one_tensor = sum(len(map_) == op.rank for _, map_ in op.inputs) == 1
    return is_one_tensor and 1 < len(mlir.users(op.result)) <= _MOST_READERS


def recompute_in_readers(block: ir.Block, groups: Sequence[Group]) -> bool:
    """An elementwise kernel that reads one tensor saves its readers no traffic, so they do its work. Says if any did.

    They also compute indices that are made from positions alone, which a block does once for each of its rows or columns.
    """
    chosen = {
        op.result
        for group in groups
        for op in group.ops
        if not op.combiner and not op.gathered and op.cost <= _MOST_COST
        if all(user.name == "linalg.generic" and user.operation.block == block for user in mlir.users(op.result))
        if _is_made_from_positions(op) or (len(group.ops) == 1 and _only_passes_on(op))
    }
    if chosen:
        _Recomputer(block, chosen).run()
        mlir.erase_dead_ops(block)
    return bool(chosen)


def join_siblings(groups: Sequence[Group]) -> list[Group]:
    """Elementwise ops of one shape that read the same tensor share a kernel, as the parts of a `split` do."""
    joined: list[Group] = []
    for group in groups:
        op, last = group.ops[0], joined[-1] if joined else None
        if (
            last is not None
            and len(group.ops) == 1
            and all(not x.combiner and x.shape == op.shape for x in (op, *last.ops))
            and all(set(axis.values()) == {loop} for loop, axis in enumerate(last.axes))
            and len(last.axes) == op.rank
            and {root_of(v) for v, _ in op.inputs} & {root_of(v) for x in last.ops for v, _ in x.inputs}
            and last.ops[-1].op.is_before_in_block(op.op)
            and all(mlir.comes_after(reader, op.op) for x in last.ops for reader in readers(x.result))
        ):
            axes = [axis | {op: loop} for loop, axis in enumerate(last.axes)]
            joined[-1] = replace(group, ops=[*last.ops, op], axes=axes)
        else:
            joined.append(group)
    return joined
