"""Shares a tile's long reduction among several programs, as split-K does for a product.

Each program reduces a part of the loop, and leaves its result in the runtime's exchange memory. The one that
arrives last combines all of them, in an order that does not depend on which it is, and finishes the tile. Where that
would be too much for one program to read, the last of each group combines that group first.

An online softmax is shared too. Each program leaves its own maximum beside its sums, by which those are rescaled.
"""

from __future__ import annotations

from collections.abc import Sequence

from shapescript.dialect import sizes
from shapescript.dialect.sizes import Size
from shapescript.lowering.cuda.blocks import Blocks, Kind, Use, elements
from shapescript.lowering.host.protocols import Host
from shapescript.lowering.linalg.shapes import element_bytes
from shapescript.lowering.native.code import Int
from shapescript.runtime.abi import COUNTER_BYTES, EXCHANGE_BYTES

_LEAST_STEPS = 4  # A loop of no more is not worth sharing.
_COMBINED_BYTES, _SMALLEST_GROUP = 1 << 16, 16  # what the last program of a group reads, all alone
LEVELS = 2  # Each takes a counter for each program.
# The programs that should be there for each multiprocessor, and the steps that each should have at least
_WITH_DOTS, _WITHOUT_DOTS = (2, 2), (4, 1)


def _steps(blocks: Blocks, use: Use) -> Size:
    return sizes.product(sizes.cdiv(dim.volume.substitute(blocks.steps.largest), dim.block) for dim in use.loops)


def _only_pass(blocks: Blocks) -> list[Use]:
    """The maximum and then the sums of an online softmax, if the kernel has no loop outside that."""
    uses = [use for each in blocks.uses.values() for use in each.values()]
    outermost = {dim.loops[0] for use in uses for dim in blocks.dims_of(use.everywhere) if dim.loops}
    return next(([x.maximum, *x.sums] for x in blocks.passes.values() if outermost == {x.dim}), [])


def _only_loop(blocks: Blocks, in_chains: bool) -> list[Use]:
    """The reductions of a kernel's only loop. Where programs repeat a prologue anyway, those of its products' loop."""
    groups = [uses for dim, uses in blocks.siblings.items() if not dim.parent]
    if blocks.columns:
        groups = [uses for uses in groups if any(use.step.op.contraction for use in uses)]
    if len(groups) != 1:
        return []
    (uses,) = groups
    loops = {dim for use in uses for dim in use.loops}
    is_alone = all(dim in loops for dim in blocks.dims.values() if dim.kind is Kind.STREAMED)
    return uses if blocks.columns or (is_alone and (in_chains or uses[0].step.level == 1)) else []


def find_shared(blocks: Blocks, in_chains: bool) -> list[Use]:
    """With `in_chains`, the loop may be a softmax's, or its terms may come from other reductions."""
    uses = _only_loop(blocks, in_chains) or (_only_pass(blocks) if in_chains else [])
    if not uses or blocks.read_back:
        return []
    steps = _steps(blocks, uses[0]).literal
    return uses if steps is None or steps > _LEAST_STEPS else []


def partial_bytes(blocks: Blocks, uses: Sequence[Use]) -> list[int]:
    """The room that each reduction's result takes in the exchange memory, for one program."""
    return [max(elements(blocks.shape_of(use.place)) * element_bytes(use.step.op.element), 8) for use in uses]


def group_size(blocks: Blocks, uses: Sequence[Use]) -> int:
    return max(_COMBINED_BYTES // sum(partial_bytes(blocks, uses)), _SMALLEST_GROUP)


def count_shares(host: Host, blocks: Blocks, uses: Sequence[Use], tiles: Int) -> Int:
    """How many programs each tile gets. That decides the rounding, and depends only on the sizes and the GPU."""
    programs, least_steps = _WITH_DOTS if any(use.sides for use in uses) else _WITHOUT_DOTS
    room, size = sum(partial_bytes(blocks, uses)), group_size(blocks, uses)
    steps = Int(host.size(_steps(blocks, uses[0])))
    in_all = (host.workers * programs).min(min(COUNTER_BYTES // (4 * LEVELS), EXCHANGE_BYTES // room))
    in_groups = (steps // _LEAST_STEPS).max(size).min(size**LEVELS)  # A second level must pay for itself.
    most = (in_all // tiles.max(1)).min(steps // least_steps).min(in_groups).max(1)
    each = ((steps + most - 1) // most).max(1)
    return ((steps + each - 1) // each).max(1)  # No more than have a step to take.
