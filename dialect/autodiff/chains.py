"""Finds the contractions that are too large to keep, and marks them for the backward entry to compute again.

A chain starts at outer products, goes through elementwise ops, and ends only in sums and maxima along one of its two
long axes. Attention is one. Forward keeps those ends, which are small. Each chain is rewritten in the layout of
`copies.py`, and its ops are moved together with the statistics between them. That run of ops is its span.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch_mlir import ir

from shapescript.dialect import mlir, ops, outer, sizes
from shapescript.dialect.autodiff.activity import is_differentiable
from shapescript.dialect.autodiff.copies import Copies, Pair, followed
from shapescript.dialect.autodiff.shifts import cancels_out
from shapescript.dialect.builder import Builder
from shapescript.dialect.scalars import FUNCTIONS

MARKS = _TRANSIENT, _SPAN = "transient", "span"
_VIEWS = ("ss.cast", "ss.broadcast", "ss.rearrange")


def is_transient(value: ir.Value) -> bool:
    """Whether it is one of a chain's large values. Their long axes are the last two."""
    return (op := mlir.defining_op(value)) is not None and _TRANSIENT in op.attributes


def ends_chain(op: ir.OpView) -> bool:
    """Whether it sums the last axis of a chain away. The chain is its first operand."""
    return op.name in ("ss.reduce", "ss.contract") and is_transient(op.operands[0])


def span_of(op: ir.OpView | None) -> int | None:
    return mlir.numbers(op, _SPAN)[0] if op is not None and _SPAN in op.attributes else None


@dataclass(eq=False)
class _Chain:
    pairs: dict[ir.Value, Pair]  # each large value, with its long axes
    contractions: list[ir.OpView]
    ends: list[ir.OpView] = field(default_factory=list)
    escapes: bool = False


def _labels(op: ir.OpView) -> tuple[list[int], list[int]]:
    return mlir.numbers(op, "left_labels"), mlir.numbers(op, "right_labels")


def _long_axes(op: ir.OpView, has_softmax: bool) -> Pair | None:
    """The longest axis that each operand has to itself, if the product is an outer one."""
    (left, right), shape = _labels(op), ops.tensor_type(op.result).shape
    summed = zip(left, ops.tensor_type(op.operands[0]).shape, strict=True)
    depth = sizes.product(size for label, size in summed if label >= len(shape))
    batch = sizes.product(size for i, size in enumerate(shape) if i in left and i in right)
    pairs = [
        (i, j)
        for i in range(len(shape))
        for j in range(len(shape))
        if i not in right and j not in left and outer.is_outer(batch, shape[i], shape[j], depth, has_softmax)
    ]

    def merit(pair: Pair) -> tuple[int, bool, Pair]:
        rows, columns = (shape[i] for i in pair)
        return outer.extent(rows * columns, depth), outer.grow_together(rows, columns), pair

    return max(pairs, key=merit) if pairs and is_differentiable(op.result) else None


def _summed(op: ir.OpView, i: int) -> list[int]:
    """The axes of an operand that a reduction or a contraction sums away."""
    if op.name == "ss.reduce":
        return mlir.numbers(op, "axes")
    return [k for k, label in enumerate(_labels(op)[i]) if label >= ops.tensor_type(op.result).rank]


def _follow(chain: _Chain, op: ir.OpView) -> None:
    """Takes in an op that reads the chain."""
    (i, pair), *others = [(i, chain.pairs[x]) for i, x in enumerate(op.operands) if x in chain.pairs]
    if op.name == "ss.rearrange":
        after = {before: after for after, before in followed(op).items()}
        if pair[0] in after and pair[1] in after:
            chain.pairs[op.result] = after[pair[0]], after[pair[1]]
            return
    elif op.name in ("ss.map", *_VIEWS) and all(set(other) == set(pair) for _, other in others):
        chain.pairs[op.result] = pair
        return
    elif op.name in ("ss.reduce", "ss.contract") and not others and set(pair) & set(_summed(op, i)):
        chain.ends.append(op)
        return
    chain.escapes = True


def _find(block: ir.Block) -> list[_Chain]:
    chains: dict[ir.Value, _Chain] = {}
    for op in block.operations:
        read = list(dict.fromkeys(chains[x] for inner in mlir.walk(op) for x in inner.operands if x in chains))
        if read and mlir.blocks(op):
            for chain in read:
                chain.escapes = True
        elif read:
            chain = read[0]
            for other in read[1:]:
                chain.pairs |= other.pairs
                chain.contractions += other.contractions
                chain.ends += other.ends
                chain.escapes |= other.escapes
                chains |= dict.fromkeys(other.pairs, chain)
            _follow(chain, op)
            chains |= {result: chain for result in op.results if result in chain.pairs}
        elif op.name == "ss.contract" and (pair := _long_axes(op, has_softmax=True)):
            chains[op.result] = _Chain({op.result: pair}, [op])
    return [chain for chain in dict.fromkeys(chains.values()) if chain.ends and not chain.escapes]


def _function(op: ir.OpView) -> str | None:
    return mlir.text(op, "function") if "function" in op.attributes else None


def _shifts(value: ir.Value, chain: _Chain) -> list[ir.Value] | None:
    """The values whose gradients, being zero, can be stopped so that none reaches this one."""
    readers = [op for op in mlir.users(value) if _function(op) != "detach"]
    if not readers or not is_differentiable(value):
        return []
    if cancels_out(value):
        return [value]
    found = []
    for op in readers:
        is_statistic = op.name in ("ss.map", *_VIEWS) and op.result not in chain.pairs
        if not is_statistic or (later := _shifts(op.result, chain)) is None:
            return None
        found += later
    return found


def _downstream(block: ir.Block, starts: Sequence[ir.OpView], last: ir.OpView) -> list[ir.OpView]:
    """`starts`, and the ops before `last` that depend on them."""
    found, values = [], {op.result for op in starts}
    for op in block.operations:
        if op == last:
            break
        if any(x in values for inner in mlir.walk(op) for x in (*inner.operands, *inner.results)):
            found.append(op)
            values.update(op.results)
    return found


def _stops(chain: _Chain, block: ir.Block) -> list[ir.Value] | None:
    """The gradients to stop so that the chain can be computed again, or nothing if it must be kept."""
    reductions = [op for op in chain.ends if op.name == "ss.reduce"]
    peaks = [op for op in reductions if _function(op) != "add"]
    has_softmax = any(_function(mlir.owner(op.operands[0])) == "exp" for op in reductions)
    if not all(_long_axes(op, has_softmax) for op in chain.contractions) or "mul" in map(_function, peaks):
        return None
    last = max(chain.ends, key=list(block.operations).index)
    # A statistic over more axes than one needs several tiles, so the chain would go through memory all the same.
    broad = [op for op in reductions if sum(ops.tensor_type(op.operands[0]).shape[i] != 1 for i in _summed(op, 0)) > 1]
    if any(x in chain.pairs for op in _downstream(block, broad, last) for x in op.results):
        return None
    # A contraction that is computed again may round differently, and then no element would equal the maximum.
    for op in _downstream(block, peaks, last):
        if op.name == "ss.map" and op.result in chain.pairs and FUNCTIONS[mlir.text(op, "function")].gives_bool:
            return None
    stops = [_shifts(op.result, chain) for op in peaks]
    return None if None in stops else list(dict.fromkeys(value for found in stops for value in found or ()))


def _stop_gradient(g: Builder, value: ir.Value) -> None:
    with ir.InsertionPoint.after(mlir.owner(value)), value.location:
        stopped = g.wrap(value).with_derivatives().ir
    value.replace_all_uses_except(stopped, mlir.owner(stopped).operation)


def _rewrite(g: Builder, chain: _Chain, block: ir.Block, number: int) -> None:
    copies, ends = Copies(g, {op.result for op in chain.contractions}), []
    for op in sorted(chain.ends, key=list(block.operations).index):
        i = next(i for i, x in enumerate(op.operands) if x in chain.pairs)
        x, summed = g.wrap(op.operands[i]), _summed(op, i)
        kept, along = sorted(chain.pairs[x.ir], key=lambda axis: (axis in summed, axis))
        with ir.InsertionPoint(op), op.location:
            type_ = ops.tensor_type(op.result)
            if op.name == "ss.reduce":
                rest = copies.reduce(x, (kept, along), mlir.text(op, "function"), summed)
            else:
                labels, y = _labels(op), g.wrap(op.operands[1 - i])
                rest = copies.contract(x, (kept, along), labels[i], y, labels[1 - i], range(type_.rank))
            ends.append(copies.made.pop())
            op.result.replace_all_uses_with(g.conform(rest(), type_).ir)
    for op in copies.made:
        op.attributes[_TRANSIENT] = ir.UnitAttr.get()
    span = _downstream(block, [*copies.made, *ends], ends[-1])
    # Work that stood between the ops would end the kernels of the backward entry half way.
    if not any(mlir.has_effects(op) or mlir.blocks(op) or "symbol" in op.attributes for op in span):
        for op in span:
            op.move_before(ends[-1])
    for op in (*span, ends[-1]):
        op.attributes[_SPAN] = mlir.integers([number])


def mark_chains(g: Builder, function: ir.OpView) -> None:
    for block in [block for op in mlir.walk(function) for block in mlir.blocks(op)]:
        for number, chain in enumerate(_find(block)):
            if (stops := _stops(chain, block)) is not None:
                for value in stops:
                    _stop_gradient(g, value)
                _rewrite(g, chain, block, number)
    mlir.erase_dead_ops(mlir.body(function))
