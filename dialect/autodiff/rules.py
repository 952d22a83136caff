"""The derivative of each op that has no region.

A rule takes the op, the gradient `d` of its result, and its operands. It adds to the operands' gradients through
`Adjoints`. Gradients are held in the working dtype, so a narrow float is rounded only where it meets a contraction.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from torch_mlir import ir

from shapescript.dialect import mlir, ops
from shapescript.dialect.autodiff.activity import leaf_of
from shapescript.dialect.autodiff.adjoints import Adjoints
from shapescript.dialect.autodiff.chain_rules import ChainRules
from shapescript.dialect.autodiff.chains import ends_chain, is_transient
from shapescript.dialect.autodiff.gathers import gather_gradient, is_part, places_before
from shapescript.dialect.autodiff.replay import Replay, outlives_step
from shapescript.dialect.builder import Builder, Value
from shapescript.dialect.lines import Line
from shapescript.dialect.sizes import ONE, ZERO, Size
from shapescript.dialect.types import DType, TensorType

Partial = Callable[..., Value]
_FEW_PIECES = 8


def _zero(d: Value, *_: Value) -> Value:
    return d.builder.broadcast(0.0, d.shape, d.dtype)


def _share(d: Value, loses: Value, ties: Value) -> Value:
    return d.builder.where(loses, 0.0, d.builder.where(ties, d * 0.5, d))


def _rounded(x: Value, y: Value) -> Value:
    """An operand of `y` in the working dtype, with the value that a comparison in `y`'s dtype sees."""
    return (x if isinstance(x.type, TensorType) else x.builder.broadcast(x, y.shape, y.dtype)).widened()


def _narrowed(d: Value, dtype: DType) -> Value:
    """A gradient that came in this dtype is read as it came, with no copy."""
    op = mlir.defined_by(d.ir, "ss.map")
    if op is not None and mlir.text(op, "function") == "convert" and d.dtype is dtype.working:
        source = d.builder.wrap(op.operands[0])
        return source if source.dtype is dtype else d.to(dtype)
    return d.to(dtype)


# For each operand of a function, its gradient from that of the result `y`, and from the operands.
_PARTIALS: dict[str, Sequence[Partial | None]] = {
    "convert": [lambda d, y, x: d],
    "add": [lambda d, y, a, b: d] * 2,
    "sub": [lambda d, y, a, b: d, lambda d, y, a, b: -d],
    "mul": [lambda d, y, a, b: d * b, lambda d, y, a, b: d * a],
    "div": [lambda d, y, a, b: d / b, lambda d, y, a, b: -d * (y / b)],
    "mod": [lambda d, y, a, b: d, lambda d, y, a, b: -d * (a // b)],
    "pow": [
        lambda d, y, a, b: d.builder.where(b.equals(0), 0.0, d * (b * a.map("pow", b - 1))),
        lambda d, y, a, b: d * d.builder.where(a.equals(0) & (b >= 0), 0.0, y * a.map("log")),
    ],
    "max": [lambda d, y, a, b: _share(d, a < b, a.equals(b)), lambda d, y, a, b: _share(d, b < a, a.equals(b))],
    "min": [lambda d, y, a, b: _share(d, a > b, a.equals(b)), lambda d, y, a, b: _share(d, b > a, a.equals(b))],
    "neg": [lambda d, y, x: -d],
    "abs": [lambda d, y, x: d * ((x > 0).to(d.dtype) - (x < 0).to(d.dtype))],
    "sqrt": [lambda d, y, x: d / (y * 2.0)],
    "exp": [lambda d, y, x: d * y],
    "expm1": [lambda d, y, x: d * (y + 1.0)],
    "log": [lambda d, y, x: d / x],
    "log1p": [lambda d, y, x: d / (x + 1.0)],
    "sin": [lambda d, y, x: d * x.map("cos")],
    "cos": [lambda d, y, x: -d * x.map("sin")],
    "tanh": [lambda d, y, x: d * (1.0 - y * y)],
    "erf": [lambda d, y, x: d * ((-(x * x)).map("exp") * (2 / math.sqrt(math.pi)))],
    "where": [None, lambda d, y, c, a, b: d.builder.where(c, d, 0.0), lambda d, y, c, a, b: d.builder.where(c, 0.0, d)],
    "derivative": [
        lambda d, y, value, x, derivative: d,
        lambda d, y, value, x, derivative: (
            d.builder.where(derivative, d, 0.0) if derivative.dtype is DType.BOOL else d * derivative
        ),
        None,
    ],
    "floordiv": [_zero] * 2,
    **{name: [_zero] for name in ("floor", "ceil", "round")},
}


class Rules:
    """The method `map` is the rule of `ss.map`, and so on."""

    def __init__(self, replay: Replay, adjoints: Adjoints) -> None:
        self.g: Builder = replay.g
        self.replay, self.adjoints, self.chain = replay, adjoints, ChainRules(replay.g, adjoints)

    def apply(self, op: ir.OpView, d: Value) -> None:
        self.chain.gradients[op.result] = d
        getattr(self, op.name.removeprefix("ss."))(op, d, *(self.replay[value] for value in op.operands))

    def sizes(self, values: Sequence[ir.Value]) -> list[Size]:
        return [self.replay.size(ops.size_of(value)) for value in values]

    def argument(self, op: ir.OpView, d: Value, *_: Value) -> None:
        """Of a list's element."""
        leaf, positions = leaf_of(op)
        rank, starts = leaf.type.rank, [*map(self.replay.size, positions), *[ZERO] * d.rank]
        self.adjoints.add_window(leaf, d.align(range(len(positions), rank), rank), starts, [1] * rank)

    def map(self, op: ir.OpView, d: Value, *operands: Value) -> None:
        function, y = mlir.text(op, "function"), self.replay[op.result]
        wide = [_rounded(x, y) if function in ("max", "min", "pow") else x.widened() for x in operands]
        for i, (source, partial) in enumerate(zip(op.operands, _PARTIALS[function], strict=True)):
            if not partial or not self.adjoints.needs(source):
                continue
            if not is_transient(op.result):
                self.adjoints.add(source, partial(d, y.widened(), *wide))
            elif whole := self.chain.of_statistic(op, i):
                self.adjoints.add(source, whole)
            else:
                self.chain.add(source, partial(d, y.widened(), *wide))

    def broadcast(self, op: ir.OpView, d: Value, *_: Value) -> None:
        if self.adjoints.needs(op.operands[0]):
            (self.chain if is_transient(op.result) else self.adjoints).add(op.operands[0], d)

    def cast(self, op: ir.OpView, d: Value, x: Value, *_: Value) -> None:
        self.adjoints.add(op.operands[0], d.cast(x.shape))

    def rearrange(self, op: ir.OpView, d: Value, *_: Value) -> None:
        source, result, factors = ops.pattern_of(op)
        sizes = {label: self.replay.size(size) for label, size in factors.items()}
        self.adjoints.add(op.operands[0], d.rearrange(result, source, sizes))

    def reduce(self, op: ir.OpView, d: Value, x: Value) -> None:
        function, axes, where = mlir.text(op, "function"), mlir.numbers(op, "axes"), self.g.where
        if function == "mul":  # The product of the others, which dividing would lose at a zero.
            is_zero = x.equals(0)
            zeros, factors = is_zero.to(DType.I64).reduce("add", axes), where(is_zero, 1.0, x)
            d = d * where(zeros.equals(is_zero.to(DType.I64)), factors.reduce("mul", axes) / factors, 0.0)
        elif function != "add":  # Ties share alike.
            wins = x.equals(self.replay[op.result]).to(d.dtype)
            d = d / wins.reduce("add", axes) * wins
        self.adjoints.add(op.operands[0], d)

    def contract(self, op: ir.OpView, d: Value, *operands: Value) -> None:
        d = _narrowed(d, operands[0].dtype)
        for i, source in enumerate(op.operands):
            if (op.result, i) in self.adjoints.after_loop:
                self.adjoints.after_loop[op.result, i] = d, operands[1 - i]
            elif self.adjoints.needs(source):
                self.factor(op, i, d, operands[1 - i])

    def factor(self, op: ir.OpView, i: int, d: Value, other: Value) -> None:
        """Of a contraction's operand `i`. `d` and the other operand may both have a first axis more, which is summed."""
        own, theirs = [mlir.numbers(op, name) for name in ("left_labels", "right_labels")][:: -1 if i else 1]
        out, steps = range(ops.tensor_type(op.result).rank), [-1] * (other.rank - len(theirs))
        if is_transient(op.result):
            return self.chain.add_contraction(op.operands[i], d, out, other, theirs, own)
        if ends_chain(op) and i == 1:
            return self.chain.add_contraction(op.operands[i], other, theirs, d, out, own)
        shared = [label for label in own if label in out or label in theirs]
        pair = [(d, [*steps, *out]), (other, [*steps, *theirs])][:: -1 if i else 1]
        product = self.g.contract(*pair[0], *pair[1], shared)
        return self.adjoints.add(op.operands[i], product.align([own.index(label) for label in shared], len(own)))

    def slice(self, op: ir.OpView, d: Value, x: Value, *_: Value) -> None:
        starts = self.sizes(op.operands[1 : 1 + x.rank])
        cut = [i for i in range(x.rank) if d.shape[i] != x.shape[i] or starts[i] != 0]
        if len(cut) == 1 and d.shape[cut[0]] == 1 and 0 < (x.shape[cut[0]].literal or 0) <= _FEW_PIECES:
            # The pieces of a `split` are put together elementwise, which fuses.
            is_here = self.g.iota(x.shape[cut[0]], cut[0], x.rank).equals(starts[cut[0]])
            self.adjoints.add(op.operands[0], self.g.where(is_here, d, 0.0))
        else:
            self.adjoints.add_window(op.operands[0], d, starts, mlir.numbers(op, "steps"))

    def update(self, op: ir.OpView, d: Value, target: Value, source: Value, *_: Value) -> None:
        starts, steps, zeros = self.sizes(op.operands[2:]), mlir.numbers(op, "steps"), _zero(source.widened())
        if self.adjoints.needs(op.operands[1]):
            part = d.slice(starts, source.shape, steps)
            # The window is cleared in place only once nothing reads it. If more is to be added, it is copied out first.
            if len(mlir.users(op.operands[0])) > 1:
                part = zeros.update(part, [ZERO] * d.rank, [1] * d.rank)
            self.adjoints.add(op.operands[1], part)
        if self.adjoints.needs(op.operands[0]):
            cleared = d.update(zeros, starts, steps)
            self.replay.postpone(mlir.owner(cleared.ir))
            self.adjoints.add(op.operands[0], cleared)

    def gather(self, op: ir.OpView, d: Value, x: Value, *indices: Value) -> None:
        rest = iter(indices)
        places: list[int | Value] = [next(rest) if i < 0 else i for i in mlir.numbers(op, "follows")]
        self._read(op, d, x, places, None)

    def window(self, op: ir.OpView, d: Value, x: Value, *_: Value) -> None:
        lines = [line.with_sizes(self.replay.size) for line in ops.lines_of(op)]
        self._read(op, d, x, self.g.places(lines, x.shape, d.shape), lines)

    def _read(self, op: ir.OpView, d: Value, x: Value, places: list[int | Value], lines: list[Line] | None) -> None:
        source, in_place = op.operands[0], outlives_step(op.operands[0], op) and is_part(d.shape, x.shape)
        # A view's own gradient would be as large as the view. Behind an outer one is a sum that this block lacks.
        while (
            in_place and (view := mlir.defining_op(source)) is not None and view.operation.block == op.operation.block
        ):
            if (before := places_before(view, d, places, self.replay.size)) is None:
                break
            source, places = view.operands[0], before
        shape = self.adjoints.type(source).shape
        self.adjoints.change(source, lambda total: gather_gradient(d, places, lines, shape, total, in_place))

    def scatter(self, op: ir.OpView, d: Value, target: Value, ids: Value, rows: Value) -> None:
        function, places = mlir.text(op, "function"), ids.align([0], 2)
        assert function != "max"
        taken = d.take(0, places, padded=True)
        if function == "replace":  # Of the rows with one id, only the last is in the result.
            order = self.g.iota(ids.shape[0], 0, 2)
            last = self.g.broadcast(-1, [d.shape[0], ONE]).scatter("max", ids, order)
            taken = self.g.where(last.take(0, places, padded=True).equals(order), taken, 0.0)
            d = d.scatter("replace", ids, _zero(taken))
        self.adjoints.add(op.operands[0], d)
        self.adjoints.add(op.operands[2], taken)

    def scan(self, op: ir.OpView, d: Value, x: Value) -> None:
        backwards = self.g.value(d.shape[1] - 1) - self.g.iota(d.shape[1], 1, 3)
        assert mlir.text(op, "function") == "add"
        self.adjoints.add(op.operands[0], d.take(1, backwards).scan("add", 1).take(1, backwards))
