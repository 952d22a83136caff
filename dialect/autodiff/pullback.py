"""Emits a computation and its gradient at the current insertion point.

The computation is first built inside a temporary op. It is then replayed after that op, with loops that stack their
residuals, and swept from its last op to its first. What comes out is plain `ss`, so it can be differentiated again.

    "autodiff.trace"() { ^bb0(%x):           %y = ss.map sin %a
      %y = ss.map sin %x              =>     %1 = ss.map cos %a
      yield %y }                             %da = ss.map mul %dy, %1
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.dialect.autodiff import activity
from shapescript.dialect.autodiff.activity import Leaf
from shapescript.dialect.autodiff.adjoints import Adjoints
from shapescript.dialect.autodiff.chains import mark_chains
from shapescript.dialect.autodiff.marks import HAS_PULLBACK, IN_GRADIENT
from shapescript.dialect.autodiff.replay import TRACE, Replay
from shapescript.dialect.autodiff.sweep import sweep
from shapescript.dialect.builder import Builder, Value
from shapescript.dialect.transforms.comprehensions import batch_loops_in
from shapescript.dialect.types import DType, TensorType


class Pullback(NamedTuple):
    results: list[Value]
    gradients: list[Value]  # one for each input, and then one for each leaf


def rounded_at_once(total: Value, dtype: DType) -> Value:
    """Right after the op that makes it, the rounding joins that op's kernel."""
    if (maker := mlir.defining_op(total.ir)) is None:
        return total.to(dtype)
    with ir.InsertionPoint.after(maker):
        return total.to(dtype)


def pull_back(
    g: Builder,
    inputs: Sequence[Value],
    run: Callable[[list[Value]], Sequence[Value]],
    seed: Callable[[list[Value]], Sequence[Value | None]],
    leaves: Collection[Leaf] = (),
) -> Pullback:
    """`run` emits the computation from stand-ins for `inputs`. `seed` gives the gradient of each of its results.

    A gradient is also found for each of `leaves`, through the arguments that `run` reads. It may call no extern.
    """
    trace, outer_symbols = mlir.create(TRACE, regions=1), set(g.symbols)
    block = trace.regions[0].blocks.append(*(value.ir.type for value in inputs))
    with ir.InsertionPoint(block):
        mlir.yield_([value.ir for value in run(list(map(g.wrap, block.arguments)))])
    batch_loops_in(g, trace)
    mlir.erase_dead_ops(block)
    mark_chains(g, trace)
    own_symbols, function = set(g.symbols) - outer_symbols, _enclosing_function(trace)
    function.attributes[HAS_PULLBACK] = ir.UnitAttr.get()

    forward = Replay(g, True, [], values={value: g.wrap(value) for value in _captured(trace)})
    forward.values.update(zip(block.arguments, inputs, strict=True))
    results = forward.block(block)
    pairs = zip(mlir.yielded(block), seed(results), strict=True)
    seeds = [(value, d.widened()) for value, d in pairs if d is not None and activity.is_differentiable(value)]

    backward = replace(forward.inner(), is_forward=False)
    backward.values.pop(mlir.body(function).arguments[0], None)  # The optional checks have been made.
    needed = activity.needed(trace, [leaf.number for leaf in leaves], [x for x, _ in seeds], inputs=block.arguments)
    adjoints = Adjoints(backward, needed)
    around = trace.operation.block
    earlier = {op.operation for op in around.operations} if g.is_for_nan_checks else set()
    sweep(block, adjoints, seeds)
    for op in around.operations if g.is_for_nan_checks else ():
        for inner in () if op.operation in earlier else mlir.walk(op):
            inner.attributes[IN_GRADIENT] = ir.UnitAttr.get()
    gradients = [
        rounded_at_once(adjoints[node], x.dtype) if activity.is_differentiable(node) else _zero_like(x)
        for node, x in zip(block.arguments, inputs, strict=True)
    ]
    gradients += [rounded_at_once(adjoints[leaf], leaf.type.dtype) for leaf in leaves]
    trace.erase()
    for symbol in own_symbols:
        del g.symbols[symbol]
    return Pullback(results, gradients)


def _zero_like(x: Value) -> Value:
    g = x.builder
    return g.broadcast(0, x.shape, x.dtype) if isinstance(x.type, TensorType) else g.value(0).to(x.dtype)


def _enclosing_function(op: ir.OpView) -> ir.OpView:
    return op if op.operation.name == "func.func" else _enclosing_function(mlir.parent(op))


def _captured(trace: ir.OpView) -> set[ir.Value]:
    """The values from outside that the ops inside read."""
    inside = list(mlir.walk(trace))
    own = {value for op in inside for block in mlir.blocks(op) for value in mlir.arguments(block)}
    return {x for op in inside for x in op.operands} - own - {x for op in inside for x in mlir.results(op)}
