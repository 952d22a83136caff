"""A kernel's function: it unpacks the arguments, and runs every stage on each of a range of tiles."""

from __future__ import annotations

from dataclasses import dataclass

from torch_mlir import ir

from shapescript.dialect.sizes import Size, Symbol
from shapescript.lowering.cpu.tiling import TiledKernel
from shapescript.lowering.kernel.masked_loops import STEPS
from shapescript.lowering.linalg.shapes import Layout
from shapescript.lowering.native import code
from shapescript.lowering.native.code import Int, Unit
from shapescript.lowering.native.lanes import held_type, memory_type
from shapescript.lowering.native.target import Cpu


def kernel_inputs() -> list[ir.Type]:
    """Every kernel is `void (const int64_t *arguments, int64_t first_tile, int64_t end_tile, void *scratch)`."""
    return [code.pointer(), code.integer(), code.integer(), code.pointer()]


@dataclass
class Frame:
    """The kernel's arguments, and the tile that it is on."""

    unit: Unit
    cpu: Cpu
    kernel: TiledKernel
    addresses: dict[ir.Value, ir.Value]
    scalars: dict[ir.Value, ir.Value]
    symbols: dict[Symbol, Int]

    @staticmethod
    def enter(unit: Unit, cpu: Cpu, kernel: TiledKernel, arguments: ir.Value, scratch: ir.Value) -> Frame:
        addresses = {root: code.load_slot(arguments, i, code.pointer()) for i, root in enumerate(kernel.buffers)}
        scalars = {
            v: code.load_slot(arguments, i, held_type(v.type)) for i, v in enumerate(kernel.scalars, len(addresses))
        }
        symbols = {symbol: Int(scalars[value]) for symbol, value in kernel.shapes.values.items() if value in scalars}
        frame = Frame(unit, cpu, kernel, addresses, scalars, symbols)
        addresses |= {
            root: code.advance(scratch, frame.size(offset), code.integer(8)) for root, offset in kernel.scratch.items()
        }
        return frame

    def move_to(self, tile: Int) -> None:
        for axis in reversed(self.kernel.axes):
            count, full = self.size(axis.count), self.size(axis.tile)
            position, tile = (tile, tile) if axis is self.kernel.axes[0] else (tile % count, tile // count)
            self.symbols |= {axis.position: position, axis.extent: full.min(self.size(axis.size) - position * full)}
        if self.kernel.limits:
            self.symbols[STEPS] = Int.min(*map(self.size, self.kernel.limits))

    def size(self, size: Size) -> Int:
        return code.evaluate(size, self.symbols)

    def address(self, layout: Layout) -> ir.Value:
        return code.advance(
            self.addresses[layout.root], self.size(layout.offset), memory_type(layout.root.type.element_type)
        )

    def scalar(self, value: ir.Value) -> ir.Value:
        """One that a stage's body takes from outside."""
        is_size = isinstance(value.type, ir.IndexType)
        return self.size(self.kernel.shapes.read(value)).ir if is_size else self.scalars[value]
