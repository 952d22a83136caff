"""What linalg has no op for, written as calls of declared functions.

The host program gives each its meaning. A call's `ss.intrinsic` attribute says which it is, and the
dynamic sizes of its tensor result come before its other operands.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.dialect.sizes import Size
from shapescript.lowering.linalg.shapes import Shapes, is_static, is_tensor, tensor_type

_WITH_EFFECTS = ("claim", "range_check", "store", "extern", "receive", "release")
# These give tensors that belong to Python or to the runtime.
BORROWED = ("argument", "receive", "kept")
FROZEN = "ss.frozen"  # marks an argument that cannot change. On an `ss` function, it lists the numbers of such leaves.
# A compaction counts its mask in blocks of this many elements.
COMPACTION_BLOCK = 4096


def call(
    name: str, operands: Sequence[ir.Value], results: Sequence[ir.Type] = (), **attributes: ir.Attribute
) -> ir.OpView:
    attributes |= {"ss.intrinsic": ir.StringAttr.get(name)} | (
        {"effects": ir.UnitAttr.get()} if name in _WITH_EFFECTS else {}
    )
    module = ir.InsertionPoint.current.block.owner.operation
    while module.parent is not None:
        module = module.parent
    signature = ir.FunctionType.get([value.type for value in operands], list(results))
    symbol = f"ss.{name}:{signature}"
    if symbol not in ir.SymbolTable(module):
        with ir.InsertionPoint(mlir.body(module)), ir.Location.unknown():
            mlir.declare_function(symbol, signature)
    return mlir.create("func.call", results, operands, 0, callee=ir.FlatSymbolRefAttr.get(symbol), **attributes)


def call_for_tensor(
    name: str,
    operands: Sequence[ir.Value],
    shapes: Shapes,
    shape: Sequence[Size],
    element: ir.Type,
    **attributes: ir.Attribute,
) -> ir.Value:
    dynamic = [shapes.emit(size) for size in shape if not is_static(size)]
    return call(name, [*dynamic, *operands], [tensor_type(shape, element)], **attributes).result


def name_of(op: ir.OpView | None) -> str | None:
    return mlir.text(op, "ss.intrinsic") if op is not None and op.name == "func.call" else None


def operands_of(op: ir.OpView) -> list[ir.Value]:
    """The operands that follow the result's sizes."""
    sized = sum(r.type.is_dynamic_dim(i) for r in op.results if is_tensor(r) for i in range(r.type.rank))
    return list(op.operands)[sized:]
