"""Lowers the body of an `ss` function to StableHLO, op by op."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping, Sequence

from torch_mlir import ir

from shapescript.dialect import mlir, ops, scalars, sizes
from shapescript.dialect.builder import operand_dtype
from shapescript.dialect.lines import Line
from shapescript.dialect.sizes import ZERO, Size, Symbol
from shapescript.dialect.types import DType, TensorType
from shapescript.lowering.errors import Inexpressible
from shapescript.lowering.stablehlo import contractions, elementwise, indexing, primitives
from shapescript.lowering.stablehlo.bounds import Unbounded
from shapescript.lowering.stablehlo.builder import HloBuilder, HloValue
from shapescript.lowering.stablehlo.checks import Doomed, Status
from shapescript.lowering.stablehlo.contractions import Labelled

_MOST_UNROLLED = 1024  # steps of a loop over a list


def position_of(op: ir.OpView) -> str:
    """The `file:line:column` of an op."""
    return "{}:{}:{}".format(*mlir.positions(op.location)[0])


def _has_checks(op: ir.OpView) -> bool:
    return any(inner.name == "ss.claim" for inner in mlir.walk(op))


def _list_places(argument: ir.OpView) -> tuple[int, list[Size], list[Size]]:
    """The number of an argument's leaf, its position in each list around it, and the lengths of those lists."""
    leaf = json.loads(mlir.text(argument, "leaf"))
    return leaf["number"], list(map(sizes.parse, leaf["positions"])), list(map(sizes.parse, leaf["lengths"]))


def _steps_through_list(loop: ir.OpView) -> bool:
    """Whether the element of a list that a step reads depends on the step."""
    inside = list(mlir.walk(loop))
    own = {ops.symbol_of(op) for op in inside if "symbol" in op.attributes and mlir.parent(op) == loop}
    places = (place for op in inside if op.name == "ss.argument" for place in _list_places(op)[1])
    return any(own.intersection(place.symbols()) for place in places)


class BodyLowering:
    """The method `ss_map` lowers `ss.map`, and so on. Each returns the op's result, or a list of its results.

    `leaves` has the function's arguments by the number of their leaf. A leaf in a list has one for each element.
    """

    def __init__(self, h: HloBuilder, status: Status, leaves: Mapping[int, Sequence[HloValue]]) -> None:
        self.h, self.status, self.leaves = h, status, leaves
        self.values: dict[ir.Value, HloValue] = {}
        self.fixed: dict[Symbol, Size] = {}  # the symbols that have turned out to be numbers, or other fixed sizes

    def size(self, size: Size) -> Size:
        return size.substitute(self.fixed) if any(symbol in self.fixed for symbol in size.symbols()) else size

    def lengths(self, value: ir.Value) -> list[Size]:
        """The true shape of an `ss` value, which its buffer may exceed."""
        type_ = ops.from_mlir(value.type)
        return list(map(self.size, type_.shape)) if isinstance(type_, TensorType) else []

    def shape(self, value: ir.Value) -> tuple[Size, ...]:
        return self.h.bounds.capacities(self.lengths(value))

    def masked(self, value: ir.Value, axes: Sequence[int], filler: float = 0) -> HloValue:
        return self.h.masked(self.values[value], self.lengths(value), axes, filler)

    def run(self, body: Sequence[ir.OpView]) -> list[HloValue]:
        """Lowers the ops of a block, and gives what it yields. Raises `Doomed` if it cannot get to its end."""
        for op in body[:-1]:
            lower: Callable[..., HloValue | list[HloValue]] = getattr(self, op.operation.name.replace(".", "_"))
            try:
                with op.location:
                    results = lower(op, *(self.values[operand] for operand in op.operands))
                    for old, new in zip(op.results, results if isinstance(results, list) else [results], strict=True):
                        self.values[old] = new.resized(self.shape(old))
            except Unbounded as error:
                raise Inexpressible("unbounded", position_of(op), {x.name for x in error.size.symbols()}) from None
        return [self.values[operand] for operand in body[-1].operands]

    def block(self, block: ir.Block) -> list[HloValue]:
        return self.run(list(block.operations))

    def stand_ins(self, values: Sequence[ir.Value]) -> list[HloValue]:
        """What a block gives once a check in it has failed."""
        return [self.h.zeros(ops.from_mlir(value.type).dtype, self.shape(value)) for value in values]

    def region(self, op: ir.OpView, block: ir.Block, state: Sequence[HloValue]) -> list[HloValue]:
        """Lowers a block of a loop or a branch. Gives its values, and then the new `state` of the checks if it has one."""
        outer, self.status.state = self.status.state, list(state) or self.status.state
        try:
            values = self.block(block)
        except Doomed:
            values, self.status.failure = self.stand_ins(mlir.results(op)), None
        inner, self.status.state = self.status.state, outer
        return [*values, *inner[: len(state)]]

    def leave(self, op: ir.OpView, values: Sequence[HloValue]) -> list[HloValue]:
        """Takes what `region` gave, as it comes out of the loop or the branch."""
        self.status.state = list(values[len(op.results) :]) or self.status.state
        return list(values[: len(op.results)])

    def define(self, symbol: Symbol, value: HloValue, greatest: Size | None) -> None:
        """Makes a symbol vary with a value."""
        self.fixed.pop(symbol, None)
        self.h.symbols[symbol], self.h.bounds.limits[symbol] = value, greatest
        self.h.forget_sizes()

    def greatest(self, value: ir.Value) -> Size | None:
        """An upper bound on an integer that has been lowered, if its making shows one."""
        op = mlir.owner(value)
        if (known := mlir.constant_value(value)) is not None:
            return Size.of(known)
        if op.name == "ss.size":
            return self.h.bounds.greatest(self.size(ops.size_of(value)))
        if op.name == "ss.map" and mlir.text(op, "function") == "convert":
            return self.greatest(op.operands[0])
        if op.name != "scf.for":
            return None
        if value == mlir.counter(op):
            count = self.greatest(mlir.upper_bound(op))
            return None if count is None else count - 1
        # A backward pass counts the steps of a loop with a `break`, by carrying the counter plus 1 out of it.
        if value in (results := mlir.results(op)):
            start, last = (values[results.index(value)] for values in (mlir.initial(op), mlir.yielded(mlir.body(op))))
            counter = Size.of(ops.symbol_of(mlir.body(op).operations[0]))
            if mlir.constant_value(start) == 0 and _size_behind(last) == counter + 1:
                return self.greatest(mlir.upper_bound(op))
        return None

    def arith_constant(self, op: ir.OpView) -> HloValue:
        return self.h.constant(mlir.constant_value(op.result), ops.from_mlir(op.result.type).dtype)

    def ss_symbol(self, op: ir.OpView, value: HloValue) -> HloValue:
        symbol, size = ops.symbol_of(op), _size_behind(op.operands[0])
        if value.known is not None:
            self.fixed[symbol] = Size.of(max(value.known, 0))
        elif size is not None and not self.h.bounds.varies(size := self.size(size)):
            self.fixed[symbol] = size
        else:
            self.define(symbol, value, self.greatest(op.operands[0]))
        return value

    def ss_size(self, op: ir.OpView, *_: HloValue) -> HloValue:
        return self.h.size(self.size(ops.size_of(op.result)))

    def ss_argument(self, op: ir.OpView, *_: HloValue) -> HloValue:
        number, positions, lengths = _list_places(op)
        flat = self.size(sum((at * sizes.product(lengths[i + 1 :]) for i, at in enumerate(positions)), ZERO))
        candidates = self.leaves.get(number, ())
        if flat.literal is None and candidates:
            return indexing.element(candidates, self.h.size(flat))
        is_there = 0 <= (flat.literal or 0) < len(candidates)
        return candidates[flat.literal or 0] if is_there else self.stand_ins([op.result])[0]

    def ss_map(self, op: ir.OpView, *operands: HloValue) -> HloValue:
        function, result = mlir.text(op, "function"), ops.from_mlir(op.result.type).dtype
        dtype = operand_dtype(function, [ops.from_mlir(value.type) for value in op.operands])
        return elementwise.apply(function, operands, dtype, result).broadcast(self.shape(op.result))

    def ss_broadcast(self, op: ir.OpView, x: HloValue, *_: HloValue) -> HloValue:
        return x.to(ops.tensor_type(op.result).dtype).broadcast(self.shape(op.result))

    def ss_iota(self, op: ir.OpView, _: HloValue) -> HloValue:
        return self.h.iota(self.shape(op.result)[0])

    def ss_cast(self, op: ir.OpView, x: HloValue, *_: HloValue) -> HloValue:
        return x  # `run` gives every result its type's shape.

    ss_read = ss_cast

    def ss_reduce(self, op: ir.OpView, x: HloValue) -> HloValue:
        function, axes = mlir.text(op, "function"), mlir.numbers(op, "axes")
        if (window := self.window_behind(op.operands[0])) is not None and not mlir.number(window, "padded"):
            geometry = self.lines(window), self.lengths(window.result)
            if found := primitives.pool(function, self.values[window.operands[0]], *geometry, axes):
                return found
        total = self.masked(op.operands[0], axes, scalars.identity(function, x.dtype)).reduce(function, axes)
        return total.spread([i for i in range(x.rank) if i not in axes], self.shape(op.result))

    def lines(self, op: ir.OpView) -> list[Line]:
        return [Line(ZERO) + line.with_sizes(self.size) for line in ops.lines_of(op)]

    def window_behind(self, value: ir.Value) -> ir.OpView | None:
        while (cast := mlir.defined_by(value, "ss.cast")) and self.lengths(cast.operands[0]) == self.lengths(value):
            value = cast.operands[0]
        return mlir.defined_by(value, "ss.window")

    def ss_contract(self, op: ir.OpView, *_: HloValue) -> HloValue:
        type_, sides = ops.tensor_type(op.result), []
        for value, name in zip(op.operands, ("left_labels", "right_labels"), strict=True):
            labels = mlir.numbers(op, name)
            summed = [i for i, label in enumerate(labels) if label >= type_.rank]
            sides.append(Labelled(self.masked(value, summed), labels))
        for value, own, weight in zip(op.operands, sides, sides[::-1], strict=True):
            if (window := self.window_behind(value)) is not None:
                x = self.masked(window.operands[0], range(ops.tensor_type(window.operands[0]).rank))
                geometry = self.lines(window), self.lengths(value), own.labels
                if found := contractions.convolution(x, *geometry, weight, type_.rank, type_.dtype):
                    return found
        return contractions.dot(sides[0], sides[1], type_.rank, type_.dtype)

    def ss_rearrange(self, op: ir.OpView, x: HloValue, *_: HloValue) -> HloValue:
        factors = [self.size(ops.size_of(value)) for value in op.operands[1:]]
        return indexing.rearrange(x, factors, *(mlir.numbers(op, name) for name in ("splits", "order", "merges")))

    def ss_slice(self, op: ir.OpView, x: HloValue, *_: HloValue) -> HloValue:
        return indexing.window(x, self.lines(op), self.lengths(op.result), padded=False)

    def ss_window(self, op: ir.OpView, x: HloValue, *_: HloValue) -> HloValue:
        padded = bool(mlir.number(op, "padded"))
        source = self.masked(op.operands[0], range(x.rank * padded))
        return indexing.window(source, self.lines(op), self.lengths(op.result), padded)

    def ss_gather(self, op: ir.OpView, x: HloValue, *indices: HloValue) -> HloValue:
        padded, follows, rest = bool(mlir.number(op, "padded")), mlir.numbers(op, "follows"), iter(indices)
        source = self.masked(op.operands[0], [i for i, axis in enumerate(follows) if padded and axis < 0])
        places: list[int | HloValue] = [next(rest) if axis < 0 else axis for axis in follows]
        return indexing.gather(source, places, self.shape(op.result), padded)

    def ss_update(self, op: ir.OpView, target: HloValue, source: HloValue, *_: HloValue) -> HloValue:
        starts = [self.size(ops.size_of(value)) for value in op.operands[2:]]
        return indexing.update(target, source, starts, self.lengths(op.operands[1]), mlir.numbers(op, "steps"))

    def ss_coordinate(self, op: ir.OpView, positions: HloValue, *_: HloValue) -> HloValue:
        shape = [self.size(ops.size_of(value)) for value in op.operands[1:]]
        return indexing.coordinate(positions, shape, mlir.number(op, "axis"))

    def ss_scan(self, op: ir.OpView, x: HloValue) -> HloValue:
        return primitives.scan(mlir.text(op, "function"), x)

    def ss_sort(self, op: ir.OpView, keys: HloValue, _: HloValue) -> HloValue:
        return primitives.argsort(self.masked(op.operands[0], [1], keys.dtype.limits[1])).to(keys.dtype)

    def ss_scatter(self, op: ir.OpView, target: HloValue, _: HloValue, rows: HloValue) -> HloValue:
        return primitives.scatter(mlir.text(op, "function"), target, self.masked(op.operands[1], [0], -1), rows)

    def ss_compact(self, op: ir.OpView, mask: HloValue) -> list[HloValue]:
        count, positions = primitives.compact(self.masked(op.operands[0], [0]))
        self.define(ops.symbol_of(op), count, mask.shape[0])
        return [count, positions]

    def ss_claim(self, op: ir.OpView, condition: HloValue, *values: HloValue) -> list[HloValue]:
        self.status.claim(condition, values, mlir.text(op, "site"))
        return []

    def scf_if(self, op: ir.OpView, condition: HloValue) -> list[HloValue]:
        if condition.known is not None:
            return self.block(mlir.blocks(op)[not condition.known])
        state = self.status.state * _has_checks(op)
        branches = [functools.partial(self.region, op, block, state) for block in mlir.blocks(op)]
        return self.leave(op, self.h.choose(condition, branches))

    def scf_for(self, op: ir.OpView, zero: HloValue, count: HloValue, _: HloValue, *start: HloValue) -> list[HloValue]:
        """A loop ends once a check has failed, as it might never end on the values that follow."""
        body, breaks, own = mlir.body(op), "breaks" in op.attributes, len(start)
        if count.known is not None and count.known <= 0:
            return list(start)
        if count.known is not None and count.known <= _MOST_UNROLLED and not breaks and _steps_through_list(op):
            return self.unrolled(body, count.known, list(start))

        def test(counter: HloValue, *values: HloValue) -> HloValue:
            goes_on = (counter < count) & (values[own - 1] ^ True if breaks else True)
            return goes_on & values[own].equals(0) if values[own:] else goes_on

        def step(counter: HloValue, *values: HloValue) -> list[HloValue]:
            self.values.update(zip(body.arguments, [counter, *values[:own]], strict=True))
            return [counter + 1, *self.region(op, body, values[own:])]

        return self.leave(op, self.h.loop([zero, *start, *self.status.state * _has_checks(op)], test, step)[1:])

    def unrolled(self, body: ir.Block, count: int, values: list[HloValue]) -> list[HloValue]:
        """The elements of a list are separate arguments, which a step of a real loop would have to copy."""
        for i in range(count):
            self.values.update(zip(body.arguments, [self.h.constant(i, DType.I64), *values], strict=True))
            values = self.block(body)
        return values


def _size_behind(value: ir.Value) -> Size | None:
    """The size that an integer is, if it is one."""
    while (op := mlir.defined_by(value, "ss.map")) is not None and mlir.text(op, "function") == "convert":
        value = op.operands[0]
    return None if mlir.defined_by(value, "ss.size") is None else ops.size_of(value)
