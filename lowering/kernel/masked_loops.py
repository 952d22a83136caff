"""Finds a loop that a tile can leave early or enter late, because a mask made from indices hides the rest of it.

Near enough to one end of the loop, a comparison of indices has the same value throughout a tile. The analysis
propagates that value through the ops. If every reduction over the loop then takes in only its identity, that tail of
the loop need not be computed at all. For rows `i` up to 63, this needs only the steps `j` up to 63:

    %weights = linalg.generic (i, j) { select(j <= i, exp(%scores), 0.0) }
    %total = linalg.generic (i, reduction j) ins(%weights) { arith.addf }

This is how causal attention and its gradients skip half their work. As in other fused attention kernels, a NaN or an
infinity among the hidden values then no longer reaches the result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.dialects import arith

from shapescript.dialect import mlir, sizes
from shapescript.dialect.sizes import ZERO, Size, Symbol
from shapescript.lowering.kernel.axes import FusedOps, SharedAxis, Span
from shapescript.lowering.linalg.generics import Generic, loop_symbol
from shapescript.lowering.linalg.shapes import root_of

_STEP = 16  # The number of steps is rounded to this, so that the loop still fills whole vectors.
STEPS = Symbol("unmasked")  # the number of steps that the current tile takes: `needed`, but no more than `size`
Tail = float | bool | None  # the value that something has throughout the tail, or None if that is unknown


@dataclass(frozen=True)
class MaskedLoop:
    loops: SharedAxis  # Only the ops that have the loop are listed.
    # For each comparison, its op and the number of steps outside its tail, in terms of the op's other loops.
    starts: list[tuple[Generic, Size]]
    hides_start: bool  # whether the tail is at the loop's start, and not at its end

    @property
    def size(self) -> Size:
        op, loop = next(iter(self.loops.items()))
        return op.extents[loop]

    @property
    def span(self) -> Span:
        """The part of the loop that the current tile runs."""
        return Span(self.size - Size.of(STEPS) if self.hides_start else ZERO, Size.of(STEPS))

    def needed(self, fused: FusedOps, tile: Sequence[Span]) -> Size:
        """Gives the number of steps that a tile must take. A row that is hidden entirely must still give NaN."""
        visible = self._visible(fused, tile)
        if not self.hides_start:
            return sizes.cdiv(visible, _STEP) * _STEP
        # Here such a row shows as a step that no tile needs. If there is one, nothing is skipped.
        unneeded = self.size - self._visible(fused, fused.whole)
        length = self.size - (self.size - visible) // _STEP * _STEP
        return sizes.maximum(length, self.size * sizes.minimum(unneeded, 1))

    def _visible(self, fused: FusedOps, tile: Sequence[Span]) -> Size:
        """Gives the most steps that lie outside the tail anywhere in a tile, and at least one."""
        length = sizes.ONE
        for op, start in self.starts:
            spans = {loop: Span(ZERO, size) for loop, size in enumerate(op.extents)}
            spans |= dict(zip(fused.shared_loops(op), tile, strict=True))
            for loop, (origin, extent, _) in spans.items():
                factor, rest = start.linear(loop_symbol(loop)) or (ZERO, start)
                start = rest + factor * (origin + extent - 1 if (factor.literal or 0) > 0 else origin)
            length = sizes.maximum(length, start)
        return length


def margin_of(compare: ir.OpView, a: Size, b: Size) -> Size | None:
    """Gives a size that is at least 0 exactly where a signed comparison of `a` and `b` holds."""
    predicate = arith.CmpIPredicate(mlir.number(compare, "predicate")).name
    return (a - b if predicate[1] == "g" else b - a) - (predicate[2] == "t") if predicate.startswith("s") else None


def _settles(op: Generic, compare: ir.OpView, loop: int, hides_start: bool) -> tuple[bool, Size] | None:
    """Gives the value that a comparison has in the loop's tail, and the number of steps outside that tail."""
    a, b = map(op.as_size, compare.operands)
    if a is None or b is None or (margin := margin_of(compare, a, b)) is None:
        return None
    line = op.as_linear(margin)
    if not line or any(step.literal is None for step in line[1].values()) or line[1].get(loop) not in (1, -1):
        return None
    rest = margin.substitute({loop_symbol(loop): ZERO})
    value, turn = (True, -rest) if line[1][loop] == 1 else (False, rest + 1)
    return (not value, op.extents[loop] - turn) if hides_start else (value, turn)


def _apply(name: str, operands: Sequence[Tail]) -> Tail:
    """Evaluates one scalar op in the tail, as far as the operands that are known decide it."""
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


def _tied_loops(fused: FusedOps, outputs: Sequence[Generic], start: Generic, loop: int) -> SharedAxis | None:
    """Finds the loop of each op that runs along the same axis as `loop`, if they can all be cut short together."""
    producers, loops, pending = {op.result: op for op in fused.ops}, {start: loop}, [start]
    reads = [
        (producers[root_of(value)], value, map_, op)
        for op in fused.ops
        for value, map_ in op.inputs
        if root_of(value) in producers
    ]
    for op in pending:
        if loops[op] in fused.shared_loops(op) or (op in outputs and loops[op] < op.rank):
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


def prove_masked(fused: FusedOps, loops: SharedAxis, hides_start: bool) -> MaskedLoop | None:
    """Gives None unless every reduction over `loops` takes in only its identity in the tail."""
    tails: dict[ir.Value, Tail] = {}
    starts: list[tuple[Generic, Size]] = []

    def tail(value: ir.Value) -> Tail:
        number = mlir.constant_value(value)
        if number is not None and str(value.type) == "i1":
            return bool(number)
        return number if isinstance(number, float) else tails.get(value)

    for op in (op for op in fused.ops if op in loops):
        tails |= {argument: tails.get(value) for argument, (value, _) in zip(op.arguments, op.inputs, strict=True)}
        for inner in op.body:
            if inner.name == "arith.cmpi" and (found := _settles(op, inner, loops[op], hides_start)):
                tails[inner.result] = found[0]
                starts.append((op, found[1]))
            else:
                tails[inner.result] = _apply(inner.name, [tail(operand) for operand in inner.operands])
        is_reduced = loops[op] >= op.rank
        if is_reduced and (op.combiner, tail(op.value)) not in (("add", 0.0), ("max", -math.inf)):
            return None
        tails[op.result] = None if op.combiner else tail(op.value)
    return MaskedLoop(loops, starts, hides_start) if starts else None


def find_masked_loop(fused: FusedOps, outputs: Sequence[Generic]) -> MaskedLoop | None:
    packed = [op for op in fused.ops if op.strip_width]  # Their columns and their sums cannot be cut at any place.
    for op in fused.ops if fused.axes and not any(map(fused.shares_columns, packed)) else ():
        for loop in sorted(op.indexed_loops):
            loops = _tied_loops(fused, outputs, op, loop)
            if loops and any(other in loops for other in packed):
                continue
            if loops and (
                found := prove_masked(fused, loops, hides_start=False) or prove_masked(fused, loops, hides_start=True)
            ):
                return found
    return None
