"""Microkernels for two narrow operands. Each lane holds successive terms of the sum, and one instruction adds them all."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.dialect.scalars import op, select
from shapescript.lowering.cpu.panels import Panels
from shapescript.lowering.native import code
from shapescript.lowering.native.code import Int, Values
from shapescript.lowering.native.lanes import Lanes, extend

_PAIR_PRODUCTS = {16: "llvm.x86.sse2.pmadd.wd", 32: "llvm.x86.avx2.pmadd.wd", 64: "llvm.x86.avx512.pmaddw.d.512"}


class Packed(Panels):
    terms = 2

    def in_low_bits(self, widened: ir.Value) -> ir.Value:
        """Gives i32 lanes with an element's bits at the low end, and zeros above them."""
        if isinstance(self.shape.result, ir.IntegerType):
            return op("arith.andi", widened, mlir.constant((1 << 32 // self.terms) - 1, widened.type))
        bits = op("arith.bitcast", widened, to=code.vector_of(code.integer(32), self.lanes))
        return op("arith.shrui", bits, mlir.constant(16, bits.type))

    def across_sum(
        self, at: Callable[[Int], ir.Value], k: Int, stop: Int, stride: Int, type_: ir.Type, mask: ir.Value | None
    ) -> ir.Value:
        def with_term(i: int, others: ir.Value) -> Values:
            bits = self.in_low_bits(self.read(at(k + i), stride, type_, mask))
            return [op("arith.ori", others, op("arith.shli", bits, mlir.constant(i * 32 // self.terms, bits.type)))]

        packed = self.in_low_bits(self.read(at(k), stride, type_, mask))
        for i in range(1, self.terms):
            (packed,) = code.choose(k + i < stop, partial(with_term, i, packed), [packed])
        return op("arith.bitcast", packed, to=self.vector)

    def along_sum(self, address: ir.Value, stride: Int, type_: ir.Type, count: Int | None = None) -> ir.Value:
        mask, bits = None if count is None else code.first_lanes(count, self.terms * self.lanes), 32 // self.terms
        lanes = Lanes(self.unit, self.cpu, self.terms * self.lanes, mask)
        terms = lanes.vector(lanes.load(address, stride, type_))
        terms = extend(terms, type_, bits) if mlir.width(type_) < bits else terms
        # A stride of 0 fills every lane, and the terms past the end must be 0.
        terms = terms if mask is None or stride.known != 0 else select(mask, terms, mlir.constant(0, terms.type))
        return op("llvm.bitcast", terms, to=self.vector)

    def as_pairs(self, element: ir.Type, *registers: ir.Value) -> Values:
        return [op("llvm.bitcast", x, to=code.vector_of(element, 2 * self.lanes)) for x in registers]


class Bf16Pairs(Packed):
    features: tuple[str, ...] = ("+avx512bf16",)

    def multiply_add(self, factor: ir.Value, column: ir.Value, total: ir.Value) -> ir.Value:
        pairs = self.as_pairs(self.shape.left, column, factor)
        return code.intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", self.vector, [total, *pairs])


class IntegerPairs(Packed):
    """For `i8`, `u8` and `i16`, summed in `i32`. Every x86-64 CPU can multiply such pairs."""

    def multiply_add(self, factor: ir.Value, column: ir.Value, total: ir.Value) -> ir.Value:
        pairs = self.as_pairs(code.integer(16), column, factor)
        return code.add(total, code.intrinsic(_PAIR_PRODUCTS[self.cpu.vector_bytes], self.vector, pairs))


class VnniPairs(IntegerPairs):
    """LLVM joins the product and the sum into one `vpdpwssd`."""

    features = ("+avx512vnni",)
