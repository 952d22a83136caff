"""Goes through a block from its last op to its first, and sums each value's gradient.

A loop becomes a loop over the same steps in reverse, and a branch a branch on the same condition. Each replays its
body first, and carries the sums of the values outside it that it reads.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch_mlir import ir

from shapescript.dialect import mlir, ops, sizes
from shapescript.dialect.autodiff.activity import Node, leaf_of, received
from shapescript.dialect.autodiff.adjoints import Adjoints, home
from shapescript.dialect.autodiff.chains import ends_chain, span_of
from shapescript.dialect.autodiff.replay import Replay, pushed, stacked
from shapescript.dialect.autodiff.rules import Rules
from shapescript.dialect.builder import Value
from shapescript.dialect.sizes import Size
from shapescript.dialect.types import TensorType

_MOST_GROWTH = 8  # A contraction's operand is stacked only if it is at most this many times as large as its result.


def sweep(block: ir.Block, adjoints: Adjoints, seeds: Sequence[tuple[ir.Value, Value]]) -> None:
    """`seeds` are the gradients of values that the block gives."""
    for value, d in seeds:
        adjoints.add(value, d)
    rules = Rules(adjoints.replay, adjoints)
    for op in reversed(list(block.operations)):
        rules.chain.enter(span_of(op))
        with op.location:
            if op.name == "ss.extern":
                _extern(op, adjoints)
            elif mlir.blocks(op):
                if any(map(adjoints.needs, op.results)):
                    (_loop if op.name == "scf.for" else _branch)(op, adjoints)
            elif op.name != "ss.receive" and len(op.results) == 1 and op.result in adjoints.totals:
                rules.apply(op, adjoints.totals.pop(op.result))
    rules.chain.enter(None)


def _extern(op: ir.OpView, adjoints: Adjoints) -> None:
    given = {i: adjoints.totals.pop(value) for i, value in enumerate(received(op)) if value in adjoints.totals}
    wanted = {i: value for i, value in enumerate(op.operands) if adjoints.needs(value)}
    if given:
        request = {"role": "differentiate", "given": list(given), "wanted": list(wanted)}
        adjoints.replay.call_extern(op, request, list(given.values()))
        types = [adjoints.replay[value].type for value in wanted.values()]
        parts = [adjoints.replay.g.emit("ss.receive", t, t.shape) for t in types if isinstance(t, TensorType)]
        for value, part in zip(wanted.values(), parts, strict=True):
            adjoints.add(value, part.widened())


def _read_from_outside(op: ir.OpView, adjoints: Adjoints) -> list[Node]:
    inside = list(mlir.walk(op))[1:]
    own = {result for inner in inside for result in mlir.results(inner)}
    own |= {value for inner in mlir.walk(op) for block in mlir.blocks(inner) for value in block.arguments}
    nodes: list[Node] = [
        value for inner in inside for value in inner.operands if value not in own and adjoints.needs(value)
    ]
    nodes += [leaf_of(inner)[0] for inner in inside if inner.name == "ss.argument" and adjoints.needs(inner.result)]
    return list(dict.fromkeys(map(home, nodes)))


def _within(adjoints: Adjoints, replay: Replay, outside: Sequence[Node], totals: Sequence[Value | None]) -> Adjoints:
    return replace(adjoints, replay=replay, totals={node: d for node, d in zip(outside, totals, strict=True) if d})


def _branch(op: ir.OpView, adjoints: Adjoints) -> None:
    outside = _read_from_outside(op, adjoints)

    def side(block: ir.Block) -> list[Value]:
        inner = _within(adjoints, adjoints.replay.inner(), outside, [adjoints.totals.get(node) for node in outside])
        inner.replay.run(block.operations)
        pairs = zip(mlir.terminator(block).operands, op.results, strict=True)
        sweep(block, inner, [(value, adjoints.totals[result]) for value, result in pairs if result in adjoints.totals])
        return [inner[node] for node in outside]

    then, otherwise = mlir.blocks(op)
    totals = adjoints.replay.g.branch(adjoints.replay[op.operands[0]], lambda: side(then), lambda: side(otherwise))
    adjoints.totals |= zip(outside, totals, strict=True)


def _shared_factors(loop: ir.OpView, outside: Sequence[Node]) -> list[tuple[ir.Value, int]]:
    """Each stacked contraction with an operand that all steps share, such as a recurrent weight."""

    def elements(value: ir.Value) -> int:
        return sizes.estimate(sizes.product(ops.tensor_type(value).shape))

    return [
        (value, i)
        for value in stacked(loop)
        if (product := mlir.defined_by(value, "ss.contract")) is not None and not ends_chain(product)
        for i, operand in enumerate(product.operands)
        if home(operand) in outside and elements(product.operands[1 - i]) <= _MOST_GROWTH * elements(value)
    ]


def _loop(op: ir.OpView, adjoints: Adjoints) -> None:
    """A shared operand's gradient is one product after the loop, of two factors that the steps stack."""
    g, outside, count = adjoints.replay.g, _read_from_outside(op, adjoints), adjoints.replay.count_steps(op)
    carried = [i for i, value in enumerate(mlir.carried(op)) if adjoints.needs(value)]
    shared, reached = _shared_factors(op, outside), set[int]()

    def empty_stack(like: ir.Value, product: ir.Value) -> Value:
        return g.broadcast(
            0.0, [count, *adjoints.type(like).shape], ops.tensor_type(mlir.owner(product).operands[0]).dtype
        )

    def step(done: Size, values: list[Value]) -> list[Value]:
        counter = g.symbol("t", g.value(count - 1 - done).ir)
        totals, stacks = values[: len(starts)], values[len(starts) :]
        inner = _within(adjoints, adjoints.replay.recall(op, counter), outside, totals[len(carried) :])
        inner.after_loop = dict.fromkeys(shared)
        yielded = mlir.terminator(mlir.body(op)).operands
        sweep(mlir.body(op), inner, [(yielded[i], d) for i, d in zip(carried, totals, strict=False)])
        for k, factors in enumerate(inner.after_loop.values()):
            for j, factor in enumerate(factors or (), 2 * k):
                stacks[j] = pushed(stacks[j], factor, counter)
                reached.add(k)
        return [*(inner[node] for node in (*(mlir.carried(op)[i] for i in carried), *outside)), *stacks]

    starts = [adjoints[node] for node in (*(op.results[i] for i in carried), *outside)]
    empty = [empty_stack(like, value) for value, i in shared for like in (value, mlir.owner(value).operands[1 - i])]
    results = g.loop("t", count, [*starts, *empty], step)
    adjoints.totals |= zip(outside, results[len(carried) : len(starts)], strict=True)
    for i, d in zip(carried, results, strict=False):
        adjoints.add(mlir.initial(op)[i], d)
    for k in sorted(reached):
        (value, i), first = shared[k], len(starts) + 2 * k
        Rules(adjoints.replay, adjoints).factor(mlir.owner(value), i, *results[first : first + 2])
