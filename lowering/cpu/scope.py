"""Puts a stage's loops in a function of their own, which all stages that do the same work share.

A deep model repeats a few kinds of stage many times, so this keeps its code, and LLVM's time, small.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

from torch_mlir import ir

from shapescript.dialect import mlir, sizes
from shapescript.dialect.sizes import Size
from shapescript.lowering.cpu.frame import Frame
from shapescript.lowering.cpu.tiling import TiledKernel, TiledStage
from shapescript.lowering.linalg.shapes import Layout, row_major
from shapescript.lowering.native.code import Int, Unit
from shapescript.lowering.native.lanes import Lanes, Memory, Spread
from shapescript.lowering.native.target import Cpu

_EXPENSIVE = 16  # instructions for an element


@dataclass(frozen=True)
class Scope:
    """What that function can see."""

    unit: Unit
    cpu: Cpu
    addresses: list[ir.Value]  # of the stage's operands
    upcoming: list[ir.Value]  # of memory that is needed next, and is laid out as the stage's output is
    streams: tuple[int, ...]  # the inputs that come from memory, and are read in order
    memories: dict[ir.Value, Memory]  # of what it gathers from
    scalars: dict[ir.Value, ir.Value]
    size: Callable[[Size], Int]

    def lanes(self, count: int | None = None, mask: ir.Value | None = None) -> Lanes:
        return Lanes(self.unit, self.cpu, count, mask)

    def captured(self, value: ir.Value) -> Spread:
        return Spread(self.scalars[value]) if value in self.scalars else self.lanes().constant(value)


def _known_factor(size: Size) -> int:
    """It stays in the code, where it rules out remainders."""
    return math.gcd(*(int(factor) for _, factor in size.terms))


def _describe_body(stage: TiledStage, scalars: list[ir.Value]) -> Hashable:
    """Equal for bodies that compute the same. The outer scalars that it reads are added to `scalars`."""
    names: dict[ir.Value, Hashable] = {x: i for i, x in enumerate((*stage.elements, *stage.gathered))}

    def name(value: ir.Value) -> Hashable:
        if value not in names:
            if (constant := mlir.defined_by(value, "arith.constant")) is not None:
                return constant.attributes["value"]
            names[value] = len(names), value.type
            scalars.append(value)
        return names[value]

    ops = []
    for op in (inner for outer in stage.body for inner in mlir.walk(outer)):
        attributes = (op.attributes[key] for key in ("predicate", "dim", "value") if key in op.attributes)
        ops.append((op.name, *map(name, op.operands), *attributes, *(result.type for result in op.results)))
        names |= {result: ("result", len(ops)) for result in op.results}
    inputs = tuple(value.type for value in stage.elements), tuple(x.type.element_type for x in stage.gathered)
    return inputs, tuple(ops), name(stage.op.value), stage.op.combiner, stage.op.element


def _upcoming(kernel: TiledKernel, stage: TiledStage) -> list[Layout]:
    """Memory would idle during a kernel's most expensive stage. So that fetches what later stages and the next tile touch."""
    if stage is not max(kernel.stages, key=lambda s: s.op.cost) or stage.op.combiner or stage.op.cost < _EXPENSIVE:
        return []
    own, found = stage.operands[-1], dict[ir.Value, Layout]()
    for i, other in enumerate(kernel.stages):
        for layout in other.operands:
            is_alike = (layout.shape, layout.strides) == (own.shape, own.strides) and own.is_dense
            if is_alike and layout.root not in kernel.scratch and layout.root.type.element_type == stage.op.element:
                tile = sizes.product(own.shape) * (i <= kernel.stages.index(stage))
                found.setdefault(layout.root, replace(layout, offset=layout.offset + tile))
    return list(found.values()) if len(kernel.stages) > 1 else []


def _streams(kernel: TiledKernel, stage: TiledStage) -> tuple[int, ...]:
    """An earlier stage of the kernel leaves what it has read in the cache."""
    earlier = {x.root for other in kernel.stages[: kernel.stages.index(stage)] for x in other.operands}
    whole = {axis.extent: axis.size for axis in kernel.axes}

    def is_in_order(layout: Layout) -> bool:
        pairs = sorted(zip(layout.strides, layout.shape, strict=True), key=lambda pair: -sizes.estimate(pair[0]))
        return tuple(stride for stride, _ in pairs) == row_major([size.substitute(whole) for _, size in pairs])

    inputs = stage.operands[:-1] if stage.op.combiner else ()
    return tuple(i for i, layout in enumerate(inputs) if layout.root not in earlier and is_in_order(layout))


def call_shared(frame: Frame, stage: TiledStage, kind: Hashable, emit: Callable[[Scope], None]) -> None:
    """`emit` writes the function, if no stage before has needed one of this `kind`."""
    scalars: list[ir.Value] = []
    body, upcoming = _describe_body(stage, scalars), _upcoming(frame.kernel, stage)
    streams = _streams(frame.kernel, stage)
    used = [size for loop in stage.loops for size in (loop.extent, *loop.strides)]
    used += [stride for layout in stage.gathered.values() for stride in layout.strides]
    used += stage.origins.values()
    passed = list(dict.fromkeys(size for size in used if size.literal is None))
    extents = tuple((passed.index(size), _known_factor(size)) if size in passed else size.literal for size in used)
    arguments = [
        *(frame.address(layout) for layout in (*stage.operands, *upcoming, *stage.gathered.values())),
        *map(frame.scalar, scalars),
        *(frame.size(Size((m, f // _known_factor(size)) for m, f in size.terms)).ir for size in passed),
    ]

    def define(name: str) -> None:
        with frame.unit.function(name, [value.type for value in arguments]) as parameters:
            rest = iter(parameters)
            groups = stage.operands, upcoming, stage.gathered, scalars
            addresses, ahead, sources, values = ([next(rest) for _ in group] for group in groups)
            numbers = {size: Int(next(rest)) * _known_factor(size) for size in passed}

            def size_of(size: Size) -> Int:
                return numbers[size] if size.literal is None else Int(size.literal)

            pairs = zip(stage.gathered.items(), sources, strict=True)
            memories = {value: Memory(at, list(map(size_of, layout.strides))) for (value, layout), at in pairs}
            captured = dict(zip(scalars, values, strict=True))
            emit(Scope(frame.unit, frame.cpu, addresses, ahead, streams, memories, captured, size_of))

    loops = tuple((loop.is_reduction, loop.dimension, kind != "loops" and loop.runs_on) for loop in stage.loops)
    key = body, loops, extents, len(upcoming), streams, kind, stage.is_in_place
    frame.unit.call(frame.unit.once(key, "stage", define), arguments)
