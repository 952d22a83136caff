"""Makes the two entries of a function that PyTorch's autograd trains through.

| Entry | Takes | Gives |
|---|---|---|
| forward | the arguments | the results, every size, and the residuals |
| backward | the arguments, every size, the residuals, and gradients of results | gradients of arguments |

Both replay the function. Backward first takes every possible residual as an argument. Those that it still reads once it
is pruned are the ones that forward must return. For `tanh(x @ w)`, that is the contraction's result:

    forward:   %2 = ss.contract %x, %w         backward:  %3 = ss.map tanh %2
               %3 = ss.map tanh %2                        %4 = %d * (1 - %3 * %3)
               return %3, <n>, %2                         return ss.contract %x, %4
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch_mlir import ir

from shapescript.dialect import mlir, sizes
from shapescript.dialect.autodiff import activity
from shapescript.dialect.autodiff.adjoints import Adjoints
from shapescript.dialect.autodiff.chains import mark_chains
from shapescript.dialect.autodiff.functions import rebuild
from shapescript.dialect.autodiff.pullback import rounded_at_once
from shapescript.dialect.autodiff.replay import Key, Replay, possible_residuals
from shapescript.dialect.autodiff.sweep import sweep
from shapescript.dialect.builder import Builder, Value
from shapescript.dialect.sizes import Size, Symbol
from shapescript.dialect.transforms.comprehensions import batch_comprehensions
from shapescript.dialect.types import Kind, ScalarType, TensorType


@dataclass(frozen=True)
class Backward:
    module: ir.Module
    symbols: list[Symbol]  # The function's generic sizes come first, then those that it made.
    extras: list[TensorType | ScalarType]  # the arguments that follow the function's own
    given: list[int]  # the results whose gradients it takes
    leaves: list[int]  # the leaves whose gradients it gives


def _prepared(module: ir.Module) -> ir.OpView:
    """The other rewrites come after the gradient: a masked reduction computes places whose derivative may be infinite."""
    batch_comprehensions(module)
    mlir.clean(module)
    function = mlir.functions(module)[0]
    mark_chains(Builder.resume(function), function)
    return function


def _symbol_ops(function: ir.OpView) -> list[ir.OpView]:
    return [op for op in mlir.body(function).operations if "symbol" in op.attributes]


def _results(function: ir.OpView) -> list[ir.Value]:
    return list(mlir.terminator(mlir.body(function)).operands)


def _apart_from(value: Value, results: Sequence[Value]) -> Value:
    """A value that is both a residual and a result needs two tensors. A copy that is an op joins the kernel that makes it."""
    for result in (result.ir for result in results if value.rank):
        while result != value.ir and (view := mlir.defined_by(result, "ss.cast", "ss.rearrange")) is not None:
            result = view.operands[0]
        if result == value.ir:
            with ir.InsertionPoint.after(mlir.owner(value.ir)):
                return value.map("convert")
    return value


def _backward(
    function: ir.OpView, wanted: Collection[int], given: Collection[int], residuals: Sequence[Key]
) -> Backward:
    block, symbols, results = mlir.body(function), _symbol_ops(function), _results(function)
    seeds = {i: v for i, v in enumerate(results) if activity.is_differentiable(v) and i in given}
    needed = activity.needed(function, wanted, seeds.values())
    leaves = sorted((node for node in needed if isinstance(node, activity.Leaf)), key=lambda leaf: leaf.number)
    names: list[Symbol] = []
    extras: list[TensorType | ScalarType] = []

    def run(replay: Replay, value_checks: Value) -> list[Value]:
        g, first = replay.g, replay.size(sizes.parse(mlir.text(function, "ss.slots")))
        names.extend(g.symbols)
        extras.extend(ScalarType(Kind.INT, Size.of(symbol)) for symbol in names)

        def take(key: Key) -> Value:
            extras.append(replay.type(key))
            return g.argument(first + len(extras) - 1, extras[-1])

        for number, key in enumerate(possible_residuals(function)):
            # What is not a residual is not read either, so any slot will do.
            replay.values[key] = take(key) if key in residuals else g.argument(first, replay.type(key))
            mlir.owner(replay.values[key].ir).attributes["residual"] = mlir.integers([number])
        gradients = [(value, take(value).widened()) for value in seeds.values()]
        replay.run(op for op in block.operations if not mlir.blocks(op))
        adjoints = Adjoints(replay, needed)
        sweep(block, adjoints, gradients)
        return [rounded_at_once(adjoints[leaf], leaf.type.dtype) for leaf in leaves]

    module = rebuild(function, "backward", symbols, run, is_forward=False)
    return Backward(module, names, extras, list(seeds), [leaf.number for leaf in leaves])


def _residuals(function: ir.OpView, wanted: Collection[int]) -> list[Key]:
    keys, trial = possible_residuals(function), _backward(function, wanted, range(len(_results(function))), []).module
    return [
        keys[n]
        for n in sorted(
            mlir.numbers(op, "residual")[0] for op in mlir.walk(trial.operation) if "residual" in op.attributes
        )
    ]


def forward_entry(module: ir.Module, wanted: Collection[int]) -> ir.Module:
    """`wanted` numbers the leaves whose gradients will be asked for."""
    function = _prepared(module)
    block, symbols, residuals = mlir.body(function), _symbol_ops(function), _residuals(function, wanted)

    def run(replay: Replay, value_checks: Value) -> list[Value]:
        replay.values[block.arguments[0]] = value_checks
        for name, externs in (("wanted", True), ("surely_wanted", False)):
            replay.tracked[name] = activity.needed(function, wanted, _results(function), externs)
        results = replay.block(block)
        made = [replay[op.results[0]] for op in symbols]
        return [*results, *made, *(_apart_from(replay[key], results) for key in residuals)]

    return rebuild(function, "forward", symbols[: len(block.arguments) - 1], run)


def backward_entry(module: ir.Module, wanted: Collection[int], given: Collection[int]) -> Backward:
    """`given` numbers the results that have gradients."""
    function = _prepared(module)
    return _backward(function, wanted, given, _residuals(function, wanted))
