"""Lets a product in i32 read its narrow operands as they are, so that a CPU can multiply two terms in each lane.

%a = linalg.generic ins(%x) { extsi }
%b = linalg.generic ins(%w) { extui }                =>    %y = linalg.generic ins(%x, %w) attrs = {ss.of_integers}
%y = linalg.generic ins(%a, %b) { muli, addi }                   { extsi, extui, muli, addi }
"""

from __future__ import annotations

from torch_mlir import ir

from shapescript.dialect import mlir, scalars
from shapescript.lowering.linalg.generics import INTEGER_CASTS, OF_INTEGERS, Generic, make_generic
from shapescript.lowering.linalg.shapes import Shapes


def narrow_integer_products(module: ir.Module) -> None:
    shapes, i32 = Shapes(), ir.IntegerType.get_signless(32)
    for function in mlir.functions(module):
        for op in [
            op for op in mlir.walk(function) if op.name == "linalg.generic" and op.result.type.element_type == i32
        ]:
            product = Generic(op, shapes)
            casts = [_cast_that_gives(value, shapes) for value, _ in product.inputs] if product.contraction else []
            if len(casts) == 2 and casts[0] and casts[1]:
                with ir.InsertionPoint(op), op.location:
                    op.result.replace_all_uses_with(_narrowed(product, casts[0], casts[1]))
        mlir.erase_dead_ops(mlir.body(function))


def _cast_that_gives(tensor: ir.Value, shapes: Shapes) -> Generic | None:
    if (maker := mlir.defined_by(tensor, "linalg.generic")) is None:
        return None
    op = Generic(maker, shapes)
    if op.combiner or len(op.body) != 1 or op.body[0].name not in INTEGER_CASTS or len(op.inputs) != 1:
        return None
    is_whole = sorted(op.inputs[0][1]) == list(range(op.rank))
    return op if is_whole and mlir.width(op.arguments[0].type) in (8, 16) else None


def _narrowed(product: Generic, *casts: Generic) -> ir.Value:
    pairs = zip(casts, product.inputs, strict=True)
    inputs = [(cast.inputs[0][0], tuple(loops[i] for i in cast.inputs[0][1])) for cast, (_, loops) in pairs]

    def compute(*elements: ir.Value) -> ir.Value:
        wide = (scalars.op(cast.body[0].name, x, to=product.element) for cast, x in zip(casts, elements, strict=True))
        return scalars.op("arith.muli", *wide)

    result = make_generic(product.shapes, product.extents, inputs, product.element, compute, product.rank, "add")
    product.copy_hints(result)
    mlir.owner(result).attributes[OF_INTEGERS] = ir.UnitAttr.get()
    return result
