"""Prints a kernel as Triton.

A program takes tiles in turn. Each stage walks its tile in blocks of rows by columns, where either
side may be several loops taken as one. Stages hand over through the program's own scratch memory,
with a barrier between them. This plan is valid at any size.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlir import ir

from shapescript.dialect import mlir, scalars, sizes
from shapescript.dialect.sizes import Size
from shapescript.lowering.cuda.text import Text, constant, pointer_type, size_text, spell, type_name
from shapescript.lowering.generics import accumulator_dtype
from shapescript.lowering.kernels import Kernel
from shapescript.lowering.shapes import Layout
from shapescript.lowering.stages import Loop, Stage

_BLOCK = 1024  # elements in a block, at most
_REDUCERS = {
    "add": "tl.sum({0}, 1)",
    "mul": "tl.reduce({0}, 1, _multiply)",
    "max": "tl.max({0}, 1)",
    "min": "tl.min({0}, 1)",
}
_COMBINERS = {"add": "{0} + {1}", "mul": "{0} * {1}", "max": "_greater({0}, {1})", "min": "_lesser({0}, {1})"}


@dataclass(frozen=True)
class Side:
    """One side of a block: the position along each of its loops, and which positions exist."""

    loops: Sequence[Loop]
    positions: Sequence[str]
    mask: str


def _block_size(loops: Sequence[Loop], most: int, least: int = 1) -> int:
    known = sizes.product(loop.extent for loop in loops).literal
    return most if known is None else max(min(1 << max(known - 1, 0).bit_length(), most), least)


class _Printer:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.text = kernel, Text()
        self.addresses = {root: f"buffer{i}" for i, root in enumerate(kernel.buffers)}
        self.scalars = {value: f"scalar{i}" for i, value in enumerate(kernel.scalars)}
        self.symbols = {
            symbol: self.scalars[value] for symbol, value in kernel.shapes.values.items() if value in self.scalars
        }
        self.parameters = {name: pointer_type(root.type.element_type) for root, name in self.addresses.items()}
        self.parameters |= dict.fromkeys(self.scalars.values(), "i64")

    def size(self, size: Size) -> str:
        return size_text(size, self.symbols)

    def print(self) -> None:
        text, kernel = self.text, self.kernel
        for value, name in self.scalars.items():
            if str(value.type) in ("f64", "i1"):
                self.scalars[value] = text.let(
                    "x", f"{name} != 0" if str(value.type) == "i1" else f"{name}.to(tl.float64, bitcast=True)"
                )
        for root, offset in kernel.scratch.items():
            element = "tl.int8" if str(root.type.element_type) == "i1" else type_name(root.type.element_type)
            start = f"scratch + tl.program_id(0).to(tl.int64) * scratch_bytes + {self.size(offset)}"
            self.addresses[root] = text.let("local", f"({start}).to(tl.pointer_type({element}))")
        with text.loop("tl.program_id(0)", "tiles", "tl.num_programs(0)") as tile:
            counts = [Loop(axis.count, (), False) for axis in kernel.axes]
            for axis, position in zip(kernel.axes, self.unravel(tile, counts), strict=True):
                full = self.size(axis.tile)
                extent = text.let("extent", f"tl.minimum({full}, {self.size(axis.size)} - {position} * {full})")
                self.symbols |= {axis.position: position, axis.extent: extent}
            for symbol, (a, b) in kernel.limits.items():
                self.symbols[symbol] = text.let("limit", f"tl.minimum({self.size(a)}, {self.size(b)})")
            for stage in kernel.stages:
                (self.product if self.suits_dot(stage) else self.reduction if stage.op.combiner else self.elementwise)(
                    stage
                )
                if len(kernel.stages) > 1:
                    text.line("tl.debug_barrier()")

    def unravel(self, flat: str, loops: Sequence[Loop]) -> list[str]:
        positions = []
        for loop in reversed(loops[1:]):
            extent = self.size(sizes.maximum(loop.extent, 1))
            positions.append(self.text.let("at", f"{flat} % {extent}"))
            flat = self.text.let("rest", f"{flat} // {extent}")
        return [flat, *reversed(positions)][: len(loops)]

    def side(self, loops: Sequence[Loop], first: str, block: int, spread: str) -> Side:
        flat = self.text.let("at", f"({first} + tl.arange(0, {block})){spread}")
        return Side(loops, self.unravel(flat, loops), self.text.let("live", f"{flat} < {self.volume(loops)}"))

    def volume(self, loops: Sequence[Loop]) -> str:
        return self.size(sizes.product(loop.extent for loop in loops))

    def start(self, layout: Layout) -> str:
        return self.addresses[layout.root] + f" + {self.size(layout.offset)}" * (layout.offset != 0)

    def place(self, stage: Stage, operand: int, sides: Sequence[Side]) -> tuple[str, str]:
        """An operand's addresses in a block, and their mask. Sides that it does not move along are left out."""
        terms, masks = [], []
        for side in sides:
            steps = [
                (at, loop.strides[operand])
                for at, loop in zip(side.positions, side.loops, strict=True)
                if loop.strides[operand] != 0
            ]
            terms += [at if stride == 1 else f"{at} * {self.size(stride)}" for at, stride in steps]
            masks += [side.mask] * bool(steps and side.mask)
        return " + ".join([self.start(stage.operands[operand]), *terms]), " & ".join(masks)

    def load(self, address: str, mask: str, element: ir.Type) -> str:
        value = f"tl.load({address}, mask={mask}, other=0)" if mask else f"tl.load({address})"
        return self.text.let("x", value + " != 0" * (str(element) == "i1"))

    def store(self, stage: Stage, value: str, sides: Sequence[Side], shape: Sequence[int]) -> None:
        address, mask = self.place(stage, -1, sides)[0], " & ".join(side.mask for side in sides if side.mask)
        value += ".to(tl.int8)" * (str(stage.op.element) == "i1")
        self.text.line(f"tl.store({address} + tl.zeros({list(shape)}, tl.int32), {value}, mask={mask})")

    def gather(self, stage: Stage, op: ir.OpView, place: Sequence[str]) -> str:
        """Every gather is masked to its source's bounds, as a failed check has not stopped the device."""
        layout = stage.gathered[op.operands[0]]
        address = " + ".join(
            [self.start(layout), *(f"{at} * {self.size(s)}" for at, s in zip(place, layout.strides, strict=True))]
        )
        mask = " & ".join(
            f"({at} >= 0) & ({at} < {self.size(size)})" for at, size in zip(place, layout.shape, strict=True)
        )
        return self.load(address, mask, op.result.type)

    def compute(self, stage: Stage, sides: Sequence[Side]) -> str:
        op = stage.op
        names = {
            argument: self.load(*self.place(stage, i, sides), argument.type)
            for i, argument in enumerate(stage.elements)
        }
        positions = {loop.dimension: at for side in sides for loop, at in zip(side.loops, side.positions, strict=True)}

        def name(value: ir.Value) -> str:
            if value not in names:
                if (number := mlir.constant_value(value)) is not None:
                    names[value] = self.text.let("c", constant(number, value.type))
                elif isinstance(value.type, ir.IndexType):
                    names[value] = self.text.let("n", f"tl.cast({self.size(self.kernel.shapes.read(value))}, tl.int64)")
                else:
                    return self.scalars[value]
            return names[value]

        for inner in stage.body:
            if inner.name == "linalg.index":
                names[inner.result] = positions[inner.attributes["dim"].value]
            elif inner.name in ("tensor.extract", "scf.if"):
                extract = inner if inner.name == "tensor.extract" else mlir.body(inner).operations[0]
                names[inner.result] = self.gather(stage, extract, [name(at) for at in list(extract.operands)[1:]])
            elif inner.name != "arith.constant":
                names[inner.result] = self.text.let("x", spell(inner, [name(value) for value in inner.operands]))
        return name(op.value)

    def elementwise(self, stage: Stage) -> None:
        rows, columns = stage.loops[:-1], stage.loops[-1:]
        width = _block_size(columns, 128 if rows else _BLOCK)
        height = _block_size(rows, _BLOCK // width)
        with self.text.loop("0", self.volume(rows), height) as row:
            down = self.side(rows, row, height, "[:, None]")
            with self.text.loop("0", self.volume(columns), width) as column:
                sides = down, self.side(columns, column, width, "[None, :]")
                self.store(stage, self.compute(stage, sides), sides, (height, width))

    def reduction(self, stage: Stage) -> None:
        text, rows, summed, function = self.text, stage.parallel, stage.reductions, str(stage.op.combiner)
        is_contiguous = any(stride == 1 for stride in summed[-1].strides)
        width = _block_size(summed, (128 if is_contiguous else 16) if rows else _BLOCK)
        height, element = _block_size(rows, _BLOCK // width), stage.op.element
        identity = scalars.identity(function, accumulator_dtype(element))
        with text.loop("0", self.volume(rows), height) as row:
            down = self.side(rows, row, height, "[:, None]")
            total = text.let("total", constant(identity, element, (height, width)))
            lost = (
                text.let("lost", total)
                if function == "add" and isinstance(element, ir.F32Type) and _block_size(summed, 1 << 20) > 256 * width
                else None
            )
            with text.loop("0", self.volume(summed), width) as first:
                across = self.side(summed, first, width, "[None, :]")
                value = text.let(
                    "x",
                    f"tl.where({across.mask}, {self.compute(stage, (down, across))}, {constant(identity, element)})",
                )
                text.line(
                    f"{total}, {lost} = _add_exactly({total}, {lost}, {value})"
                    if lost
                    else f"{total} = {_COMBINERS[function].format(total, value)}"
                )
            result = _REDUCERS[function].format(total)
            if function in ("max", "min") and isinstance(element, ir.FloatType):  # Triton's own would drop NaN.
                result = f"tl.where(tl.max(({total} != {total}).to(tl.int32), 1) > 0, {constant(float('nan'), element)}, {result})"
            self.store(stage, text.let("x", f"{result}.to({type_name(element)})[:, None]"), [down], (height, 1))

    def suits_dot(self, stage: Stage) -> bool:
        return stage.factors is not None and isinstance(stage.op.element, ir.F32Type)

    def product(self, stage: Stage) -> None:
        assert stage.factors
        text, (batch, rows, columns), summed = self.text, stage.product_loops(), stage.reductions
        operands = stage.factors
        types = [stage.elements[i].type for i in operands]
        on_tensor_cores = types[0] == types[1] and types[0].width == 16
        # Full f32 products run on the ordinary cores, where a larger block spills.
        height, width, depth = (
            _block_size(loops, 64 if on_tensor_cores else most, 16)
            for loops, most in ((rows, 32), (columns, 64), (summed, 16))
        )
        with text.loop("0", self.volume(batch), 1) as slab, text.loop("0", self.volume(rows), height) as row:
            outer, down = Side(batch, self.unravel(slab, batch), ""), self.side(rows, row, height, "[:, None]")
            with text.loop("0", self.volume(columns), width) as column:
                across = self.side(columns, column, width, "[None, :]")
                total = text.let("total", f"tl.zeros([{height}, {width}], tl.float32)")
                with text.loop("0", self.volume(summed), depth) as first:
                    pairs = (
                        (down, self.side(summed, first, depth, "[None, :]")),
                        (self.side(summed, first, depth, "[:, None]"), across),
                    )
                    factors = []
                    for i, type_, sides, shape in zip(
                        operands, types, pairs, ((height, depth), (depth, width)), strict=True
                    ):
                        address = f"{self.place(stage, i, (outer, *sides))[0]} + tl.zeros({list(shape)}, tl.int32)"
                        factors.append(
                            self.load(address, f"{sides[0].mask} & {sides[1].mask}", type_)
                            + ".to(tl.float32)" * (not on_tensor_cores)
                        )
                    text.line(f'{total} = tl.dot({", ".join(factors)}, {total}, input_precision="ieee")')
                self.store(stage, total, (outer, down, across), (height, width))


def print_kernel(kernel: Kernel) -> tuple[dict[str, str], list[str]]:
    """A kernel's own parameters with their types, and the lines of its body."""
    printer = _Printer(kernel)
    printer.print()
    return printer.parameters, printer.text.lines
