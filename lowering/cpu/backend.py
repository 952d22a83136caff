"""The CPU's side of the host program: kernels are functions in the same library, launched by address."""

from __future__ import annotations

from collections.abc import Sequence

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.dialect.sizes import Size
from shapescript.lowering.cpu.contractions import emit_stage
from shapescript.lowering.cpu.frame import Frame, kernel_inputs
from shapescript.lowering.cpu.primitives import emit_primitive, share_out
from shapescript.lowering.cpu.tiling import TiledKernel
from shapescript.lowering.host.protocols import Host, RangeCheck
from shapescript.lowering.kernel.primitives import Primitive
from shapescript.lowering.kernel.reading import Kernel
from shapescript.lowering.native import code
from shapescript.lowering.native.code import Int, Unit
from shapescript.lowering.native.target import Cpu


class CpuBackend:
    def __init__(self, unit: Unit, cpu: Cpu) -> None:
        self.unit, self.cpu = unit, cpu

    def handle(self, kernel: TiledKernel | Primitive) -> ir.Value:
        name = self.unit.once(
            kernel if isinstance(kernel, Primitive) else object(), "kernel", lambda name: self._define(name, kernel)
        )
        signature = ir.FunctionType.get(kernel_inputs(), [])
        function = mlir.create("func.constant", [signature], value=ir.FlatSymbolRefAttr.get(name)).result
        address = mlir.create("builtin.unrealized_conversion_cast", [code.pointer()], [function]).result
        return mlir.create("llvm.ptrtoint", [code.integer()], [address]).result

    def run_primitive(
        self, host: Host, primitive: Primitive, buffers: Sequence[ir.Value], extents: Sequence[Size]
    ) -> None:
        amounts = (Int(host.size(size)) for size in share_out(primitive, extents))
        host.launch(self.handle(primitive), [*buffers, *map(host.size, extents)], *amounts)

    def run_kernel(self, host: Host, kernel: Kernel, checks: Sequence[RangeCheck]) -> None:
        assert not checks
        tiled = TiledKernel(kernel)
        amounts = (Int(host.size(size)) for size in (tiled.tiles, tiled.scratch_bytes, tiled.work))
        host.launch(self.handle(tiled), [host.slot(x) for x in (*tiled.buffers, *tiled.scalars)], *amounts)

    def _define(self, name: str, kernel: TiledKernel | Primitive) -> None:
        with self.unit.function(name, kernel_inputs()) as (arguments, first, end, scratch):
            if isinstance(kernel, Primitive):
                return code.repeat(
                    Int(first), Int(end), 1, lambda tile: emit_primitive(kernel, arguments, tile, scratch)
                )
            frame = Frame.enter(self.unit, self.cpu, kernel, arguments, scratch)
            code.repeat(Int(first), Int(end), 1, lambda tile: _run_tile(frame, tile))


def _run_tile(frame: Frame, tile: Int) -> None:
    frame.move_to(tile)
    for stage in frame.kernel.stages:
        with stage.op.op.location:
            emit_stage(frame, stage)
