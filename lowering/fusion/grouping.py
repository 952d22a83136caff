"""Decides which ops share a kernel, from their indexing maps alone.

A group has tile axes: for each, one parallel loop of every op, such that a tile of an op needs only
the same tile of the ops before it. An op joins the groups that it reads from if some axis survives
and the tile still fits. A group whose result is read in any other way is closed, so groups never
depend on each other in a circle.

A chain is an outer product, the elementwise ops after it, and the reductions that sum those away. Its
large values are far larger than all else, so keeping it in one kernel comes before any other fusion.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch_mlir import ir

from shapescript.dialect import mlir, outer, sizes
from shapescript.dialect.sizes import Size, estimate
from shapescript.lowering.fusion.budget import Budget
from shapescript.lowering.kernel.axes import FusedOps, SharedAxis, source_dimension, work
from shapescript.lowering.linalg import intrinsics
from shapescript.lowering.linalg.generics import Generic
from shapescript.lowering.linalg.shapes import VIEWS, Shapes, element_bytes, is_tensor, root_of
from shapescript.lowering.locations import source_lines

LARGE_WEIGHTS = 1 << 17  # elements
_FEW_TILES, _MUCH_WORK = 8, 1 << 22


@dataclass(eq=False)
class Group(FusedOps):
    """The ops that are to make one kernel."""

    reason: str = "its results leave the block"  # why it grew no further
    counts_left: bool = False  # whether a left factor can be a weight, as that of a convolution is with channels first

    @cached_property
    def work(self) -> int:
        return sum(estimate(work(op)) for op in self.ops)

    @cached_property
    def chain(self) -> dict[Generic, Generic]:
        """Each outer product, and each op that reads its result or an elementwise function of that, with the product."""
        found: dict[Generic, Generic] = {}
        large: dict[ir.Value, Generic] = {}
        for op in self.ops:
            roots = [root_of(value) for value, _ in op.inputs] if large else []
            source = next((large[root] for root in roots if root in large), None)
            if source or _is_outer(op):
                found[op] = source or op
                if not (source and op.combiner):
                    large[op.result] = found[op]
        return found

    @cached_property
    def large(self) -> set[ir.Value]:
        """The results of the chain's ops, less those that sum it away."""
        return {op.result for op, product in self.chain.items() if op is product or not op.combiner}

    @property
    def outputs(self) -> list[Generic]:
        """The ops that are read outside the group."""
        members = {op.op.operation for op in self.ops}
        return [op for op in self.ops if any(reader.operation not in members for reader in readers(op.result))]

    @property
    def weights(self) -> Size:
        """The elements that every tile of rows reads or writes in full."""
        total = self.partial_elements
        for op in self.ops:
            # Where the rows grow with the columns, they are never few beside them.
            if op in self.chain and outer.grow_together(*self.chain[op].shape[-2:]):
                continue
            for factor in (op.contraction.right, op.contraction.left)[: 1 + self.counts_left] if op.contraction else ():
                if not factor.loops & set(self.shared_loops(op)):
                    total += sizes.product(op.extents[loop] for loop in factor.loops)
        return total

    @property
    def may_have_large_weights(self) -> bool:
        return bool(self.axes) and estimate(self.weights) > LARGE_WEIGHTS


def _is_outer(op: Generic) -> bool:
    if not op.contraction or op.rank - 2 in op.contraction.right.loops:
        return False
    batch = sizes.product(
        op.extents[loop] for loop in op.contraction.left.loops & op.contraction.right.loops if loop < op.rank
    )
    return outer.is_outer(batch, op.shape[-2], op.shape[-1], sizes.product(op.extents[op.rank :]))


def _root_dimension(shapes: Shapes, value: ir.Value, dimension: int) -> int | None:
    found: int | None = dimension
    while found is not None and (view := mlir.defined_by(value, *VIEWS)) is not None:
        found, value = source_dimension(shapes, view, found), view.operands[0]
    return found


def _joined(shapes: Shapes, group: Group, into: Group, op: Generic) -> Group:
    """`into`, which ends in `op`, with `group` before it, and only the axes that both can keep."""
    producers = {member.result: member for member in group.ops}
    reads = [(producers[root_of(value)], value, map_) for value, map_ in op.inputs if root_of(value) in producers]

    def agree(theirs: SharedAxis, loop: int) -> bool:
        return all(
            loop in map_ and _root_dimension(shapes, value, map_.index(loop)) == theirs[p] for p, value, map_ in reads
        )

    axes = [theirs | ours for theirs in group.axes for ours in into.axes if agree(theirs, ours[op])]
    joined = Group(group.ops + into.ops, axes)
    joined.work = group.work + into.work  # Counting anew would take time with the square of a chain's length.
    return joined


def _holds_a_batch(group: Group, op: Generic) -> bool:
    """Whether a tile has all of a loop along which both factors of a product change, such as attention's heads."""
    batch = op.contraction.left.loops & op.contraction.right.loops if op.contraction else set()
    return any(loop < op.rank and loop not in group.shared_loops(op) for loop in batch)


def _why_not_in_chain(group: Group) -> str | None:
    """A kernel that is cut in two, now or by its other plan, would put an outer product's result in memory."""
    products = set(group.chain.values())
    if any(not set(range(op.rank - 1)) <= set(group.shared_loops(op)) for op in products):
        return "a tile would hold more than a few rows of an outer product"
    if products and any(op.contraction and op not in group.chain for op in group.ops) and group.may_have_large_weights:
        return "an outer product would share its kernel with large weights"
    return None


def readers(value: ir.Value) -> list[ir.OpView]:
    """The ops that read a tensor, or a view of it."""
    return [reader for user in mlir.users(value) for reader in (readers(user.result) if user.name in VIEWS else [user])]


def _is_reduction(op: ir.OpView) -> bool:
    return bool(op.result.type.rank < len(ir.ArrayAttr(op.attributes["iterator_types"])))


def _rest_of_chain(op: Generic) -> list[ir.OpView]:
    """The later ops that read one of a chain's large values, from this one on."""
    found: dict[ir.Operation, ir.OpView] = {}
    pending = [op.op]
    while pending:
        for reader in readers(pending.pop().result):
            is_near = reader.name == "linalg.generic" and reader.operation.block == op.op.operation.block
            if is_near and reader.operation not in found:
                found[reader.operation] = reader
                pending += [reader] * (not _is_reduction(reader))
    return list(found.values())


def _why_not_beside_chain(group: Group, into: Group, op: Generic) -> str | None:
    """What is wrong with putting `group` in the kernel of a chain that `op` is in, or reads from."""
    if not into.chain:
        return None
    members = {member.op.operation for member in (*group.ops, op)}
    if group.large:
        has_ended = all(reader.operation in members - {op.op.operation} for x in group.large for reader in readers(x))
        return "two chains would share a kernel, which can skip the masked part of only one loop" if has_ended else None
    # An op that needs all of one of the group's results would end the kernel in the middle of the chain.
    rest = _rest_of_chain(op) if op.result in into.large else []
    for member in (member for member in group.ops if rest and member.shape != op.shape):
        for reader in (x for x in readers(member.result) if x.operation not in members):
            if reader.operation.block == op.op.operation.block and not all(x.is_before_in_block(reader) for x in rest):
                return "its result is read again before an outer product has been summed"
    return None


def why_not(group: Group, budget: Budget, has_sums: bool) -> str | None:
    """What is wrong with a kernel of these ops, if anything."""
    if not group.axes:
        fits_one_core = (
            all(size.literal is not None for op in group.ops for size in op.extents) and group.work < _MUCH_WORK >> 4
        )
        return None if fits_one_core and not has_sums else "they have no parallel axis in common"
    if group.sums and (group.weights.literal or 0) > LARGE_WEIGHTS:
        return "partial results would not pay beside weights this large"
    if reason := _why_not_in_chain(group):
        return reason
    unit = 0
    for op in (op for op in group.ops if op not in group.sums):
        kept = [size for loop, size in enumerate(op.shape) if loop not in group.shared_loops(op)]
        if op.rank > 1 and 0 not in group.shared_loops(op) and estimate(op.shape[0]) > 16:
            return "a tile would be a strip of columns"
        if any(size.literal is None for loop, size in enumerate(op.shape[:-1]) if loop not in group.shared_loops(op)):
            return "a tile would hold an unknown number of rows"
        if _holds_a_batch(group, op) and group.may_have_large_weights:
            return "a tile with enough rows for the weights would hold a whole batch of products"
        if op not in group.chain:  # However long its rows are, a tile of them is better than all of them in memory.
            unit += math.prod(map(estimate, kept)) * element_bytes(op.element)
    if unit > budget.unit_bytes:
        return "the tile would not fit"
    tiles = sizes.product(group.extents).literal
    if tiles is not None and tiles < _FEW_TILES and group.work > _MUCH_WORK:
        return "too few tiles would be left to keep the cores busy"
    return None


FusionRule = Callable[[Group, Budget, bool], str | None]  # as `why_not`


def _describe_reader(op: ir.OpView) -> str:
    name = op.operation.name
    names = {"func.return": "its result is returned", "tensor.insert_slice": "an update reads its result"}
    if intrinsic := intrinsics.name_of(op):
        return f"`{intrinsic}` needs all of its result"
    return names.get(name, "a loop, a branch or a split reduction needs all of its result")


def form_groups(
    shapes: Shapes,
    ops: Sequence[ir.OpView],
    budget: Budget,
    rule: FusionRule = why_not,
    sums: Container[ir.Value] = (),
) -> list[Group]:
    """Groups the generics among `ops`. The groups come in an order in which they can run.

    The ops that give `sums` join a group by their reduced loops, or else are in none.
    """
    groups: list[Group] = []
    open_: dict[ir.Value, Group] = {}
    position: dict[Generic, int] = {}

    def close(group: Group | None, reason: str) -> None:
        if group:
            group.reason = reason
            for member in group.ops:
                del open_[member.result]

    for op in ops:
        if op.name != "linalg.generic":
            for inner in mlir.walk(op) if op.name not in VIEWS else ():
                for value in filter(is_tensor, inner.operands):
                    close(open_.get(root_of(value)), _describe_reader(op))
            continue
        generic = Generic(op, shapes)
        position[generic] = len(position)
        for value in generic.gathered:
            close(open_.get(root_of(value)), "its result is read at computed places")
        for root in (root_of(value) for value, _ in generic.inputs):
            close(open_.get(root) if root in sums else None, "its partial results are combined next")
        is_sum = generic.result in sums
        loops = range(generic.rank, len(generic.extents)) if is_sum else range(generic.rank)
        current = Group([generic], [{generic: loop} for loop in loops])
        candidates = dict.fromkeys(open_[root] for value, _ in generic.inputs if (root := root_of(value)) in open_)
        roots = {root_of(value) for value, _ in generic.inputs}
        for group in sorted(candidates, key=lambda g: (roots.isdisjoint(g.large), -g.work)):
            joined, has_sums = _joined(shapes, group, current, generic), bool(group.sums or current.sums)
            if reason := _why_not_beside_chain(group, current, generic) or rule(joined, budget, has_sums):
                close(group, f"with the op at {', '.join(source_lines(op.location))}, {reason}")
            else:
                groups.remove(group)
                current = joined
        if is_sum and len(current.ops) == 1:
            continue
        current.ops.sort(key=position.__getitem__)
        groups.append(current)
        open_ |= {member.result: current for member in current.ops}
    return groups
