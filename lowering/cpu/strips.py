"""Packs a contraction's weights, its right operand, in the order in which the microkernels read it.

The columns are cut into strips, as wide as a microkernel's panel if that wastes little, and a strip holds its steps
one after another. Every CPU variant can read strips of any width in place. The last strip is filled up with its last column.

    %y = linalg.generic ins(%x, %w : [n k])    =>    %strips = linalg.generic (s, k, j) { %w[16 * s + j, k] }
                                                     %y = linalg.generic ins(%x, view of %strips : [n k]) {ss.in_strips = 16}

The view does not say where an element lies. It gives the loops their sizes, and a tile the address of its first strip,
so tiles must start at whole strips.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch_mlir import ir

from shapescript.dialect import mlir, scalars, sizes
from shapescript.dialect.sizes import Size
from shapescript.lowering.linalg.constants import Constants
from shapescript.lowering.linalg.generics import IN_STRIPS, Generic, Read, loop_index, make_generic
from shapescript.lowering.linalg.reads import emit_places, in_order, make_contraction, strides_of, whole_read
from shapescript.lowering.linalg.shapes import Shapes, element_bytes, whole
from shapescript.lowering.native.code import CACHE_LINE

_MANY_PIXELS = 256


def pack_in_strips(module: ir.Module, panel_bytes: int) -> None:
    for function in mlir.functions(module):
        constants = Constants(function, shapes := Shapes())
        generics = [op for op in mlir.walk(function) if op.name == "linalg.generic"]
        for op in (Generic(each, shapes) for each in reversed(generics) if each.result not in constants.sources):
            if _pays(op, constants):
                with ir.InsertionPoint(op.op), op.op.location:
                    op.result.replace_all_uses_with(_with_strips(op, _strip_width(op, panel_bytes)))
    mlir.clean(module)


def _pays(op: Generic, constants: Constants) -> bool:
    """A convolution of many pixels packs its weights in every call, if it must, as each tile would do it otherwise."""
    if not op.contraction or op.contraction.right.has_prologue or not isinstance(op.element, ir.F32Type | ir.F64Type):
        return False
    (read,) = op.contraction.right.reads
    extents, steps = [op.extents[loop] for loop in read.loops], (x for own in read.steps for x in own.values())
    is_constant = constants.is_worth_keeping(read.tensor) and constants.are_fixed([*extents, *read.starts, *steps])
    rows = sizes.product(op.extents[loop] for loop in op.contraction.left.loops - read.loops)
    slides = any(len(steps) > 1 for steps in op.contraction.left.reads[0].steps)
    return (
        (is_constant or (slides and sizes.estimate(rows) >= _MANY_PIXELS))
        and sizes.estimate(op.shape[-1]) >= CACHE_LINE // element_bytes(op.element)
        and sizes.estimate(sizes.product(extents)) <= sizes.estimate(sizes.product(op.shapes.of(read.tensor)))
    )


def _strip_width(op: Generic, panel_bytes: int) -> int:
    """If the columns are one of several axes, such as a head's, they can join the others only if they fill their strips."""
    assert op.contraction
    width, least = (size // element_bytes(op.element) for size in (max(panel_bytes, CACHE_LINE), CACHE_LINE))
    columns, is_alone = op.shape[-1].literal or 0, sum(loop < op.rank for loop in op.contraction.right.loops) == 1
    while width > least and -columns % width > is_alone * columns // 8:
        width //= 2
    return width


def _with_strips(op: Generic, width: int) -> ir.Value:
    """The sums are put in the order in which the left operand lies."""
    assert op.contraction
    (left,), (right,) = op.contraction.left.reads, op.contraction.right.reads
    strides = strides_of(op.shapes, left)
    sums = sorted(range(op.rank, len(op.extents)), key=lambda loop: -abs(sizes.estimate(strides[loop])))
    order = [*range(op.rank), *sums]
    extents, right = [op.extents[loop] for loop in order], in_order(right, order)
    loops = sorted(right.loops)
    strips = _strips(op, right, {loop: extents[loop] for loop in loops}, width)
    result = make_contraction(op, extents, in_order(left, order), whole_read(strips, loops))
    op.copy_hints(result)
    mlir.owner(result).attributes[IN_STRIPS] = ir.IntegerAttr.get(ir.IndexType.get(), width)
    return result


def _strips(op: Generic, read: Read, extents: dict[int, Size], width: int) -> ir.Value:
    shapes, column, loops = op.shapes, op.rank - 1, list(extents)
    count = sizes.cdiv(extents[column], width)
    extract, last, known_width = (
        emit_places(shapes, read),
        shapes.emit(extents[column] - 1),
        shapes.emit(Size.of(width)),
    )

    def index(loop: int) -> ir.Value:
        if loop != column:
            return loop_index(loops.index(loop))
        first = scalars.op("arith.muli", loop_index(loops.index(loop)), known_width)
        place = scalars.op("arith.addi", first, loop_index(len(loops)))
        return place if count * width == extents[column] else scalars.op("arith.minsi", place, last)

    shape = [*(extents | {column: count}).values(), Size.of(width)]
    packed = make_generic(shapes, shape, [], read.tensor.type.element_type, lambda: extract(index))
    padded = _reshaped(shapes, packed, list((extents | {column: count * width}).values()))
    return padded if count * width == extents[column] else shapes.slice(padded, whole(list(extents.values())))


def _reshaped(shapes: Shapes, tensor: ir.Value, shape: Sequence[Size]) -> ir.Value:
    flat = shapes.regrouped("tensor.collapse_shape", tensor, [range(tensor.type.rank)], [sizes.product(shape)])
    return shapes.regrouped("tensor.expand_shape", flat, [range(len(shape))], shape)
