"""Applies a CPU schedule to a kernel: it finds the loops of each stage on one tile, and lays out the scratch memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch_mlir import ir

from shapescript.dialect import mlir, sizes
from shapescript.dialect.sizes import ZERO, Size, Symbol
from shapescript.lowering.cpu.schedule import read_schedule
from shapescript.lowering.kernel.axes import Span
from shapescript.lowering.kernel.masked_loops import STEPS
from shapescript.lowering.kernel.ops import destinations
from shapescript.lowering.kernel.reading import Kernel
from shapescript.lowering.kernel.stages import SCRATCH_ALIGNMENT, Stage, read_stages
from shapescript.lowering.linalg.generics import cost_of
from shapescript.lowering.linalg.shapes import element_bytes, is_tensor, root_of


@dataclass(frozen=True)
class TiledAxis:
    """A shared axis of length `size`, cut into `count` tiles of length `tile`. The last may be shorter."""

    position: Symbol  # the number of the current tile
    extent: Symbol  # the length of the current tile
    tile: Size
    size: Size
    count: Size
    nest: int

    @property
    def span(self) -> Span:
        if self.count == 1:
            return Span(ZERO, self.size, ZERO)
        return Span(Size.of(self.position) * self.tile, Size.of(self.extent), Size.of(self.position))


@dataclass(frozen=True, eq=False)
class StridedLoop:
    """One loop of a stage, or several that can run as one because of how their operands lie in memory."""

    extent: Size
    strides: tuple[Size, ...]  # of the inputs, and then of the result
    is_reduction: bool
    reach: int = 0  # an estimate of its extent in all tiles together
    dimension: int | None = None  # which `linalg.index` it is, if the body needs that
    runs_on: bool = False  # whether, in the result, a step of it goes on where the next loop ends


@dataclass(frozen=True)
class TiledStage(Stage):
    loops: tuple[StridedLoop, ...]
    is_in_place: bool = False  # whether its result may lie where one of its inputs does

    @property
    def parallel(self) -> list[StridedLoop]:
        return [loop for loop in self.loops if not loop.is_reduction]

    @property
    def reductions(self) -> list[StridedLoop]:
        return [loop for loop in self.loops if loop.is_reduction]

    @property
    def cost(self) -> int:
        """Estimates the instructions for one element. An index takes one more if the tile's origin is added to it."""
        return cost_of(self.body) + sum(origin != 0 for origin in self.origins.values())

    @property
    def factors(self) -> tuple[int, int] | None:
        """Which inputs are the left and the right operand, if this is a contraction."""
        contraction = self.op.contraction
        if contraction is None or contraction.right.has_prologue or len(self.elements) != 2:
            return None
        return self.elements.index(contraction.left.element), self.elements.index(contraction.right.element)

    @property
    def row_loops(self) -> list[StridedLoop]:
        """The loops of a contraction along which its right operand stays the same."""
        assert self.factors
        return [loop for loop in self.parallel[:-1] if loop.strides[self.factors[1]] == 0]


class TiledKernel:
    """Its function takes 8 bytes for each argument: first the addresses of `buffers`, and then `scalars`."""

    def __init__(self, kernel: Kernel) -> None:
        self.shapes, self.work = kernel.shapes, kernel.work
        nests = {k: number for number, nest in enumerate(read_schedule(kernel).nests) for k in nest}
        self.axes = [
            TiledAxis(Symbol(f"tile{k}"), Symbol(f"extent{k}"), tile, size, count, nests[k])
            for k, (size, tile, count) in enumerate(
                zip(kernel.extents, kernel.sizes[::2], kernel.sizes[1::2], strict=True)
            )
        ]
        self.triangle = [self.axes[k] for k in kernel.triangle]
        self.tiles = sizes.product(axis.count for axis in self.axes)
        tile = [axis.span for axis in self.axes]
        # The masked loop takes the lesser of these two numbers of steps.
        self.limits = (kernel.masked.size, kernel.masked.needed(kernel, tile)) if kernel.masked else None
        self.stages = [_with_loops(stage, self.axes) for stage in read_stages(kernel, tile, guards_gathers=False)]
        self.scratch: dict[ir.Value, Size] = {}  # the offset of each intermediate in a worker's scratch, in bytes
        self.scratch_bytes = ZERO
        self._lay_out_scratch(kernel)
        layouts = [layout for stage in self.stages for layout in (*stage.operands, *stage.gathered.values())]
        self.buffers = list(dict.fromkeys(root_of(x.root) for x in layouts if x.root not in self.scratch))
        self.scalars = self._find_scalars([size for x in layouts for size in (x.offset, *x.shape, *x.strides)])

    def _lay_out_scratch(self, kernel: Kernel) -> None:
        """An intermediate takes the place of a dead one of the same size, because that memory is still in cache."""
        largest = {axis.extent: axis.tile for axis in self.axes} | ({STEPS: self.limits[0]} if self.limits else {})
        last_read = {layout.root: i for i, stage in enumerate(self.stages) for layout in stage.operands}
        starts = dict(zip(mlir.results(kernel.op), destinations(kernel.op), strict=True))
        slots: list[tuple[Size, Size, int]] = []  # an offset, a number of bytes, and the last stage that needs them
        for i, stage in enumerate(self.stages):
            if stage.op in kernel.outputs:
                is_new = mlir.defined_by(starts[kernel.outputs[stage.op].result], "tensor.empty") is not None
                self.stages[i] = replace(stage, is_in_place=not is_new)
                continue
            bytes_ = (sizes.product(stage.shape) * element_bytes(stage.op.element)).substitute(largest)
            # An elementwise stage may overwrite an input that it reads in its own order, and for the last time.
            own = [x.root for x in stage.operands[:-1] if not stage.op.combiner and _is_read_in_step(stage, x.root)]
            spent = [self.scratch[root] for root in own if root in self.scratch and last_read[root] == i]
            usable = [j for j, (at, size, last) in enumerate(slots) if size == bytes_ and (last < i or at in spent)]
            free = max(usable, key=lambda j: slots[j][2], default=len(slots))
            if free == len(slots):
                slots.append((self.scratch_bytes, bytes_, i))
                self.scratch_bytes += sizes.cdiv(bytes_, SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
            slots[free] = (slots[free][0], bytes_, last_read[stage.op.result])
            self.scratch[stage.op.result] = slots[free][0]
            self.stages[i] = replace(stage, is_in_place=slots[free][0] in spent)

    def _find_scalars(self, in_layouts: Sequence[Size]) -> list[ir.Value]:
        """Lists the run-time sizes and the other scalars that the host must pass."""
        outer = (x for stage in self.stages for x in stage.op.captured if not is_tensor(x))
        captured = [x for x in outer if mlir.constant_value(x) is None]
        used = [*in_layouts, *(self.limits or ()), *(x for a in self.axes for x in (a.tile, a.size, a.count))]
        used += [size for stage in self.stages for size in (*stage.extents, *stage.origins.values())]
        used += [self.shapes.read(value) for value in captured if isinstance(value.type, ir.IndexType)]
        own = {STEPS, *(symbol for axis in self.axes for symbol in (axis.position, axis.extent))}
        passed = [self.shapes.values[symbol] for size in used for symbol in size.symbols() if symbol not in own]
        return list(dict.fromkeys([*passed, *(x for x in captured if not isinstance(x.type, ir.IndexType))]))


def _is_read_in_step(stage: TiledStage, root: ir.Value) -> bool:
    """Whether a stage reads each element of a buffer at the offset at which it then writes its own result."""
    reads = [i for i, layout in enumerate(stage.operands) if layout.root == root]
    in_step = all(
        stage.operands[i].offset == 0 and loop.strides[i] == loop.strides[-1] for i in reads for loop in stage.loops
    )
    return in_step and element_bytes(root.type.element_type) == element_bytes(stage.op.element)


def _follows_on(outer: StridedLoop, inner: StridedLoop, axes: Sequence[TiledAxis]) -> bool:
    """Whether a step of `outer` goes on where `inner` ends, in every operand."""
    if outer.is_reduction != inner.is_reduction or outer.dimension is not None or inner.dimension is not None:
        return False
    spans = [inner.extent]
    for i, axis in enumerate(axes):
        if outer.extent == Size.of(axis.extent):
            # If this loop has a second step, the later axes of its nest are whole.
            spans.append(inner.extent.substitute({a.extent: a.size for a in axes[i + 1 :] if a.nest == axis.nest}))
    return all(any(a == b * span for span in spans) for a, b in zip(outer.strides, inner.strides, strict=True))


def _with_loops(stage: Stage, axes: Sequence[TiledAxis]) -> TiledStage:
    loops: list[StridedLoop] = []
    for i, extent in reversed(list(enumerate(stage.extents))):
        strides = tuple(layout.strides[i] for layout in stage.operands)
        reach = sizes.estimate(stage.op.extents[i])
        loop = StridedLoop(extent, strides, i >= stage.op.rank, reach, i if i in stage.origins else None)
        if loops and _follows_on(loop, loops[0], axes):
            loops[0] = replace(loops[0], extent=extent * loops[0].extent, reach=reach * loops[0].reach)
        else:
            in_result = [StridedLoop(x.extent, x.strides[-1:], x.is_reduction) for x in (loop, *loops[:1])]
            loops.insert(0, replace(loop, runs_on=bool(loops) and _follows_on(in_result[0], in_result[1], axes)))
    return TiledStage(**vars(stage), loops=tuple(loops))
