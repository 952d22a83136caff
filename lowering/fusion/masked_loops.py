"""Finds a loop that a tile can leave early or enter late, because a mask made from indices hides the rest of it.

Near enough to one end of the loop, a comparison of indices has one value in the whole tile. If that makes
what every reduction over the loop takes in its identity, that tail need not be computed at all.
This is how causal attention and its gradients skip half their work. As in fused attention elsewhere, a NaN
or an infinity among the hidden values then no longer reaches the result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.dialects import arith

from shapescript.dialect import mlir, sizes
from shapescript.dialect.sizes import ZERO, Size
from shapescript.lowering.fusion.grouping import Group, TileAxis
from shapescript.lowering.linalg.generics import Generic, loop_symbol
from shapescript.lowering.linalg.shapes import root_of

_STEP = 16  # A shortened loop still fills whole vectors.
Tail = float | bool | None  # what a value is throughout the tail; None if unknown


@dataclass(frozen=True)
class Shortening:
    loops: TileAxis
    # How many steps lie outside the tail of each op's mask, in terms of its other loops.
    starts: list[tuple[Generic, Size]]
    is_late: bool  # whether the tail is the loop's beginning

    @property
    def size(self) -> Size:
        op, loop = next(iter(self.loops.items()))
        return op.extents[loop]

    def length(self, group: Group, origins: Sequence[Size], extents: Sequence[Size]) -> Size:
        """How many steps a tile must take. A row that is all hidden must still give NaN."""
        needed = self._needed(group, origins, extents)
        if not self.is_late:
            return sizes.cdiv(needed, _STEP) * _STEP
        # Here such a row is a step that no tile needs. If there is one, nothing is skipped.
        unneeded = self.size - self._needed(group, [ZERO] * len(origins), group.extents)
        length = self.size - (self.size - needed) // _STEP * _STEP
        return sizes.maximum(length, self.size * sizes.minimum(unneeded, 1))

    def _needed(self, group: Group, origins: Sequence[Size], extents: Sequence[Size]) -> Size:
        length = sizes.ONE
        for op, start in self.starts:
            ranges = {loop: (ZERO, size) for loop, size in enumerate(op.extents)}
            ranges |= dict(zip(group.tiled_loops(op), zip(origins, extents, strict=True), strict=True))
            for loop, (origin, extent) in ranges.items():
                slope, rest = start.linear(loop_symbol(loop)) or (ZERO, start)
                start = rest + slope * (origin + extent - 1 if (slope.literal or 0) > 0 else origin)
            length = sizes.maximum(length, start)
        return length


def margin_of(compare: ir.OpView, a: Size, b: Size) -> Size | None:
    """What is at least 0 exactly where a signed comparison of `a` and `b` holds."""
    predicate = arith.CmpIPredicate(compare.attributes["predicate"].value).name
    return (a - b if predicate[1] == "g" else b - a) - (predicate[2] == "t") if predicate.startswith("s") else None


def _settles(op: Generic, compare: ir.OpView, loop: int, is_late: bool) -> tuple[bool, Size] | None:
    """The value that a comparison has in the loop's tail, and how many steps lie outside that."""
    a, b = map(op.as_size, compare.operands)
    if a is None or b is None or (margin := margin_of(compare, a, b)) is None:
        return None
    line = op.as_linear(margin)
    if not line or any(step.literal is None for step in line[1].values()) or line[1].get(loop) not in (1, -1):
        return None
    rest = margin.substitute({loop_symbol(loop): ZERO})
    value, turn = (True, -rest) if line[1][loop] == 1 else (False, rest + 1)
    return (not value, op.extents[loop] - turn) if is_late else (value, turn)


def _apply(name: str, operands: Sequence[Tail]) -> Tail:
    match name.partition(".")[2], *operands:
        case "select", bool(condition), _, _:
            return operands[1 if condition else 2]
        case "select", _, a, b if a == b:
            return operands[1]
        case "xori", bool(a), bool(b):
            return a != b
        case ("ori", True, _) | ("ori", _, True):
            return True
        case ("andi", False, _) | ("andi", _, False):
            return False
        case "extf" | "truncf", _:
            return operands[0]
        case "negf", float(a):
            return -a
        case "exp", float(a) if math.isinf(a):
            return math.exp(a)
        case "subf", _, float(b):
            return _apply("arith.addf", [operands[0], -b])
        case "addf", float(a), float(b):
            return a + b if 0 in (a, b) or math.isinf(a) or math.isinf(b) else None
        case ("addf" | "subf", float(a), _) | ("addf", _, float(a)) if math.isinf(a):
            return a
        case "maximumf", float(a), float(b) if -math.inf in (a, b) and not math.isnan(a + b):
            return max(a, b)
        case "divf", _, float(b) if math.isinf(b):
            return 0.0
        case "divf", float(a), float(b) if math.isinf(a) and b > 0:
            return a
        case "mulf", float(a), float(b):
            return a * b
        case ("mulf", 0.0, _) | ("mulf", _, 0.0) | ("divf", 0.0, _):
            return 0.0
    return None


def _tied_loops(group: Group, outputs: Sequence[Generic], start: Generic, loop: int) -> TileAxis | None:
    """The loop of each op that runs along the same axis, if they can all be cut short together."""
    producers, loops, pending = {op.result: op for op in group.ops}, {start: loop}, [start]
    reads = [
        (producers[root_of(value)], value, map_, op)
        for op in group.ops
        for value, map_ in op.inputs
        if root_of(value) in producers
    ]
    for op in pending:
        if loops[op] in group.tiled_loops(op) or (op in outputs and loops[op] < op.rank):
            return None
        for producer, value, map_, reader in reads:
            upward, downward = reader is op and loops[op] in map_, producer is op and loops[op] < op.rank
            if (upward or downward) and value != producer.result:
                return None
            for other, tied in (
                [(producer, map_.index(loops[op]))] if upward else [(reader, map_[loops[op]])] if downward else []
            ):
                pending += [other] * (other not in loops)
                if loops.setdefault(other, tied) != tied:
                    return None
    return loops


def _try(group: Group, loops: TileAxis, is_late: bool) -> Shortening | None:
    tails: dict[ir.Value, Tail] = {}
    starts: list[tuple[Generic, Size]] = []

    def tail(value: ir.Value) -> Tail:
        number = mlir.constant_value(value)
        return (
            bool(number)
            if number is not None and str(value.type) == "i1"
            else number
            if isinstance(number, float)
            else tails.get(value)
        )

    for op in (op for op in group.ops if op in loops):
        tails |= {argument: tails.get(value) for argument, (value, _) in zip(op.arguments, op.inputs, strict=True)}
        for inner in op.body:
            if inner.name == "arith.cmpi" and (found := _settles(op, inner, loops[op], is_late)):
                tails[inner.result] = found[0]
                starts.append((op, found[1]))
            else:
                tails[inner.result] = _apply(inner.name, [tail(operand) for operand in inner.operands])
        is_reduced = loops[op] >= op.rank
        if is_reduced and (op.combiner, tail(op.value)) not in (("add", 0.0), ("max", -math.inf)):
            return None
        tails[op.result] = None if op.combiner else tail(op.value)
    return Shortening(loops, starts, is_late) if starts else None


def find_shortening(group: Group, outputs: Sequence[Generic]) -> Shortening | None:
    for op in group.ops if group.axes else ():
        for loop in sorted(op.indexed_loops):
            loops = _tied_loops(group, outputs, op, loop)
            if loops and (found := _try(group, loops, is_late=False) or _try(group, loops, is_late=True)):
                return found
    return None
