"""Which buffers an op reads, takes over and makes, and the check that planned buffers keep to that."""

from __future__ import annotations

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.lowering.kernel.ops import FUSED
from shapescript.lowering.linalg import intrinsics
from shapescript.lowering.linalg.shapes import VIEWS, is_tensor, root_of

OVERWRITES = "ss.overwrites"  # marks a kernel that writes all of a `mut` argument, whatever that holds by then


def roots_read(op: ir.OpView) -> list[ir.Value]:
    """The root of every tensor that an op reads, once for each time that it does."""
    if op.name in VIEWS:
        return []
    operands = list(op.operands)[: 1 if intrinsics.name_of(op) == "store" else None]
    nested = [root for block in mlir.blocks(op) for inner in block.operations for root in roots_read(inner)]
    return [root_of(value) for value in operands if is_tensor(value)] + nested


def taken_operands(op: ir.OpView) -> list[int]:
    """The operands whose buffers an op writes to, or hands on."""
    if op.name == "tensor.insert_slice":
        return [1]
    if op.name == FUSED:
        outputs = range(len(op.operands) - len(op.results), len(op.operands))
        return [i for i in outputs if not mlir.defined_by(op.operands[i], "tensor.empty")]
    if intrinsics.name_of(op) == "scatter":
        return [len(op.operands) - 3]
    return [i for i, value in enumerate(op.operands) if is_tensor(value)] if op.name in ("scf.for", "scf.yield") else []


def makes_buffers(op: ir.OpView) -> bool:
    return op.name not in (*VIEWS, "tensor.empty") and intrinsics.name_of(op) not in intrinsics.BORROWED


def declare_writes(function: ir.OpView) -> None:
    """Numbers the ops that write buffers. Equal tensors were one value, but now no pass may take two writes for one."""
    writers = (op for op in mlir.walk(function) if op.operation.name in ("scf.for", "scf.if"))
    for number, op in enumerate(op for op in writers if any(map(is_tensor, op.results))):
        op.attributes["ss.write"] = ir.IntegerAttr.get(ir.IndexType.get(), number)


def verify_buffers(module: ir.Module) -> None:
    """Raises unless nothing reads a buffer once it has been released, or taken over to be written in place."""
    for function in mlir.functions(module):
        _verify_block(mlir.body(function), set())


def _verify_block(block: ir.Block, gone: set[ir.Value]) -> set[ir.Value]:
    """Gives `gone` with the buffers that the block has used up."""
    gone = set(gone)
    for op in block.operations:
        positions = [0] if intrinsics.name_of(op) == "release" else taken_operands(op)
        taken = [root_of(op.operands[i]) for i in positions if OVERWRITES not in op.attributes]
        read = roots_read(op)
        for i in positions if OVERWRITES in op.attributes else ():
            read.remove(root_of(op.operands[i]))
        if not gone.isdisjoint(read) or any(read.count(root) > 1 for root in taken):
            raise ValueError(f"`{op.name}` at {op.location} needs a buffer that is overwritten or released")
        inner = [_verify_block(each, gone) for each in mlir.blocks(op) if op.name != FUSED]
        if op.name == "scf.for":
            own = {*mlir.body(op).arguments, *(result for each in mlir.walk(op) for result in each.results)}
            own |= {value for each in mlir.walk(op) for body in mlir.blocks(each) for value in body.arguments}
            if inner[0] - gone - own:
                raise ValueError(f"a step of the loop at {op.location} uses up a buffer that the next one needs")
        gone = gone.union(taken, *inner)
    return gone
