"""Code that asks the CPU, as it runs, for instructions that only some of its variant have."""

from __future__ import annotations

from torch_mlir import ir
from torch_mlir.dialects import llvm

from shapescript.dialect import mlir
from shapescript.dialect.scalars import compare, op
from shapescript.lowering.native import code
from shapescript.lowering.native.code import Unit, Values, integer

_LEAF, _SUBLEAF, _AVX512_BF16, _ASKED = 7, 1, 1 << 5, 1


def multiplies_bf16(unit: Unit) -> ir.Value:
    """For a CPU with AVX-512. The answer is kept, as `cpuid` takes microseconds in a virtual machine."""
    word = integer(32)

    def define(name: str) -> None:
        linkage = ir.Attribute.parse("#llvm.linkage<internal>")
        llvm.GlobalOp(word, name, linkage, value=ir.IntegerAttr.get(word, 0), ip=ir.InsertionPoint(unit.module.body))

    def ask() -> Values:
        operands = [mlir.constant(number, word) for number in (_LEAF, _SUBLEAF)]
        registers = ir.Type.parse("!llvm.struct<(i32, i32, i32, i32)>")
        reply = llvm.InlineAsmOp(registers, operands, "cpuid", "={ax},={bx},={cx},={dx},0,2", has_side_effects=True)
        answer = op("arith.ori", llvm.extractvalue(word, reply.result, [0]), mlir.constant(_ASKED, word))
        code.store(answer, address)  # Threads that race here all store the same.
        return [answer]

    address = llvm.mlir_addressof(code.pointer(), unit.once("cpuid", "features", define))
    kept = code.load(address, word)
    (flags,) = code.choose(compare("eq", kept, 0), ask, [kept])
    return compare("ne", op("arith.andi", flags, mlir.constant(_AVX512_BF16, word)), 0)
