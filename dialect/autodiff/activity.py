"""Finds the values that need a gradient: those on a differentiable path from a wanted argument to a given result."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch_mlir import ir

from shapescript.dialect import mlir, ops, sizes
from shapescript.dialect.sizes import Size
from shapescript.dialect.types import TensorType


@dataclass(frozen=True)
class Leaf:
    """A leaf of the parameters' types. For one in a list it stands for every element's, along new first axes."""

    number: int
    type: TensorType = field(compare=False)


Node = Any  # an `ir.Value`, a `Leaf`, or the `ir.Operation` of an `ss.extern`


def is_differentiable(value: ir.Value) -> bool:
    type_ = ops.from_mlir(value.type)
    return isinstance(type_, TensorType) and type_.dtype.is_float


def leaf_of(argument: ir.OpView) -> tuple[Leaf, list[Size]]:
    """Also gives the argument's position in each list around it."""
    described, type_ = json.loads(mlir.text(argument, "leaf")), ops.tensor_type(argument.result)
    lengths, positions = ([sizes.parse(text) for text in described[key]] for key in ("lengths", "positions"))
    return Leaf(described["number"], TensorType.of(type_.dtype, [*lengths, *type_.shape])), positions


def received(extern: ir.OpView) -> list[ir.Value]:
    """The leaves of an extern's result."""
    following = list(extern.operation.block.operations)
    values: list[ir.Value] = []
    for op in following[following.index(extern) + 1 :]:
        if op.name == "ss.extern":
            break
        values += [op.result] if op.name == "ss.receive" else []
    return values[len(json.loads(mlir.text(extern, "callee"))["fresh"]) :]


def _edges(op: ir.OpView) -> Iterable[tuple[Node, Node]]:
    """Each is a source, and what is computed from it."""
    if op.name == "ss.extern":
        return [*((value, op.operation) for value in op.operands), *((op.operation, value) for value in received(op))]
    if op.name == "ss.argument":
        return [(leaf_of(op)[0], op.result)] if is_differentiable(op.result) else []
    if op.name == "scf.for":
        carried, yielded = mlir.carried(op), mlir.terminator(mlir.body(op)).operands
        return [
            edge
            for pair in ((mlir.initial(op), carried), (yielded, carried), (carried, op.results))
            for edge in zip(*pair, strict=True)
        ]
    if op.name == "scf.if":
        return [
            edge for block in mlir.blocks(op) for edge in zip(mlir.terminator(block).operands, op.results, strict=True)
        ]
    function = mlir.text(op, "function") if op.name == "ss.map" else None
    sources = list(op.operands)[: {"detach": 0, "derivative": 2}.get(str(function))]
    return [(source, result) for source in sources for result in op.results]


def _reach(starts: Iterable[Node], steps: Mapping[Node, list[Node]]) -> set[Node]:
    found, pending = set(), list(starts)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += steps.get(node, ())
    return found


def needed(
    function: ir.OpView,
    wanted: Collection[int],
    given: Iterable[ir.Value],
    externs: bool = True,
    inputs: Iterable[ir.Value] = (),
) -> set[Node]:
    """`inputs` are wanted as well as the leaves. With `externs` those are too, as Python may have its own parameters."""
    later, earlier = defaultdict(list), defaultdict(list)
    for op in list(mlir.walk(function))[1:]:
        for source, result in _edges(op):
            if all(is_differentiable(node) for node in (source, result) if isinstance(node, ir.Value)):
                later[source].append(result)
                earlier[result].append(source)
    starts = [
        node
        for node in later
        if (node.number in wanted if isinstance(node, Leaf) else externs and isinstance(node, ir.Operation))
    ]
    return _reach([*starts, *inputs], later) & _reach(given, earlier)
