"""Makes generics from reads at linear places, for passes that change the order of loops or the layout of a tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch_mlir import ir

from shapescript.dialect import mlir, scalars
from shapescript.dialect.sizes import ONE, Size
from shapescript.lowering.linalg.generics import Generic, Input, Read, loop_index, make_generic
from shapescript.lowering.linalg.shapes import Shapes


def in_order(read: Read, order: Sequence[int]) -> Read:
    """The same read in an op whose loop `i` is the old loop `order[i]`."""
    return replace(read, steps=tuple({order.index(loop): step for loop, step in x.items()} for x in read.steps))


def backwards(read: Read, loop: int, extent: Size) -> Read:
    """The same read in an op that runs one loop the other way."""
    starts = tuple(
        start + steps.get(loop, 0) * (extent - 1) for start, steps in zip(read.starts, read.steps, strict=True)
    )
    steps = tuple({i: -step if i == loop else step for i, step in own.items()} for own in read.steps)
    return replace(read, starts=starts, steps=steps)


def whole_read(tensor: ir.Value, loops: Sequence[int]) -> Read:
    """Reads all of a tensor, with a loop along each dimension."""
    return Read(tensor, tensor, (Size.of(0),) * len(loops), tuple({loop: ONE} for loop in loops))


def strides_of(shapes: Shapes, read: Read) -> dict[int, Size]:
    """How far a step of each loop moves in memory."""
    pairs = list(zip(read.steps, shapes.layout(read.tensor).strides, strict=True))
    return {i: sum((steps[i] * stride for steps, stride in pairs if i in steps), Size.of(0)) for i in read.loops}


def _as_input(shapes: Shapes, read: Read, extents: Sequence[Size]) -> Input | None:
    loops = tuple(loop for steps in read.steps for loop in steps)
    is_plain = read.steps == whole_read(read.tensor, loops).steps and all(start == 0 for start in read.starts)
    return (read.tensor, loops) if is_plain and shapes.of(read.tensor) == tuple(extents[i] for i in loops) else None


def emit_places(shapes: Shapes, read: Read) -> Callable[[Callable[[int], ir.Value]], ir.Value]:
    """Emits a read's sizes. The result emits the read itself in a body, from the position along each loop."""
    known = {size: shapes.emit(size) for size in (*read.starts, *(x for steps in read.steps for x in steps.values()))}

    def extract(index: Callable[[int], ir.Value]) -> ir.Value:
        place = []
        for start, steps in zip(read.starts, read.steps, strict=True):
            terms = [index(i) if x == 1 else scalars.op("arith.muli", index(i), known[x]) for i, x in steps.items()]
            terms += [known[start]] * (start != 0 or not terms)
            place.append(functools.reduce(functools.partial(scalars.op, "arith.addi"), terms))
        return mlir.create("tensor.extract", [read.tensor.type.element_type], [read.tensor, *place]).result

    return extract


def make_contraction(old: Generic, extents: Sequence[Size], left: Read, right: Read) -> ir.Value:
    """Makes a contraction of two reads, with the rank and the dtype of an `old` one."""
    shapes, reads = old.shapes, (left, right)
    inputs = [_as_input(shapes, read, extents) for read in reads]
    extracts = [None if found else emit_places(shapes, read) for found, read in zip(inputs, reads, strict=True)]

    def compute(*elements: ir.Value) -> ir.Value:
        rest = iter(elements)
        factors = [extract(loop_index) if extract else next(rest) for extract in extracts]
        wide = [x if x.type == old.element else scalars.op("arith.extf", x, to=old.element) for x in factors]
        return scalars.op("arith.mulf", *wide)

    return make_generic(shapes, extents, list(filter(None, inputs)), old.element, compute, old.rank, "add")
