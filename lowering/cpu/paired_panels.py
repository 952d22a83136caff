"""Microkernels for two narrow operands. Each lane holds two successive terms of the sum, and one instruction adds both."""

from __future__ import annotations

from collections.abc import Callable

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.dialect.scalars import op, select
from shapescript.lowering.cpu.panels import Panels
from shapescript.lowering.native import code
from shapescript.lowering.native.code import Int, Values
from shapescript.lowering.native.lanes import Lanes, extend

_PAIR_PRODUCTS = {16: "llvm.x86.sse2.pmadd.wd", 32: "llvm.x86.avx2.pmadd.wd", 64: "llvm.x86.avx512.pmaddw.d.512"}


class _Pairs(Panels):
    terms = 2

    def in_high_half(self, widened: ir.Value) -> ir.Value:
        """Gives i32 lanes with an element's 16 bits in the high half, and zeros in the low one."""
        raise NotImplementedError

    def across_sum(
        self, at: Callable[[Int], ir.Value], k: Int, stop: Int, stride: Int, type_: ir.Type, mask: ir.Value | None
    ) -> ir.Value:
        def bits(term: Int) -> Values:
            return [self.in_high_half(self.read(at(term), stride, type_, mask))]

        (low,) = bits(k)
        (high,) = code.choose(k + 1 < stop, lambda: bits(k + 1), [mlir.constant(0, low.type)])
        both = op("arith.ori", op("arith.shrui", low, mlir.constant(16, low.type)), high)
        return op("arith.bitcast", both, to=self.vector)

    def along_sum(self, address: ir.Value, stride: Int, type_: ir.Type, count: Int | None = None) -> ir.Value:
        mask = None if count is None else code.first_lanes(count, 2 * self.lanes)
        lanes = Lanes(self.unit, self.cpu, 2 * self.lanes, mask)
        halves = lanes.vector(lanes.load(address, stride, type_))
        halves = extend(halves, type_, 16) if mlir.width(type_) < 16 else halves
        # A stride of 0 fills every lane, and the half past an odd end must be 0.
        halves = halves if mask is None or stride.known != 0 else select(mask, halves, mlir.constant(0, halves.type))
        return op("llvm.bitcast", halves, to=self.vector)

    def as_pairs(self, element: ir.Type, *registers: ir.Value) -> Values:
        return [op("llvm.bitcast", x, to=code.vector_of(element, 2 * self.lanes)) for x in registers]


class Bf16Pairs(_Pairs):
    features: tuple[str, ...] = ("+avx512bf16",)

    def in_high_half(self, widened: ir.Value) -> ir.Value:
        return op("arith.bitcast", widened, to=code.vector_of(code.integer(32), self.lanes))

    def multiply_add(self, factor: ir.Value, column: ir.Value, total: ir.Value) -> ir.Value:
        pairs = self.as_pairs(self.shape.left, column, factor)
        return code.intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", self.vector, [total, *pairs])


class IntegerPairs(_Pairs):
    """For `i8`, `u8` and `i16`, summed in `i32`. Every x86-64 CPU can multiply such pairs."""

    def in_high_half(self, widened: ir.Value) -> ir.Value:
        return op("arith.shli", widened, mlir.constant(16, widened.type))

    def multiply_add(self, factor: ir.Value, column: ir.Value, total: ir.Value) -> ir.Value:
        pairs = self.as_pairs(code.integer(16), column, factor)
        return code.add(total, code.intrinsic(_PAIR_PRODUCTS[self.cpu.vector_bytes], self.vector, pairs))


class VnniPairs(IntegerPairs):
    """LLVM joins the product and the sum into one `vpdpwssd`."""

    features = ("+avx512vnni",)
