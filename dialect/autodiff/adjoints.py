"""The gradients that have been summed so far."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.dialect.autodiff.activity import Leaf, Node, leaf_of
from shapescript.dialect.autodiff.replay import Replay
from shapescript.dialect.builder import Value
from shapescript.dialect.sizes import Size
from shapescript.dialect.types import TensorType


def home(node: Node) -> Node:
    """An argument outside any list shares its leaf's sum, so reading it in a loop makes no sum of its own."""
    if isinstance(node, ir.Value) and (op := mlir.defined_by(node, "ss.argument")) is not None:
        leaf, positions = leaf_of(op)
        return node if positions else leaf
    return node


@dataclass
class Adjoints:
    """A node that has no entry has a gradient of zero."""

    replay: Replay
    needed: set[Node]
    totals: dict[Node, Value] = field(default_factory=dict)
    # For a contraction and an operand that all steps of a loop share: the two factors of this step's gradient.
    after_loop: dict[tuple[ir.Value, int], tuple[Value, Value] | None] = field(default_factory=dict)

    def needs(self, node: Node) -> bool:
        return node in self.needed

    def type(self, node: Node) -> TensorType:
        type_ = self.replay.type(node.type if isinstance(node, Leaf) else node)
        assert isinstance(type_, TensorType)
        return TensorType(type_.dtype.working, type_.axes)

    def __getitem__(self, node: Node) -> Value:
        type_ = self.type(node)
        return self.totals.get(home(node)) or self.replay.g.broadcast(0.0, type_.shape, type_.dtype)

    def change(self, node: Node, update: Callable[[Value | None], Value]) -> None:
        if self.needs(node):
            self.totals[home(node)] = update(self.totals.get(home(node)))

    def add(self, node: Node, part: Value) -> None:
        """Sums `part` over the axes along which the node was broadcast."""
        if self.needs(node):
            type_ = self.type(node)
            if spread := [i for i, size in enumerate(type_.shape) if size == 1 and part.shape[i] != 1]:
                part = part.reduce("add", spread)
            part = self.replay.g.broadcast(part.to(type_.dtype), type_.shape)
            self.change(node, lambda total: part if total is None else total + part)

    def add_window(self, node: Node, part: Value, starts: Sequence[Size], steps: Sequence[int]) -> None:
        """In place, so its cost is that of the window."""

        def added(total: Value | None) -> Value:
            if total is None:
                return self[node].update(part, starts, steps)
            return total.update(total.slice(starts, part.shape, steps) + part, starts, steps)

        self.change(node, added)
