"""Code that asks an x86-64 CPU, as it runs, for its cache and for instructions that only some with AVX-512 have."""

from __future__ import annotations

from collections.abc import Callable

from torch_mlir import ir
from torch_mlir.dialects import llvm

from shapescript.dialect import mlir
from shapescript.dialect.scalars import compare, op
from shapescript.lowering.native import code
from shapescript.lowering.native.code import Int, Unit, Values, integer

_EAX, _ECX, _EDX = 0, 2, 3
_FEATURES, _CACHE = 7, 0x80000006  # leaves of `cpuid`
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18  # Linux's numbers


def _cpuid(leaf: int, subleaf: int, register: int) -> ir.Value:
    word, registers = integer(32), ir.Type.parse("!llvm.struct<(i32, i32, i32, i32)>")
    operands = [mlir.constant(number, word) for number in (leaf, subleaf)]
    reply = llvm.InlineAsmOp(registers, operands, "cpuid", "={ax},={bx},={cx},={dx},0,2", has_side_effects=True)
    value: ir.Value = llvm.extractvalue(word, reply.result, [register])
    return value


def _has_bits(subleaf: int, register: int, *bits: int) -> ir.Value:
    wanted = mlir.constant(sum(1 << bit for bit in bits), integer(32))
    return compare("eq", op("arith.andi", _cpuid(_FEATURES, subleaf, register), wanted), wanted)


def _asked_once(unit: Unit, question: Callable[[], ir.Value], name: str) -> Int:
    """The answer, a bool or an i32, is kept, as `cpuid` takes microseconds in a virtual machine."""

    def define(name: str) -> None:
        linkage, start = ir.Attribute.parse("#llvm.linkage<internal>"), ir.IntegerAttr.get(integer(), -1)
        llvm.GlobalOp(integer(), name, linkage, value=start, ip=ir.InsertionPoint(unit.module.body))

    def ask() -> Values:
        answer = op("arith.extui", question(), to=integer())
        code.store(answer, address)  # Threads that race here store the same, or answers that are as good.
        return [answer]

    address = llvm.mlir_addressof(code.pointer(), unit.once(name, name, define))
    kept = code.load(address, integer())
    return Int(code.choose(Int(kept) < 0, ask, [kept])[0])


def cache_kibibytes(unit: Unit) -> Int:
    """The size of a core's second-level cache. A virtual machine may give 0."""
    return _asked_once(unit, lambda: _cpuid(_CACHE, 0, _ECX), "cache") // (1 << 16)


def multiplies_bf16(unit: Unit) -> ir.Value:
    return _asked_once(unit, lambda: _has_bits(1, _EAX, 5), "has_bf16") > 0


def has_vnni(unit: Unit) -> ir.Value:
    return _asked_once(unit, lambda: _has_bits(0, _ECX, 11), "has_vnni") > 0


def has_tiles(unit: Unit) -> ir.Value:
    """Whether the CPU has AMX, and Linux lets this process use it."""

    def request() -> Values:
        operands = [mlir.constant(number, integer()) for number in (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA)]
        constraints = "={ax},0,{di},{si},~{rcx},~{r11},~{memory},~{flags}"
        reply = llvm.InlineAsmOp(integer(), operands, "syscall", constraints, has_side_effects=True)
        return [compare("eq", reply.result, 0)]

    no = mlir.constant(0, integer(1))
    return _asked_once(unit, lambda: code.choose(_has_bits(0, _EDX, 22, 24, 25), request, [no])[0], "has_tiles") > 0
