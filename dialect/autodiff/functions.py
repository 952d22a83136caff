"""Differentiation and batching as passes from one `ss` function to another. Each can be applied to any one's result.

| Pass | Takes, after the function's own arguments | Gives |
|---|---|---|
| `vjp` | a gradient for each of the given results | the gradient of each wanted leaf |
| `jvp` | a tangent for each wanted leaf | the tangent of each result that is a float tensor |
| `batch` | nothing, but the chosen leaves have one more axis in front, whose size is a new last generic | the results, with that axis |

A leaf in a list stands for every element's, so its gradient or tangent has the list's length as a first axis. Each new
argument is a new leaf. The function may not call an extern, store to an argument, or return a size of its own making.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch_mlir import ir

from shapescript.dialect import mlir, ops, sizes
from shapescript.dialect.autodiff import activity
from shapescript.dialect.autodiff.activity import Leaf
from shapescript.dialect.autodiff.marks import HAS_PULLBACK
from shapescript.dialect.autodiff.pullback import pull_back
from shapescript.dialect.autodiff.replay import Replay, pushed, sink_postponed
from shapescript.dialect.builder import Builder, Value
from shapescript.dialect.sizes import ONE, ZERO, Size
from shapescript.dialect.transforms.comprehensions import batch_comprehensions
from shapescript.dialect.transforms.pruning import prune
from shapescript.dialect.types import Axis, TensorType

SLOTS, LEAVES = "ss.slots", "ss.leaves"  # how many argument slots, and how many leaves, a function takes


def rebuild(
    function: ir.OpView,
    role: str,
    symbols: Sequence[ir.OpView],
    run: Callable[[Replay, Value], list[Value]],
    is_forward: bool = True,
    new_generics: Sequence[str] = (),
) -> ir.Module:
    """Makes a module with a function that has a generic size for each of `symbols`. `run` emits its body."""
    module, externs = ir.Module.create(), [op.operation for op in mlir.walk(function) if op.name == "ss.extern"]
    replay = Replay(Builder(), is_forward, externs)

    def body(value_checks: Value, generics: list[Size]) -> list[Value]:
        for op, size in zip(symbols, generics, strict=False):
            replay.name(op, size)
        return run(replay, value_checks)

    hints = [*(mlir.text(op, "symbol")[0] for op in symbols), *new_generics]
    with ir.InsertionPoint(module.body), function.location:
        new = replay.g.function(f"{mlir.function_name(function)}_{role}", hints, body)
    if "ss.schedule" in function.attributes:
        new.attributes["ss.schedule"] = function.attributes["ss.schedule"]
    if HAS_PULLBACK in new.attributes:
        del new.attributes[HAS_PULLBACK]
    prune(new)
    sink_postponed(mlir.body(new))
    return module


class Transformed(NamedTuple):
    module: ir.Module
    extras: list[TensorType]  # the arguments that the pass has added
    leaves: list[int]  # those of the wanted leaves that the function reads, which alone have a gradient or a tangent


@dataclass
class _Source:
    """The function that is being transformed, as the new function sees it."""

    function: ir.OpView
    replay: Replay
    extras: list[TensorType] = field(default_factory=list)
    found: list[int] = field(default_factory=list)

    @property
    def slots(self) -> Size:
        return self.replay.size(sizes.parse(mlir.text(self.function, SLOTS))) + len(self.extras)

    @property
    def leaf_count(self) -> int:
        return mlir.number(self.function, LEAVES) + len(self.extras)

    @property
    def result_types(self) -> list[TensorType | None]:
        types = map(self.replay.type, mlir.yielded(mlir.body(self.function)))
        return [TensorType(x.dtype, x.axes) if isinstance(x, TensorType) else None for x in types]

    def call(self, replay: Replay | None = None) -> list[Value]:
        return (replay or self.replay.inner()).block(mlir.body(self.function))

    def take(self, type_: TensorType) -> Value:
        """Adds an argument."""
        leaf = {"number": self.leaf_count, "positions": [], "lengths": []}
        value = self.replay.g.argument(self.slots, type_, leaf=leaf)
        self.extras.append(type_)
        return value

    def leaves(self, numbers: Collection[int]) -> list[Leaf]:
        """Those of the leaves that the function reads. The gradient of any other is zero, and is left out."""
        found = {leaf.number: leaf for leaf in read_leaves(self.function)}
        types = {n: self.replay.type(found[n].type) for n in sorted(numbers) if n in found}
        self.found = list(types)
        return [Leaf(n, TensorType.of(x.dtype, x.shape)) for n, x in types.items() if isinstance(x, TensorType)]


def read_leaves(function: ir.OpView) -> list[Leaf]:
    """The float tensors among the arguments that a function reads."""
    arguments = (op for op in mlir.walk(function) if op.name == "ss.argument" and activity.is_differentiable(op.result))
    return sorted({activity.leaf_of(op)[0] for op in arguments}, key=lambda leaf: leaf.number)


def _transform(
    module: ir.Module, role: str, run: Callable[[_Source], list[Value]], new_generics: Sequence[str] = ()
) -> Transformed:
    batch_comprehensions(module)
    mlir.clean(module)
    (function,), made = mlir.functions(module), list[_Source]()
    block = mlir.body(function)

    def body(replay: Replay, value_checks: Value) -> list[Value]:
        replay.values[block.arguments[0]] = value_checks
        made.append(_Source(function, replay))
        return run(made[0])

    result = rebuild(function, role, generics_of(function), body, new_generics=new_generics)
    (new,) = mlir.functions(result)
    new.attributes[SLOTS] = ir.StringAttr.get(str(made[0].slots))
    new.attributes[LEAVES] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), made[0].leaf_count)
    mlir.clean(result)
    return Transformed(result, made[0].extras, made[0].found)


def generics_of(function: ir.OpView) -> list[ir.OpView]:
    """The `ss.symbol` of each generic size."""
    return list(mlir.body(function).operations)[: len(mlir.body(function).arguments) - 1]


def erase_prints(module: ir.Module) -> None:
    """A derivative runs the function again, after a call that has printed already."""
    for op in [op for op in mlir.walk(module.operation) if op.operation.name == "ss.report"]:
        op.erase()


def obstacle(module: ir.Module) -> str | None:
    """Says why these passes cannot take a function, if they cannot."""
    (function,) = mlir.functions(module)
    for op in mlir.walk(function):
        if problem := {"ss.extern": "calls an `extern`", "ss.store": "has a `mut` parameter"}.get(op.operation.name):
            return f"it {problem}"
    shapes = (getattr(ops.from_mlir(value.type), "shape", ()) for value in mlir.yielded(mlir.body(function)))
    used = {symbol for shape in shapes for size in shape for symbol in size.symbols()}
    return (
        None if used <= set(map(ops.symbol_of, generics_of(function))) else "the shape of its result depends on values"
    )


def vjp(module: ir.Module, wanted: Collection[int], given: Collection[int]) -> Transformed:
    def run(source: _Source) -> list[Value]:
        seeds = [source.take(x) if x and i in given else None for i, x in enumerate(source.result_types)]
        return pull_back(source.replay.g, [], lambda _: source.call(), lambda _: seeds, source.leaves(wanted)).gradients

    return _transform(module, "vjp", run)


def jvp(module: ir.Module, wanted: Collection[int]) -> Transformed:
    """A gradient is linear in the gradients of the results, so its own gradient with respect to those is the tangent."""

    def run(source: _Source) -> list[Value]:
        g, leaves = source.replay.g, source.leaves(wanted)
        tangents = [source.take(leaf.type) for leaf in leaves]
        types = [x if x and x.dtype.is_float else None for x in source.result_types]

        def gradients(stand_ins: list[Value]) -> list[Value]:
            rest = iter(stand_ins)
            seeds = [next(rest) if x else None for x in types]
            return pull_back(g, [], lambda _: source.call(), lambda _: seeds, leaves).gradients

        zeros = [g.broadcast(0.0, x.shape, x.dtype) for x in types if x]
        return pull_back(g, zeros, gradients, lambda _: tangents).gradients

    return _transform(module, "jvp", run)


@dataclass
class _Sample(Replay):
    """Replays a function on one row of the batched leaves."""

    batched: Collection[int] = ()
    count: Size = ZERO
    row: Size = field(default=ZERO)

    def on_argument(self, op: ir.OpView) -> None:
        type_, leaf = self.type(op.result), self.leaf(op) if "leaf" in op.attributes else {}
        if not isinstance(type_, TensorType) or leaf.get("number") not in self.batched:
            return super().on_argument(op)
        whole = type_.with_axes([Axis(self.count), *type_.axes])
        rows = self.g.argument(self.size(ops.size_of(op.operands[0])), whole, leaf=leaf)
        self.values[op.result] = rows.narrow(0, self.row, ONE).squeeze([0])
        return None


def batch(module: ir.Module, batched: Collection[int]) -> Transformed:
    """Wraps the function in a comprehension. If that cannot be turned into ops on whole tensors, it stays a loop."""

    def run(source: _Source) -> list[Value]:
        g = source.replay.g
        count = Size.of(list(g.symbols)[-1])

        def step(row: Size, stacks: list[Value]) -> list[Value]:
            sample = replace(_Sample(**vars(source.replay.inner())), batched=batched, count=count, row=row)
            return [pushed(stack, value, row) for stack, value in zip(stacks, source.call(sample), strict=True)]

        types = map(source.replay.type, mlir.yielded(mlir.body(source.function)))
        empty = [g.broadcast(0, [count, *getattr(x, "shape", ())], x.dtype) for x in types]
        return g.loop("i", count, empty, step, independent=True)

    result = _transform(module, "batch", run, new_generics=["b"])
    batch_comprehensions(result.module)
    mlir.clean(result.module)
    return result
