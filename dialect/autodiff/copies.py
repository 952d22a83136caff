"""Emits a chain once more, laid out so that one kernel can compute it and sum it away.

A kernel takes tiles of the first axes and runs along the last. So a copy has the axis that is summed last, and the
chain's other long axis before it. Transposes and broadcasts move to the small tensors that the chain starts from.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field

from torch_mlir import ir

from shapescript.dialect import mlir, ops
from shapescript.dialect.builder import Builder, Value
from shapescript.dialect.sizes import Size
from shapescript.dialect.types import Axis, TensorType

Pair = tuple[int, int]  # the positions of a chain's two long axes
Order = tuple[int, ...]  # for each axis of a copy, the axis of the original, or -1 if that has none
Rest = Callable[[], Value]  # emits what follows the sum along the long axis


def followed(view: ir.OpView) -> dict[int, int]:
    """For each axis that an `ss.rearrange` neither splits nor joins, its position before, by its position after."""
    source, result, _ = ops.pattern_of(view)
    return {i: source.index(axis) for i, axis in enumerate(result) if axis and axis in source}


def _order(shape: Sequence[Size], pair: Pair) -> Order:
    return (*(i for i, size in enumerate(shape) if size != 1 and i not in pair), *pair)


@dataclass
class Copies:
    """`made` has every op of the copies, and those that sum them.

    With `swaps`, a contraction's operands change places. Such a copy is not merged with one that has them in order.
    """

    g: Builder
    contractions: Container[ir.Value] | None = None  # those that are copied, if not all
    swaps: bool = False
    made: list[ir.OpView] = field(default_factory=list)
    _known: dict[tuple[ir.Value, Order, tuple[Size, ...]], Value] = field(default_factory=dict)

    def reduce(self, x: Value, pair: Pair, function: str, axes: Sequence[int]) -> Rest:
        """As `x.reduce`. The second of `pair` is among `axes`."""
        order = _order(x.shape, pair)
        first = self._noted(self._whole(x, order).reduce(function, [len(order) - 1]))

        def rest() -> Value:
            placed, others = first.align(order, x.rank), [i for i in axes if i != pair[1] and x.shape[i] != 1]
            return placed.reduce(function, others) if others else placed

        return rest

    def contract(
        self, x: Value, pair: Pair, left: Sequence[int], y: Value, right: Sequence[int], out: Sequence[int]
    ) -> Rest:
        """As `Builder.contract`. The second of `pair` is summed, and any other sum, as over a group of heads, follows."""
        order = _order(x.shape, pair)
        own = [left[i] for i in order]
        kept = [*own[:-1], *(label for label in right if label not in own)]
        if sorted(kept) == sorted(out) and kept[-1] == out[-1]:
            kept = list(out)
        first = self._noted(self.g.contract(self._whole(x, order), own, y, right, kept))

        def rest() -> Value:
            others = [i for i, label in enumerate(kept) if label not in out]
            total = first.reduce("add", others) if others else first
            return total.align([out.index(label) if label in out else -1 for label in kept], len(out))

        return rest

    def _noted(self, value: Value) -> Value:
        self.made.append(mlir.owner(value.ir))
        return value

    def _whole(self, x: Value, order: Order) -> Value:
        axes = tuple(x.axes[i] for i in order)
        return self._widened(self._copy(x, order, axes), axes)

    def _widened(self, x: Value, axes: Sequence[Axis]) -> Value:
        whole = self.g.broadcast(x, [axis.size for axis in axes])
        return x if whole.ir == x.ir else self._noted(whole)

    def _copy(self, x: Value, order: Order, axes: tuple[Axis, ...]) -> Value:
        if not isinstance(x.type, TensorType):
            return x
        order = tuple(i if i >= 0 and x.shape[i] != 1 else -1 for i in order)
        key = x.ir, order, tuple(axis.size for axis in axes)
        if key not in self._known:
            op = mlir.defining_op(x.ir) if min(order[-2:]) >= 0 else None
            with x.ir.location:
                copy = None if op is None else self._emit(op, order, axes)
                self._known[key] = copy or x.regroup([[i] * (i >= 0) for i in order]).fit(key[2])
        return self._known[key]

    def _emit(self, op: ir.OpView, order: Order, axes: tuple[Axis, ...]) -> Value | None:
        """Nothing, if the op's result is to be read from memory."""
        operands = [self.g.wrap(value) for value in op.operands]
        if op.name == "ss.map":
            copies = [self._copy(x, order, axes) for x in operands]
            # What has both long axes but lacks another, as a bias may, could be in no tile and would go to memory.
            if any(all(x.shape[i] == 1 for x in copies if x.rank) for i in range(len(axes))):
                first = next(i for i, x in enumerate(copies) if x.rank)
                copies[first] = self._widened(copies[first], axes)
            type_ = TensorType(ops.tensor_type(op.result).dtype, axes)
            return self._noted(self.g.emit("ss.map", type_, copies, function=mlir.text(op, "function")))
        if op.name == "ss.cast" or (op.name == "ss.broadcast" and operands[0].rank):
            return self._copy(operands[0], order, axes)
        if op.name == "ss.broadcast":
            shape = [Size.of(1)] * len(axes)
            return self.g.broadcast(operands[0], shape, ops.tensor_type(op.result).dtype)
        if op.name == "ss.rearrange":
            return self._rearranged(op, operands[0], order, axes)
        if op.name == "ss.contract" and (self.contractions is None or op.result in self.contractions):
            return self._contraction(op, operands, order, axes)
        return None

    def _rearranged(self, op: ir.OpView, x: Value, order: Order, axes: tuple[Axis, ...]) -> Value | None:
        before = {-1: -1, **followed(op)}
        if all(i in before for i in order):
            return self._copy(x, tuple(before[i] for i in order), axes)
        if not all(i in before for i in order[-2:]):
            return None
        source, result, factors = ops.pattern_of(op)
        inner = _order(x.shape, (before[order[-2]], before[order[-1]]))
        patterns = [source[i] for i in inner], [result[i] if i >= 0 else [] for i in order]
        source, result = ([[f for f in axis if factors[f] != 1] for axis in pattern] for pattern in patterns)
        return self._noted(self._whole(x, inner).rearrange(source, result, factors)).fit([a.size for a in axes])

    def _contraction(self, op: ir.OpView, operands: Sequence[Value], order: Order, axes: tuple[Axis, ...]) -> Value:
        spelt = {i: axis.size for i, axis in zip(order, axes, strict=True)}
        sides = [
            (x.cast([spelt.get(label, size) for label, size in zip(labels, x.shape, strict=True)]), labels)
            for x, labels in zip(operands, (mlir.numbers(op, f"{s}_labels") for s in ("left", "right")), strict=True)
        ]
        a, b = sorted(sides, key=lambda side: (order[-1] in side[1]) != self.swaps)
        product = self._noted(self.g.contract(*a, *b, [i for i in order if i >= 0]))
        return (
            product
            if -1 not in order
            else self._noted(product.align([k for k, i in enumerate(order) if i >= 0], len(order)))
        )
