"""Emits a function once more, so that it can say which op made a NaN that matters. This comes after differentiation.

A value may get a shadow, which is an i64 for each element:

| Shadow | The element |
|---|---|
| 0 | is no NaN, and does not come from one |
| 1 | is a NaN that was passed in, or written as a constant |
| `FIRST_KEY - (event << POSITION_BITS) - position` | is, or comes from, the NaN that an op made at that position |

An op that can make a NaN shows the runtime its operands, and where it has made one. The runtime keeps those, and gives
the event its number. Other ops pass on the greatest shadow that they read, which is that of the earliest event. A
`where` passes on only the side that it picks, so what it discards is no error. The runtime is asked for its verdict on
what is returned, stored, passed to an extern, checked or branched on.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch_mlir import ir

from shapescript.dialect import mlir, ops
from shapescript.dialect.autodiff.functions import generics_of, rebuild
from shapescript.dialect.autodiff.marks import IN_GRADIENT, erase_marks
from shapescript.dialect.autodiff.replay import Replay
from shapescript.dialect.builder import Value
from shapescript.dialect.sizes import Size
from shapescript.dialect.transforms.comprehensions import batch_comprehensions
from shapescript.dialect.types import DType, Kind, ScalarType, TensorType

FIRST_KEY, POSITION_BITS = 1 << 62, 38
_ARITHMETIC = ("add", "sub", "mul", "div")  # With a finite constant other than 0, these make no NaN.
_MAKES_NAN = (*_ARITHMETIC, "floordiv", "mod", "pow", "sqrt", "log", "log1p", "sin", "cos")
_TOTALS = {"add": "a sum", "mul": "a product"}
# These only move the elements of so many of their first operands.
_MOVES = dict.fromkeys(("ss.rearrange", "ss.slice", "ss.window", "ss.gather", "ss.cast", "ss.broadcast", "ss.read"), 1)
_MOVES["ss.update"] = 2


@dataclass(frozen=True)
class _Shadow:
    """The key under which the replay keeps a value's shadow. A value that has none has made no NaN of its own."""

    value: ir.Value


def trace_nans(module: ir.Module, is_backward: bool = False, result_count: int | None = None) -> ir.Module:
    """Only the first `result_count` results matter. The others are residuals, which may hold a discarded NaN."""
    erase_marks(module)
    batch_comprehensions(module)
    mlir.clean(module)
    (function,) = mlir.functions(module)
    block, inside = mlir.body(function), list(mlir.walk(function))
    arguments = (ops.from_mlir(op.result.type) for op in inside if op.name == "ss.argument")
    axes = [axis for type_ in arguments if isinstance(type_, TensorType) for axis in type_.axes]
    names = {str(axis.size): axis.name for axis in reversed(axes) if axis.name and axis.size.symbols()}

    def run(replay: Replay, value_checks: Value) -> list[Value]:
        tracer = replace(_Tracer(**vars(replay)), is_backward=is_backward, names=names)
        tracer.values[block.arguments[0]] = value_checks
        results = tracer.block(block)
        stored = [op.operands[0] for op in inside if op.name == "ss.store"]
        tracer.judge([*mlir.yielded(block)[:result_count], *stored], is_last=True)
        return results

    return rebuild(function, "traced", generics_of(function), run)


def _passed(value: Value) -> dict[str, Any]:
    if isinstance(value.type, TensorType):
        return {"kind": "tensor", "dtype": str(value.dtype), "axes": [None] * value.rank}
    return {"kind": str(ScalarType(value.type.kind))}


def _is_harmless(x: Value) -> bool:
    return x.constant is not None and math.isfinite(x.constant) and x.constant != 0


def _as_shadow(type_: TensorType | ScalarType) -> TensorType | ScalarType:
    return TensorType(DType.I64, type_.axes) if isinstance(type_, TensorType) else ScalarType(Kind.INT)


@dataclass
class _Tracer(Replay):
    is_backward: bool = False
    names: Mapping[str, str] = field(default_factory=dict)  # what the parameters call each generic size
    loops: tuple[tuple[ir.Value, str], ...] = ()  # the step and the position of each loop around

    def shadow(self, value: ir.Value) -> Value | None:
        """Gives None if it is sure to be 0."""
        x = self[value]
        if _Shadow(value) in self.values or not x.dtype.is_float:
            return self.values.get(_Shadow(value))
        return x.differs(x).to(DType.I64) if x.constant is None or math.isnan(x.constant) else None

    def shaped(self, shadow: Value | None, like: Value) -> Value:
        whole = self.g.value(0) if shadow is None else shadow
        return self.g.broadcast(whole, like.shape, DType.I64) if isinstance(like.type, TensorType) else whole

    def whole_shadow(self, value: ir.Value) -> Value:
        return self.shaped(self.shadow(value), self[value])

    def is_traced(self, values: Sequence[ir.Value]) -> bool:
        return any(_Shadow(value) in self.values for value in values)

    def greatest(self, shadows: Sequence[Value | None]) -> Value:
        """It is at least 0, though the greatest of no elements is not."""
        return functools.reduce(lambda a, b: a.map("max", b), filter(None, shadows), self.g.value(0))

    def report(self, described: dict[str, Any], values: Sequence[Value]) -> None:
        self.g.create("ss.report", [], values, described=described | {"values": list(map(_passed, values))})

    def judge(self, values: Sequence[ir.Value], is_last: bool = False) -> None:
        """Has the runtime raise its error, if any of the values comes from a NaN that an op made."""
        shadows = [self[_Shadow(value)] for value in values if _Shadow(value) in self.values]
        if shadows or is_last:
            keys = [x.reduce("max", range(x.rank)).squeeze(range(x.rank)) if x.rank else x for x in shadows]
            layout = {"first_key": FIRST_KEY, "position_bits": POSITION_BITS}
            self.report({"report": "verdict", "is_last": is_last} | layout, [self.greatest(keys)])

    def inherit(self, op: ir.OpView, inherited: Value) -> None:
        """For an op that makes no NaN. An integer or a bool still comes from one, as the result of `argmax` does."""
        if self.is_traced(list(op.operands)):
            y = self[op.result]
            shadow = self.g.where(y.differs(y), inherited, 0) if y.dtype.is_float else inherited
            self.values[_Shadow(op.result)] = self.shaped(shadow, y)

    def watch(self, op: ir.OpView, inherited: Value, words: str, follows: Mapping[int, Sequence[int]]) -> None:
        """For an op that can make a NaN. `follows` gives some operands the result's axis for each of their own, or -1."""
        g, y = self.g, self[op.result]
        if not y.dtype.is_float:
            return self.inherit(op, inherited)
        axes = ops.tensor_type(op.result).axes if y.rank else ()
        names = [self.names.get(x.name, x.name) if x.name == str(x.size) else x.name for x in axes]
        described = {
            "report": "nan",
            "where": g.position,
            "callers": ["{}:{}:{}".format(*position) for position in mlir.positions(op.location)[1:]],
            "words": words,
            "axes": [name or (None if axis.size == 1 else "") for name, axis in zip(names, axes, strict=True)],
            "follows": list(map(list, follows.values())),
            "loops": [where for _, where in self.loops],
            "is_backward": self.is_backward or IN_GRADIENT in op.attributes,
        }
        is_nan, is_old = y.differs(y), inherited > 0
        steps = [self[step].to(DType.I64) for step, _ in self.loops]
        self.report(described, [is_nan & ~is_old, *(self[op.operands[i]] for i in follows), *steps])
        key = FIRST_KEY - g.emit("ss.receive", ScalarType(Kind.INT), []) * (1 << POSITION_BITS)
        own = g.where(is_old, inherited, key - g.positions(y.shape) if y.rank else key)
        self.values[_Shadow(op.result)] = self.shaped(g.where(is_nan, own, 0), y)
        return None

    def copy(self, op: ir.OpView, **changed: ir.Attribute) -> None:
        super().copy(op, **changed)
        moved = list(op.operands)[: _MOVES.get(op.operation.name, 0)]
        if self.is_traced(moved):
            operands = [*map(self.whole_shadow, moved), *(self[x] for x in list(op.operands)[len(moved) :])]
            attributes = {name: op.attributes[name] for name in op.attributes}
            type_ = _as_shadow(self[op.result].type)
            self.values[_Shadow(op.result)] = self.g.emit(op.operation.name, type_, operands, **attributes)

    def on_map(self, op: ir.OpView) -> None:
        self.copy(op)
        function, sources, y = mlir.text(op, "function"), list(op.operands), self[op.result]
        is_safe = function in _ARITHMETIC and any(_is_harmless(self[x]) for x in sources)
        if function in _MAKES_NAN and y.dtype.is_float and not is_safe:
            follows = {i: range(self[x].rank) for i, x in enumerate(sources)}
            self.watch(op, self.greatest(list(map(self.shadow, sources))), f"`{function}`", follows)
        elif not self.is_traced(sources) or (function in ("eq", "ne") and sources[0] == sources[1]):
            return  # The second of these is how a program asks whether a value is NaN.
        elif function == "where":
            picked = self.g.where(self[sources[0]], *(self.shadow(x) or 0 for x in sources[1:]))
            self.inherit(op, picked if y.dtype.is_float else self.greatest([picked, self.shadow(sources[0])]))
        else:
            self.inherit(op, self.greatest(list(map(self.shadow, sources))))

    def combined(self, op: ir.OpView, inherited: Value, follows: Mapping[int, Sequence[int]]) -> None:
        if words := _TOTALS.get(mlir.text(op, "function")):
            self.watch(op, inherited, words, follows)
        else:
            self.inherit(op, inherited)

    def spread(self, value: ir.Value, follows: Sequence[int], rank: int) -> Value | None:
        """An operand's shadow along the result's axes."""
        if (shadow := self.shadow(value)) is None:
            return None
        summed = [i for i, axis in enumerate(follows) if axis < 0]
        return (shadow.reduce("max", summed) if summed else shadow).align(follows, rank)

    def on_reduce(self, op: ir.OpView) -> None:
        self.copy(op)
        rank = self[op.result].rank
        follows = [-1 if i in mlir.numbers(op, "axes") else i for i in range(rank)]
        self.combined(op, self.greatest([self.spread(op.operands[0], follows, rank)]), {0: follows})

    def on_contract(self, op: ir.OpView) -> None:
        self.copy(op)
        rank, sides = self[op.result].rank, enumerate(("left_labels", "right_labels"))
        follows = {i: [label if label < rank else -1 for label in mlir.numbers(op, name)] for i, name in sides}
        shadows = [self.spread(op.operands[i], own, rank) for i, own in follows.items()]
        self.watch(op, self.greatest(shadows), "a sum of products", follows)

    def on_scan(self, op: ir.OpView) -> None:
        self.copy(op)
        self.combined(op, self.whole_shadow(op.operands[0]).scan("max", 1), {0: [0, -1, 2]})

    def on_scatter(self, op: ir.OpView) -> None:
        self.copy(op)
        (target, ids, rows), function = op.operands, "replace" if mlir.text(op, "function") == "replace" else "max"
        inherited = self.whole_shadow(target).scatter(function, self[ids], self.whole_shadow(rows))
        self.combined(op, inherited, {0: [0, 1], 2: [-1, 1]})

    def on_claim(self, op: ir.OpView) -> None:
        self.judge([op.operands[0]])
        self.copy(op)

    def on_extern(self, op: ir.OpView) -> None:
        self.judge(list(op.operands))
        self.copy(op)

    def with_shadows(self, block: ir.Block) -> list[Value]:
        """Emits a block. Gives the shadows of what it yields, and then those values, as a loop's flag must be last."""
        values = self.block(block)
        return [*map(self.whole_shadow, mlir.yielded(block)), *values]

    def take(self, old: Sequence[ir.Value], new: Sequence[Value]) -> None:
        self.values |= zip([*map(_Shadow, old), *old], new, strict=True)

    def on_if(self, op: ir.OpView) -> None:
        self.judge([op.operands[0]])
        then, otherwise = (functools.partial(self.side, block) for block in mlir.blocks(op))
        self.take(mlir.results(op), self.g.branch(self[op.operands[0]], then, otherwise))

    def side(self, block: ir.Block) -> list[Value]:
        return replace(self, values=dict(self.values), symbols=dict(self.symbols)).with_shadows(block)

    def on_for(self, op: ir.OpView) -> None:
        loops = (*self.loops, (self.step_of(op), self.g.position))

        def step(counter: Size, carried: list[Value]) -> list[Value]:
            inner = replace(self, values=dict(self.values), symbols=dict(self.symbols), loops=loops)
            inner.name(mlir.body(op).operations[0], counter)
            inner.take(mlir.carried(op), carried)
            return inner.with_shadows(mlir.body(op))

        initial = [*map(self.whole_shadow, mlir.initial(op)), *(self[x] for x in mlir.initial(op))]
        count = self.size(ops.size_of(mlir.upper_bound(op)))
        self.take(mlir.results(op), self.g.loop("t", count, initial, step, breaks="breaks" in op.attributes))

    def step_of(self, loop: ir.OpView) -> ir.Value:
        """A backward pass goes through the steps in reverse. Its loop's second symbol is the forward pass's step."""
        counter, *others = (op for op in mlir.body(loop).operations if op.name == "ss.symbol")
        for op in others[:1]:
            is_size = mlir.defined_by(op.operands[0], "ss.size") is not None
            line = ops.size_of(op.operands[0]).linear(ops.symbol_of(counter)) if is_size else None
            is_marked = any(IN_GRADIENT in inner.attributes for inner in mlir.body(loop).operations)
            if line and line[0] == -1 and (self.is_backward or is_marked):
                return op.result
        return counter.result
