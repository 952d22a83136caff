"""Code that asks an AVX-512 CPU, as it runs, for instructions that only some of those have."""

from __future__ import annotations

from collections.abc import Callable

from torch_mlir import ir
from torch_mlir.dialects import llvm

from shapescript.dialect import mlir
from shapescript.dialect.scalars import compare, op, select
from shapescript.lowering.native import code
from shapescript.lowering.native.code import Unit, Values, integer

_EAX, _ECX, _EDX = 0, 2, 3
_UNKNOWN, _NO, _YES = range(3)
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18  # Linux's numbers


def _has_bits(subleaf: int, register: int, *bits: int) -> ir.Value:
    """Looks at the extended features, which are `cpuid`'s leaf 7."""
    word, registers = integer(32), ir.Type.parse("!llvm.struct<(i32, i32, i32, i32)>")
    operands = [mlir.constant(number, word) for number in (7, subleaf)]
    reply = llvm.InlineAsmOp(registers, operands, "cpuid", "={ax},={bx},={cx},={dx},0,2", has_side_effects=True)
    wanted = mlir.constant(sum(1 << bit for bit in bits), word)
    return compare("eq", op("arith.andi", llvm.extractvalue(word, reply.result, [register]), wanted), wanted)


def _asked_once(unit: Unit, question: Callable[[], ir.Value], name: str) -> ir.Value:
    """The answer is kept, as `cpuid` takes microseconds in a virtual machine."""
    word = integer(32)

    def define(name: str) -> None:
        linkage, start = ir.Attribute.parse("#llvm.linkage<internal>"), ir.IntegerAttr.get(word, _UNKNOWN)
        llvm.GlobalOp(word, name, linkage, value=start, ip=ir.InsertionPoint(unit.module.body))

    def ask() -> Values:
        answer = select(question(), mlir.constant(_YES, word), mlir.constant(_NO, word))
        code.store(answer, address)  # Threads that race here all store the same.
        return [answer]

    address = llvm.mlir_addressof(code.pointer(), unit.once(name, name, define))
    kept = code.load(address, word)
    return compare("eq", code.choose(compare("eq", kept, _UNKNOWN), ask, [kept])[0], _YES)


def multiplies_bf16(unit: Unit) -> ir.Value:
    return _asked_once(unit, lambda: _has_bits(1, _EAX, 5), "has_bf16")


def has_vnni(unit: Unit) -> ir.Value:
    return _asked_once(unit, lambda: _has_bits(0, _ECX, 11), "has_vnni")


def has_tiles(unit: Unit) -> ir.Value:
    """Whether the CPU has AMX for bf16, and Linux lets this process use it."""

    def request() -> Values:
        operands = [mlir.constant(number, integer()) for number in (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA)]
        constraints = "={ax},0,{di},{si},~{rcx},~{r11},~{memory},~{flags}"
        reply = llvm.InlineAsmOp(integer(), operands, "syscall", constraints, has_side_effects=True)
        return [compare("eq", reply.result, 0)]

    no = mlir.constant(0, integer(1))
    return _asked_once(unit, lambda: code.choose(_has_bits(0, _EDX, 22, 24), request, [no])[0], "has_tiles")
