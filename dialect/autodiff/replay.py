"""Emits a function's ops once more, keeping or recalling the values that the backward sweep should not recompute.

Contractions and sorts are kept because they are expensive, though of a chain only the ends are. So is what decided the course
of the call (branches, compactions and the number of steps), because a recomputed float may round differently. A loop
stacks its steps' values along a new first axis. One with a `break` only counts its steps, and backward runs it again to
fill stacks of that height. Everything that could be kept is, and what no gradient reads is pruned afterwards.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch_mlir import ir

from shapescript.dialect import mlir, ops, sizes
from shapescript.dialect.autodiff.chains import MARKS, ends_chain, is_transient
from shapescript.dialect.builder import Builder, Value, make_attribute
from shapescript.dialect.sizes import ONE, ZERO, Size, Symbol
from shapescript.dialect.types import Axis, DType, Kind, ScalarType, TensorType

TRACE = "autodiff.trace"  # holds a computation while `pull_back` differentiates it
POSTPONED = "postponed"  # marks an op that is to move down to its first reader
_CHEAP_SUM = 8  # A contraction that sums no more terms than this costs less to compute than to store and load.
_PASSES_ON = ("ss.cast", "ss.rearrange", "ss.update", "ss.scatter", "ss.slice")


@dataclass(frozen=True)
class Stack:
    """What a value of a loop's body was at each step."""

    value: ir.Value


@dataclass(frozen=True)
class Steps:
    """How many steps a loop with a `break` began."""

    counter: ir.Value


Key = Any  # an `ir.Value`, a `Stack` or a `Steps`


def _is_expensive(op: ir.OpView) -> bool:
    if op.name != "ss.contract" or ends_chain(op):
        return op.name in ("ss.sort", "ss.read") or ends_chain(op)
    if is_transient(op.result):
        return False
    labelled = zip(mlir.numbers(op, "left_labels"), ops.tensor_type(op.operands[0]).shape, strict=True)
    rank = ops.tensor_type(op.result).rank
    return sizes.estimate(sizes.product(size for label, size in labelled if label >= rank)) > _CHEAP_SUM


def _reads_carried(op: ir.OpView, loop: ir.OpView) -> bool:
    """Whether it takes a part of what the loop carries. Keeping that part spares keeping the whole at every step."""
    if op.name not in ("ss.slice", "ss.window", "ss.gather"):
        return False
    source = op.operands[0]
    while (view := mlir.defined_by(source, *_PASSES_ON)) is not None:
        source = view.operands[0]
    return source in mlir.carried(loop)


def outlives_step(value: ir.Value, reader: ir.OpView) -> bool:
    """Whether `reader` is in a loop, whose step does not compute all of `value`."""
    loop = reader
    while loop.operation.name not in ("scf.for", "func.func", TRACE):
        loop = mlir.parent(loop)
    while (view := mlir.defined_by(value, *_PASSES_ON)) is not None:
        value = view.operands[0]
    maker = mlir.defining_op(value)
    is_computed = maker is not None and maker.name != "ss.argument" and not mlir.blocks(maker)
    return loop.operation.name == "scf.for" and not (is_computed and any(op == maker for op in mlir.walk(loop)))


def stacked(loop: ir.OpView) -> list[ir.Value]:
    """A value whose shape changes from step to step cannot be stacked, and is recomputed."""
    body = list(mlir.body(loop).operations)
    own = {ops.symbol_of(op) for op in body if "symbol" in op.attributes}
    chosen = [op.result for op in body if _is_expensive(op) or _reads_carried(op, loop)]
    return [v for v in (*mlir.carried(loop), *chosen) if not any(own & set(s.symbols()) for s in _shape(v))]


def pushed(stack: Value, value: Value, counter: Size) -> Value:
    row = (
        stack.builder.broadcast(value, [ONE])
        if stack.rank == 1 and isinstance(value.type, ScalarType)
        else value.align(range(1, stack.rank), stack.rank)
    )
    return stack.update(row, [counter, *[ZERO] * value.rank], [1] * stack.rank)


def _shape(value: ir.Value) -> tuple[Size, ...]:
    type_ = ops.from_mlir(value.type)
    return type_.shape if isinstance(type_, TensorType) else ()


def _loop_keys(loop: ir.OpView) -> list[Key]:
    return [Steps(mlir.counter(loop))] if "breaks" in loop.attributes else list(map(Stack, stacked(loop)))


def possible_residuals(function: ir.OpView) -> list[Key]:
    """What the forward entry can hand to the backward one. A `mut` argument is among it, as it is overwritten."""
    body = list(mlir.body(function).operations)
    keys = [op.operands[1] for op in body if op.name == "ss.store"]
    for op in body:
        if op.name == "ss.compact":
            keys.append(op.results[1])
        elif _is_expensive(op) or mlir.blocks(op):
            keys += [*op.results, *(_loop_keys(op) if op.name == "scf.for" else ())]
    return keys


@dataclass
class Replay:
    """`values` has the new value of each old one. An op whose results are there already is not emitted."""

    g: Builder
    is_forward: bool
    externs: list[ir.Operation]
    tracked: dict[str, set[Any]] = field(default_factory=dict)  # What forward tells Python of an extern's operands.
    values: dict[Key, Value] = field(default_factory=dict)
    symbols: dict[Symbol, Size] = field(default_factory=dict)
    counters: tuple[Size, ...] = ()  # of the loops around

    def __getitem__(self, key: Key) -> Value:
        return self.values[key]

    def inner(self) -> Replay:
        return replace(self, values=dict(self.values), symbols=dict(self.symbols))

    def size(self, size: Size) -> Size:
        return size.substitute(self.symbols)

    def type(self, of: Key | TensorType) -> TensorType | ScalarType:
        if isinstance(of, Steps):
            return ScalarType(Kind.INT)
        if isinstance(of, Stack):
            maker, own = mlir.defining_op(of.value), ops.from_mlir(of.value.type)
            loop = mlir.owner(of.value) if maker is None else mlir.parent(maker)
            of = TensorType.of(own.dtype, [ops.size_of(mlir.upper_bound(loop)), *_shape(of.value)])
        type_ = of if isinstance(of, TensorType) else ops.from_mlir(of.type)
        if isinstance(type_, ScalarType):
            return type_
        return type_.with_axes(Axis(self.size(axis.size), axis.name) for axis in type_.axes)

    def name(self, op: ir.OpView, size: Size) -> None:
        """Gives the symbol that `op` defines its new size."""
        self.symbols[ops.symbol_of(op)], self.values[op.results[0]] = size, self.g.value(size)

    def postpone(self, op: ir.OpView) -> None:
        op.attributes[POSTPONED] = ir.UnitAttr.get()

    def run(self, body: Iterable[ir.OpView]) -> None:
        for op in body:
            is_known = len(op.results) and all(result in self.values for result in op.results)
            if not is_known and op.name not in ("scf.yield", "func.return"):
                with op.location:
                    getattr(self, f"on_{op.name.partition('.')[2]}", self.copy)(op)

    def block(self, block: ir.Block) -> list[Value]:
        self.run(block.operations)
        return [self[value] for value in mlir.terminator(block).operands]

    def copy(self, op: ir.OpView, **changed: ir.Attribute) -> None:
        types = [self.type(result) for result in op.results]
        attributes = {name: op.attributes[name] for name in op.attributes if name not in MARKS} | changed
        new = mlir.create(op.name, list(map(ops.to_mlir, types)), [self[v].ir for v in op.operands], 0, **attributes)
        self.values |= {old: Value(self.g, v, t) for old, v, t in zip(op.results, new.results, types, strict=True)}
        if not self.is_forward and not mlir.has_effects(new):
            self.postpone(new)

    def leaf(self, argument: ir.OpView) -> dict[str, Any]:
        described: dict[str, Any] = json.loads(mlir.text(argument, "leaf"))
        for key in ("positions", "lengths"):
            described[key] = [str(self.size(sizes.parse(text))) for text in described[key]]
        return described

    def on_argument(self, op: ir.OpView) -> None:
        self.copy(op, **{"leaf": make_attribute(self.leaf(op))} if "leaf" in op.attributes else {})

    def on_size(self, op: ir.OpView) -> None:
        self.values[op.result] = self.g.value(self.size(ops.size_of(op.result)))

    def on_symbol(self, op: ir.OpView) -> None:
        self.name(op, self.g.symbol(mlir.text(op, "symbol")[0], self[op.operands[0]].ir))

    def on_compact(self, op: ir.OpView) -> None:
        self.values[op.results[1]] = positions = self.g.compact(self[op.operands[0]])
        self.name(op, positions.shape[0])

    def on_store(self, op: ir.OpView) -> None:
        if self.is_forward:
            self.copy(op)

    on_report = on_store

    def on_extern(self, op: ir.OpView) -> None:
        """Python runs an extern once. The backward entry asks for the results that it gave then."""
        if self.is_forward:
            marks = {name: [i for i, v in enumerate(op.operands) if v in nodes] for name, nodes in self.tracked.items()}
            self.call_extern(op, {"role": "record", **marks}, [self[value] for value in op.operands])
        else:
            self.call_extern(op, {"role": "recall"}, [])

    def call_extern(self, op: ir.OpView, request: dict[str, Any], operands: Sequence[Value]) -> None:
        """A call is known by its op and by the counters of the loops around it, which go first."""
        values = [*(self.g.value(counter).to(DType.I64) for counter in self.counters), *operands]
        passed = [
            {"kind": "tensor", "dtype": str(v.dtype), "axes": list(map(str, v.shape))}
            if isinstance(v.type, TensorType)
            else {"kind": str(v.type)}
            for v in values
        ]
        tape = request | {"site": self.externs.index(op.operation), "depth": len(self.counters)}
        callee = json.loads(mlir.text(op, "callee"))
        described = {"tape": tape, "callee": callee, "parameters": [{"type": type_} for type_ in passed]}
        self.g.create("ss.extern", [], values, callee=described)

    def on_if(self, op: ir.OpView) -> None:
        if self.is_forward or op.operands[0] in self.values:  # The backward entry makes no optional checks.
            then, otherwise = mlir.blocks(op)
            results = self.g.branch(
                self[op.operands[0]], lambda: self.inner().block(then), lambda: self.inner().block(otherwise)
            )
            self.values |= zip(op.results, results, strict=True)

    def step(self, loop: ir.OpView, counter: Size) -> Replay:
        inner = replace(self.inner(), counters=(*self.counters, counter))
        inner.name(mlir.body(loop).operations[0], counter)
        return inner

    def on_for(self, op: ir.OpView) -> None:
        kept = [] if "breaks" in op.attributes else stacked(op)
        self.values |= self.loop(op, self.size(ops.size_of(mlir.upper_bound(op))), kept)

    def count_steps(self, op: ir.OpView) -> Size:
        """Of a loop that has run. Afterwards its stacks are there."""
        count, steps = self.size(ops.size_of(mlir.upper_bound(op))), Steps(mlir.counter(op))
        if "breaks" not in op.attributes:
            return count
        again = self.loop(op, self.g.symbol("n", self[steps].ir), stacked(op))
        self.values |= {key: value for key, value in again.items() if isinstance(key, Stack)}
        return self.g.symbol("n", again[steps].ir)  # Rounding may have ended it sooner this time.

    def loop(self, op: ir.OpView, count: Size, kept: Sequence[ir.Value]) -> dict[Key, Value]:
        breaks = "breaks" in op.attributes
        keys = [*map(Stack, kept), *[Steps(mlir.counter(op))] * breaks]

        def step(counter: Size, carried: list[Value]) -> list[Value]:
            inner, stacks = self.step(op, counter), dict(zip(kept, carried, strict=False))
            inner.values |= zip(mlir.carried(op), carried[len(keys) :], strict=True)
            # What is carried is stacked before it is overwritten, and a sum after the ops that fuse with it.
            early = {v for v in kept if mlir.defined_by(v, "ss.contract", "ss.reduce") is None}
            stacks |= {v: pushed(stacks[v], inner[v], counter) for v in mlir.carried(op) if v in stacks}
            for each in mlir.body(op).operations:
                inner.run([each])
                stacks |= {v: pushed(stacks[v], inner[v], counter) for v in each.results if v in early}
            stacks |= {v: pushed(stacks[v], inner[v], counter) for v in kept if v not in early}
            yielded = [inner[value] for value in mlir.terminator(mlir.body(op)).operands]
            return [*stacks.values(), *[self.g.value(counter + 1)] * breaks, *yielded]

        def empty(key: Key) -> Value:
            type_ = self.type(key)
            if isinstance(type_, ScalarType):
                return self.g.value(0)
            return self.g.broadcast(0, [count, *type_.shape[1:]], type_.dtype)

        initial = [*map(empty, keys), *(self[value] for value in mlir.initial(op))]
        results = self.g.loop("t", count, initial, step, breaks=breaks)
        return dict(zip([*keys, *op.results], results, strict=True))

    def recall(self, loop: ir.OpView, counter: Size) -> Replay:
        """Emits one step of a loop that has run."""
        inner = self.step(loop, counter)
        for value in stacked(loop):
            row, type_ = self[Stack(value)].narrow(0, counter, ONE).squeeze([0]), self.type(value)
            inner.values[value] = row if isinstance(type_, TensorType) else self.g.emit("ss.read", type_, [row])
        inner.run(mlir.body(loop).operations)
        return inner


def sink_postponed(block: ir.Block) -> None:
    """Moves each postponed op down to its first reader, so that a recomputed value lives briefly, and fuses there."""
    for op in reversed(list(block.operations)):
        for inner in mlir.blocks(op):
            sink_postponed(inner)
        if POSTPONED in op.attributes:
            del op.attributes[POSTPONED]
            first = None
            for reader in (mlir.ancestor_in(block, user) for user in mlir.users(op.result)):
                first = reader if first is None or reader.is_before_in_block(first) else first
            if first is not None:
                op.move_before(first)
