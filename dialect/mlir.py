"""Typed shorthands for making and reading IR, which every stage uses."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from shapescript.dialect.types import DType


def run_passes(module: ir.Module, pipeline: str) -> None:
    PassManager.parse(f"builtin.module({pipeline})").run(module.operation)


def print_module(module: ir.Module) -> str:
    return str(module.operation.get_asm(enable_debug_info=True, use_local_scope=True))


def create(
    name: str,
    results: Sequence[ir.Type] = (),
    operands: Sequence[ir.Value] = (),
    regions: int = 0,
    **attributes: ir.Attribute,
) -> ir.OpView:
    return ir.Operation.create(name, list(results), list(operands), attributes, regions=regions)


def element_type(dtype: DType) -> ir.Type:
    """Integers are signless, as `arith` wants: the choice of op carries the sign."""
    if dtype.is_float:
        floats = {DType.F64: ir.F64Type, DType.F32: ir.F32Type, DType.F16: ir.F16Type}
        return floats.get(dtype, ir.BF16Type).get()
    return ir.IntegerType.get_signless(1 if dtype is DType.BOOL else 8 * dtype.bytes)


def constant(value: float, type_: ir.Type) -> ir.Value:
    """A scalar constant, or a vector of one value. An integer wraps to fit."""
    element = type_.element_type if isinstance(type_, ir.VectorType) else type_
    if isinstance(element, ir.FloatType):
        attribute = ir.FloatAttr.get(element, float(value))
    else:
        half = 2 ** (63 if isinstance(element, ir.IndexType) else element.width - 1)
        attribute = ir.IntegerAttr.get(element, (int(value) + half) % (2 * half) - half)
    if element != type_:
        attribute = ir.DenseElementsAttr.get_splat(type_, attribute)
    return create("arith.constant", [type_], value=attribute).result


def integers(values: Sequence[int]) -> ir.Attribute:
    return ir.DenseI64ArrayAttr.get(list(values))


def defining_op(value: ir.Value) -> ir.OpView | None:
    return None if isinstance(value.owner, ir.Block) else value.owner


def defined_by(value: ir.Value, *names: str) -> ir.OpView | None:
    op = defining_op(value)
    return op if op is not None and op.name in names else None


def constant_value(value: ir.Value) -> Any:
    """The number behind a scalar `arith.constant`, or None."""
    op = defined_by(value, "arith.constant")
    return None if op is None else op.attributes["value"].value


def body(op: ir.OpView, region: int = 0) -> ir.Block:
    return op.regions[region].blocks[0]


def terminator(block: ir.Block) -> ir.OpView:
    return block.operations[len(block.operations) - 1]


def blocks(op: ir.OpView) -> list[ir.Block]:
    return [block for region in op.regions for block in region.blocks]


def walk(op: ir.OpView) -> Iterator[ir.OpView]:
    """The op and everything inside it, in program order."""
    yield op
    for block in blocks(op):
        for inner in list(block.operations):
            yield from walk(inner)


def users(value: ir.Value) -> list[ir.OpView]:
    return [use.owner for use in value.uses]


def comes_after(inner: ir.OpView, op: ir.OpView) -> bool:
    """Whether an op is, or lies inside, one that follows `op` in its block."""
    outer = inner.operation
    while outer.block != op.operation.block:
        outer = outer.parent
    return bool(op.operation.is_before_in_block(outer))


def is_used(value: ir.Value) -> bool:
    return next(iter(value.uses), None) is not None


def has_effects(op: ir.OpView) -> bool:
    """Ops that can fail or that write to an argument carry the `effects` attribute."""
    return any("effects" in inner.attributes for inner in walk(op))


def erase_dead_ops(block: ir.Block) -> None:
    """Upstream's canonicaliser would do this too, along with rewrites that later stages don't read."""
    for op in reversed(list(block.operations)[:-1]):
        if not any(is_used(result) for result in op.results) and not has_effects(op):
            op.erase()
        elif op.name != "scf.forall.in_parallel":
            for inner in blocks(op):
                erase_dead_ops(inner)


def functions(module: ir.Module) -> list[ir.OpView]:
    """The functions that have a body."""
    return [op for op in module.body.operations if op.operation.name == "func.func" and blocks(op)]


def clean(module: ir.Module) -> None:
    """Merges repeated ops and erases unused ones."""
    run_passes(module, "cse")
    for function in functions(module):
        erase_dead_ops(body(function))
