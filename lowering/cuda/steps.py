"""Links the stages of a kernel into a graph of steps over whole tensors.

Each plan then chooses blocks of its own. On a GPU every shared axis is parallel in every op, so any size of block along
those axes gives the same result.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch_mlir import ir

from shapescript.dialect import mlir, sizes
from shapescript.dialect.sizes import ZERO, Size, Symbol
from shapescript.lowering.kernel.axes import Span
from shapescript.lowering.kernel.masked_loops import STEPS
from shapescript.lowering.kernel.reading import Kernel
from shapescript.lowering.kernel.stages import Stage, backward_slice, read_stages
from shapescript.lowering.linalg.generics import Generic, loop_symbol
from shapescript.lowering.linalg.shapes import VIEWS, Layout, ravel, reassociation, root_of, row_major

Place = tuple[Size, ...]  # a position along each loop


def unravel(flat: Size, extents: Sequence[Size]) -> list[Size]:
    """The algebra cancels these divisions again wherever an operand's strides allow."""
    place = [ZERO] * len(extents)
    wide = [i for i, extent in enumerate(extents) if extent != 1]
    for i in reversed(wide):
        place[i], flat = (flat, ZERO) if i == wide[0] else (flat % extents[i], flat // extents[i])
    return place


def loop_place(count: int) -> Place:
    return tuple(Size.of(loop_symbol(loop)) for loop in range(count))


def moved(place: Place, to: Place) -> Place:
    """`place` is in terms of a step's loops, and `to` says where those stand."""
    values = {loop_symbol(loop): at for loop, at in enumerate(to)}
    return tuple(at.substitute(values) for at in place)


@dataclass(frozen=True)
class Element:
    """One element of a buffer."""

    root: ir.Value
    offset: Size

    def at(self, place: Place) -> Element:
        return Element(self.root, *moved((self.offset,), place))


@dataclass(frozen=True)
class Result:
    """One element of an earlier step's result."""

    step: Step
    place: Place

    def at(self, place: Place) -> Result:
        return Result(self.step, moved(self.place, place))


Source = Element | Result


@dataclass(eq=False)
class Step:
    stage: Stage
    free_loops: list[int]  # the loop along each free axis
    sources: dict[ir.Value, Source] = field(default_factory=dict)  # for each element that the body reads
    target: Element | None = None  # if it is one of the kernel's results
    layouts: list[Layout] = field(default_factory=list)  # of the sources in memory and the target, over the loops
    upstream: set[Step] = field(default_factory=set)  # itself, and every step that it comes from
    # Whether each element takes a reduction. A row's statistic is computed once for the row, so it does not count.
    is_expensive: bool = False
    level: int = 0  # the most reductions on any path that ends in it

    @property
    def op(self) -> Generic:
        return self.stage.op

    @property
    def extents(self) -> tuple[Size, ...]:
        return self.stage.extents

    def indices(self, place: Place) -> Place:
        """Gives what `linalg.index` is for each loop. It differs from `place` along a masked loop that starts late."""
        return tuple(at + self.stage.origins.get(loop, ZERO) for loop, at in enumerate(place))

    @property
    def inner_loops(self) -> list[int]:
        """The result's loops that a tile has all of."""
        return [loop for loop in range(self.op.rank) if loop not in self.free_loops]

    @property
    def summed_loops(self) -> list[int]:
        return list(range(self.op.rank, len(self.extents)))

    @property
    def links(self) -> list[Result]:
        return [source for source in self.sources.values() if isinstance(source, Result)]

    def volume(self, loops: Sequence[int]) -> Size:
        return sizes.product(self.extents[loop] for loop in loops)

    def needs(self, value: ir.Value) -> tuple[list[ir.OpView], list[ir.Value]]:
        return backward_slice(self.stage.body, value, self.stage.elements)


class Steps:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.shared = kernel.extents
        # This bounds the one size that differs from tile to tile.
        self.largest: Mapping[Symbol, Size] = {STEPS: kernel.masked.size} if kernel.masked else {}
        self._tile = [(Symbol(f"origin{k}"), Symbol(f"extent{k}")) for k in range(len(self.shared))]
        spans = [Span(Size.of(origin), Size.of(extent)) for origin, extent in self._tile]
        self._needed = kernel.masked.needed(kernel, spans) if kernel.masked else ZERO
        self._made: dict[ir.Value, Step] = {}
        self.all = [self._read(stage) for stage in read_stages(kernel, kernel.whole, guards_gathers=True)]

    @property
    def buffers(self) -> list[ir.Value]:
        """The tensors that the steps load and store at strides, in the order in which they first do."""
        return list(dict.fromkeys(root_of(layout.root) for step in self.all for layout in step.layouts))

    @functools.cached_property
    def products(self) -> list[Step]:
        """The contractions that may be a `tl.dot`.

        One in f64 must stand alone and load f64, as Triton cannot give its tensor cores values that were narrower.
        """
        sums = [step for step in self.all if step.op.combiner]
        if len(sums) == 1 and (product := sums[0].op.contraction) and not sums[0].links:
            factors = product.left, product.right
            if all(isinstance(x.element.type, ir.F64Type) and not x.has_prologue for x in factors):
                return sums
        return [step for step in sums if step.op.contraction and isinstance(step.op.element, ir.F32Type)]

    def ends_masked_loop(self, axis: int) -> bool:
        """Whether the steps of the masked loop depend on where a tile ends along a shared axis."""
        return self._tile[axis][1] in self._needed.symbols()

    def masked_steps(self, tile: Sequence[Span]) -> Size:
        """Gives the number of steps that the masked loop takes in a tile."""
        values = {
            x: size for pair, span in zip(self._tile, tile, strict=True) for x, size in zip(pair, span[:2], strict=True)
        }
        return sizes.minimum(self.largest[STEPS], self._needed.substitute(values))

    def _read(self, stage: Stage) -> Step:
        op = stage.op
        step, loops = Step(stage, self.kernel.shared_loops(op)), loop_place(len(op.extents))

        def element(layout: Layout) -> Element:
            step.layouts.append(Layout(layout.root, step.extents, layout.strides, layout.offset))
            return Element(root_of(layout.root), layout.offset + ravel(loops, layout.strides))

        for name, (value, map_), layout in zip(stage.elements, op.inputs, stage.operands, strict=False):
            is_own = root_of(value) in self._made
            step.sources[name] = self._link(value, [loops[loop] for loop in map_]) if is_own else element(layout)
        if op in self.kernel.outputs:
            step.target = element(stage.operands[-1])
        self._made[op.result] = step
        step.upstream = {step}.union(*(link.step.upstream for link in step.links))
        step.is_expensive = bool(op.combiner) or any(
            x.step.is_expensive and x.step.op.rank >= op.rank for x in step.links
        )
        step.level = bool(op.combiner) + max((link.step.level for link in step.links), default=0)
        return step

    def _link(self, value: ir.Value, place: list[Size]) -> Result:
        shapes = self.kernel.shapes
        while (view := mlir.defined_by(value, *VIEWS)) is not None:
            source = view.operands[0]
            before, after = shapes.of(source), shapes.of(value)
            if view.name == "tensor.extract_slice":
                window = shapes.window_of(view)
                place = [a + b * c for a, b, c in zip(window.starts, place, window.steps, strict=True)]
            elif view.name == "tensor.expand_shape":
                place = [ravel([place[i] for i in g], row_major([after[i] for i in g])) for g in reassociation(view)]
            else:
                groups = zip(place, reassociation(view), strict=True)
                place = [at for flat, g in groups for at in unravel(flat, [before[i] for i in g])] or [ZERO] * len(
                    before
                )
            value = source
        return Result(self._made[value], tuple(place))


def runs_on(step: Step, outer: int, inner: int) -> bool:
    """Whether two of a step's loops can be one, with no division in an address or an index."""
    follows = all(x.strides[outer] == x.strides[inner] * step.extents[inner] for x in step.layouts)
    return follows and not {outer, inner} & step.op.indexed_loops
