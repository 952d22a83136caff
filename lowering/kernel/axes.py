"""Describes linalg ops that share axes, which is what lets them run in one kernel.

A shared axis names one loop of every op. Any range of that axis in one op reads only the same range of the ops
before it. A target may therefore cut a shared axis into tiles of any size, and run all the ops on each tile.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch_mlir import ir

from shapescript.dialect import sizes
from shapescript.dialect.sizes import ZERO, Size
from shapescript.lowering.linalg.generics import Generic
from shapescript.lowering.linalg.shapes import Shapes, reassociation

SharedAxis = dict[Generic, int]  # the loop of each op that runs along the axis


class Span(NamedTuple):
    """The range of one axis that a tile covers."""

    origin: Size
    extent: Size
    number: Size = ZERO  # how many tiles come before this one along the axis


@dataclass(eq=False)
class FusedOps:
    """Some ops, with each producer before its readers, and the axes that all of them share."""

    ops: list[Generic]
    axes: list[SharedAxis]

    def shared_loops(self, op: Generic) -> list[int]:
        return [axis[op] for axis in self.axes]

    @property
    def extents(self) -> list[Size]:
        """The length of each shared axis."""
        return [self.ops[0].extents[axis[self.ops[0]]] for axis in self.axes]

    @property
    def whole(self) -> list[Span]:
        """The tile that covers every shared axis in full."""
        return [Span(ZERO, extent) for extent in self.extents]

    def unshared_volume(self, op: Generic, loops: Iterable[int]) -> Size:
        """Counts the steps that some of an op's loops take for each position along the shared axes."""
        shared = self.shared_loops(op)
        return sizes.product(op.extents[loop] for loop in loops if loop not in shared)

    def shares_columns(self, op: Generic) -> bool:
        """Whether the last axis of an op's result is a shared one."""
        return op.rank - 1 in self.shared_loops(op)

    def reduced_axes(self, op: Generic) -> list[int]:
        """The shared axes that an op reduces over. Along these, each tile gives only a partial result."""
        return [k for k, axis in enumerate(self.axes) if axis[op] >= op.rank]

    def requested_tiles(self) -> dict[int, int]:
        """Gives what `@schedule` asks of each shared axis that it names: a tile size, or 0 to run it in parallel."""
        requests: dict[int, int] = {}
        for op in self.ops:
            if "ss.tiles" in op.op.attributes and op not in self.sums:
                tiles = list(ir.DenseI64ArrayAttr(op.op.attributes["ss.tiles"]))
                requests |= {k: tiles[loop] for k, loop in enumerate(self.shared_loops(op)) if tiles[loop] >= 0}
        return requests

    @cached_property
    def sums(self) -> list[Generic]:
        """The ops that reduce over a shared axis."""
        return [op for op in self.ops if self.reduced_axes(op)]

    @property
    def partial_elements(self) -> Size:
        """The number of elements in one tile's partial results."""
        return sum((sizes.product(op.shape) for op in self.sums), ZERO)


def work(op: Generic) -> Size:
    """Estimates an op's running time, in units of one multiply-add."""
    return sizes.product(op.extents) * (1 if op.contraction else op.cost + 2 * len(op.inputs) + 2)


def source_dimension(shapes: Shapes, view: ir.OpView, dimension: int) -> int | None:
    """Finds the dimension of a view's source that is exactly `dimension` of its result, if there is one."""
    source, result = shapes.of(view.operands[0]), shapes.of(view.result)
    if view.name == "tensor.extract_slice":
        window = shapes.window_of(view)
        is_whole = window.starts[dimension] == 0 and window.steps[dimension] == 1
        return dimension if is_whole and result[dimension] == source[dimension] else None
    groups = reassociation(view)
    if view.name == "tensor.collapse_shape":
        wide = [i for i in groups[dimension] if source[i] != 1]
        return wide[0] if len(wide) == 1 else None
    return next((i for i, group in enumerate(groups) if [d for d in group if result[d] != 1] == [dimension]), None)
