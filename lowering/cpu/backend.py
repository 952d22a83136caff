"""The CPU's side of the host program: kernels are functions in the same library, launched by address."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

from torch_mlir import ir

from shapescript.dialect import mlir, sizes
from shapescript.dialect.sizes import Size
from shapescript.lowering.cpu.contractions import emit_stage
from shapescript.lowering.cpu.frame import Frame, kernel_inputs
from shapescript.lowering.cpu.primitives import emit_primitive, share_out
from shapescript.lowering.cpu.recurrences import RecurrenceKernel
from shapescript.lowering.cpu.tiling import TiledKernel
from shapescript.lowering.host.protocols import Host, RangeCheck
from shapescript.lowering.kernel.primitives import Primitive
from shapescript.lowering.kernel.reading import Kernel
from shapescript.lowering.kernel.recurrences import Recurrence
from shapescript.lowering.native import code
from shapescript.lowering.native.code import Int, Unit
from shapescript.lowering.native.target import Cpu

_LANE_WORK = 4  # the multiply-adds that take as long as an instruction on one lane of a recurrence


class CpuBackend:
    def __init__(self, unit: Unit, cpu: Cpu) -> None:
        self.unit, self.cpu = unit, cpu

    def handle(self, key: object, emit: Callable[[ir.Value, Int, Int, ir.Value], None]) -> ir.Value:
        """Gives the address of the kernel for `key`. `emit` takes its arguments, its range of tiles and its scratch."""

        def define(name: str) -> None:
            with self.unit.function(name, kernel_inputs()) as (arguments, first, end, scratch):
                emit(arguments, Int(first), Int(end), scratch)

        name, signature = self.unit.once(key, "kernel", define), ir.FunctionType.get(kernel_inputs(), [])
        function = mlir.create("func.constant", [signature], value=ir.FlatSymbolRefAttr.get(name)).result
        address = mlir.create("builtin.unrealized_conversion_cast", [code.pointer()], [function]).result
        return mlir.create("llvm.ptrtoint", [code.integer()], [address]).result

    def run_primitive(
        self, host: Host, primitive: Primitive, buffers: Sequence[ir.Value], extents: Sequence[Size]
    ) -> None:
        def emit(arguments: ir.Value, first: Int, end: Int, scratch: ir.Value) -> None:
            code.repeat(first, end, 1, lambda tile: emit_primitive(primitive, arguments, tile, scratch))

        amounts = (Int(host.size(size)) for size in share_out(primitive, extents))
        host.launch(self.handle(primitive, emit), [*buffers, *map(host.size, extents)], *amounts)

    def run_kernel(self, host: Host, kernel: Kernel, checks: Sequence[RangeCheck]) -> None:
        assert not checks
        tiled = TiledKernel(kernel)

        def emit(arguments: ir.Value, first: Int, end: Int, scratch: ir.Value) -> None:
            frame = Frame.enter(self.unit, self.cpu, tiled, arguments, scratch)
            code.repeat(first, end, 1, lambda tile: _run_tile(frame, tile))

        amounts = (Int(host.size(size)) for size in (tiled.tiles, tiled.scratch_bytes, tiled.work))
        host.launch(self.handle(tiled, emit), [host.slot(x) for x in (*tiled.buffers, *tiled.scalars)], *amounts)

    def run_recurrence(self, host: Host, recurrence: Recurrence, arguments: Sequence[ir.Value], steps: Int) -> None:
        kernel = RecurrenceKernel(recurrence, self.unit, self.cpu)
        work = steps * Int(host.size(sizes.product(recurrence.lanes))) * (recurrence.cost * _LANE_WORK)
        handle = self.handle(kernel, lambda slots, first, end, _: kernel.emit(slots, first, end))
        host.launch(handle, arguments, Int(host.size(kernel.tiles)), 0, work)


def _run_tile(frame: Frame, tile: Int) -> None:
    frame.move_to(tile)
    with code.when(_meets_triangle(frame)) if frame.kernel.triangle else contextlib.nullcontext():
        for stage in frame.kernel.stages:
            with stage.op.op.location:
                emit_stage(frame, stage)


def _meets_triangle(frame: Frame) -> ir.Value:
    rows, columns = (axis.span for axis in frame.kernel.triangle)
    return frame.size(rows.origin) < frame.size(columns.origin + columns.extent)
