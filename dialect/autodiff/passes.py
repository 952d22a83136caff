"""Makes the two entries of a function that is trained through.

| Entry | Takes | Gives |
|---|---|---|
| forward | the arguments | the results, every size, and the values that backward reads |
| backward | the arguments, every size, those values, and gradients of results | gradients of arguments |

Both replay the function. Backward takes whatever `replay.possible_residuals` names as an argument, and the arguments that are
still read once it is pruned are the ones that forward keeps.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from torch_mlir import ir

from shapescript.dialect import mlir, ops, sizes
from shapescript.dialect.autodiff import activity
from shapescript.dialect.autodiff.adjoints import Adjoints
from shapescript.dialect.autodiff.chains import mark_chains
from shapescript.dialect.autodiff.replay import Key, Replay, possible_residuals, sink_postponed
from shapescript.dialect.autodiff.sweep import sweep
from shapescript.dialect.builder import Builder, Value
from shapescript.dialect.sizes import Size, Symbol
from shapescript.dialect.transforms.comprehensions import batch_comprehensions
from shapescript.dialect.transforms.pruning import prune
from shapescript.dialect.types import DType, Kind, ScalarType, TensorType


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
    mark_chains(function := mlir.functions(module)[0])
    return function


def _symbol_ops(function: ir.OpView) -> list[ir.OpView]:
    return [op for op in mlir.body(function).operations if "symbol" in op.attributes]


def _results(function: ir.OpView) -> list[ir.Value]:
    return list(mlir.terminator(mlir.body(function)).operands)


def _build(
    function: ir.OpView, role: str, symbols: Sequence[ir.OpView], run: Callable[[Replay, Value], list[Value]]
) -> ir.Module:
    """A module with a function that has a generic size for each of `symbols`."""
    module, externs = ir.Module.create(), [op.operation for op in mlir.walk(function) if op.name == "ss.extern"]
    replay = Replay(Builder(), role == "forward", externs)

    def body(value_checks: Value, generics: list[Size]) -> list[Value]:
        for op, size in zip(symbols, generics, strict=True):
            replay.name(op, size)
        return run(replay, value_checks)

    with ir.InsertionPoint(module.body), function.location:
        new = replay.g.function(
            f"{mlir.function_name(function)}_{role}", [mlir.text(op, "symbol")[0] for op in symbols], body
        )
    if "ss.schedule" in function.attributes:
        new.attributes["ss.schedule"] = function.attributes["ss.schedule"]
    prune(new)
    sink_postponed(mlir.body(new))
    return module


def _rounded_at_once(total: Value, dtype: DType) -> Value:
    """Right after the op that makes it, the rounding joins that op's kernel."""
    with ir.InsertionPoint.after(mlir.owner(total.ir)):
        return total.to(dtype)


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
        return [_rounded_at_once(adjoints[leaf], leaf.type.dtype) for leaf in leaves]

    module = _build(function, "backward", symbols, run)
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

    return _build(function, "forward", symbols[: len(block.arguments) - 1], run)


def backward_entry(module: ir.Module, wanted: Collection[int], given: Collection[int]) -> Backward:
    """`given` numbers the results that have gradients."""
    function = _prepared(module)
    return _backward(function, wanted, given, _residuals(function, wanted))


def erase_marks(module: ir.Module) -> None:
    """Removes `detach` and `derivative`, which mean something only to the gradient."""
    for function in mlir.functions(module):
        g = Builder.resume(function)
        for op in list(mlir.walk(function))[1:]:
            if op.name == "ss.map" and mlir.text(op, "function") in ("detach", "derivative"):
                with ir.InsertionPoint(op), op.location:
                    op.result.replace_all_uses_with(g.conform(g.wrap(op.operands[0]), ops.from_mlir(op.result.type)).ir)
