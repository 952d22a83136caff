"""Decides, for one plan, in what blocks each step is computed and which results go through memory.

Steps are visited last to first, and each is computed only at the places where a later one reads it.
A loop that fits is held whole in registers. Any other is streamed: a block at a time, with whatever
feeds it computed inside. Where that would repeat expensive work, the step is stored once instead.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from torch_mlir import ir

from shapescript.dialect import sizes
from shapescript.dialect.sizes import ZERO, Size, Symbol, estimate
from shapescript.lowering.cuda.softmax import SoftmaxSum
from shapescript.lowering.cuda.steps import Place, Result, Source, Step, Steps, moved, runs_on, unravel

LEAST_DOT = 16  # A tensor core takes no side shorter than this.
_MOST_USES, _CHEAP = 4, 8


class Kind(enum.Enum):
    GRID = enum.auto()  # one block for each program
    WHOLE = enum.auto()
    STREAMED = enum.auto()


@dataclass(frozen=True, eq=False)
class Dim:
    """One dimension of a block: `block` of the positions below `volume`."""

    kind: Kind
    symbol: Symbol
    volume: Size
    block: int
    parent: Dim | None = None  # the streamed dimension whose loop holds this one's

    @property
    def position(self) -> Size:
        return Size.of(self.symbol)

    @property
    def is_scalar(self) -> bool:
        return self.block == 1 and self.kind is not Kind.WHOLE

    @property
    def loops(self) -> list[Dim]:
        """The loops that are open where this dimension is known, the outermost first."""
        return [*(self.parent.loops if self.parent else ()), self] if self.kind is Kind.STREAMED else []


@dataclass(frozen=True)
class Room:
    """What a plan allows one block."""

    elements: int
    held: int  # the longest dimension that may be whole
    streamed: int  # the longest block of a streamed one
    depth: int  # the block of a product's streamed sum
    bounds: Mapping[Size, int] = field(default_factory=dict)  # run-time volumes that the host has checked


@dataclass(eq=False)
class Use:
    """A step, computed at `place`. A reduction's own loops stand at `summed_place`."""

    step: Step
    place: Place
    summed: list[Dim] = field(default_factory=list)
    summed_place: Place = ()
    sides: tuple[list[Dim], list[Dim]] | None = None  # the rows and columns, if it is a `tl.dot`
    online: Pass | None = None

    @property
    def everywhere(self) -> Place:
        return (*self.place, *self.summed_place)

    @property
    def loops(self) -> list[Dim]:
        return [dim for dim in self.summed if dim.kind is Kind.STREAMED]


@dataclass(eq=False)
class Pass:
    """One loop that finds a maximum, and takes the sums whose terms are shifted by it."""

    peak: Result
    dim: Dim
    sums: list[Use] = field(default_factory=list)

    @functools.cached_property
    def maximum(self) -> Use:
        return Use(self.peak.step, self.peak.place, [self.dim], (self.dim.position,), online=self)


def power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def elements(dims: Iterable[Dim]) -> int:
    return math.prod(dim.block for dim in dims)


def _innermost(dims: Iterable[Dim]) -> Dim | None:
    return max((dim for dim in dims if dim.kind is Kind.STREAMED), key=lambda dim: len(dim.loops), default=None)


class Blocks:
    """`grid` lists the free axes that each of the grid's dimensions takes as one, with its block.

    With `columns`, the grid also has a dimension for the results' own loops, with that block. Each program then
    computes anew whatever its part of the results needs.
    """

    def __init__(
        self,
        steps: Steps,
        softmaxes: Mapping[Step, SoftmaxSum],
        grid: Sequence[tuple[Sequence[int], int]],
        room: Room,
        columns: int = 0,
    ) -> None:
        self.steps, self.softmaxes, self.room, self.column_block = steps, softmaxes, room, columns
        self.dims: dict[Symbol, Dim] = {}
        self.uses: dict[Step, dict[Place, Use]] = {step: {} for step in steps.all}
        self.stored: dict[Step, tuple[Use, list[Dim]]] = {}  # with the dimensions of its inner loops
        self.read_back: set[Step] = set()
        self.largest = 1  # the elements in any one block
        self._wholes: dict[tuple[Size, int], list[Dim]] = {}
        self.passes: dict[tuple[Result, Dim | None], Pass] = {}
        self._loops: dict[tuple[Size, int, Dim | None, int], Dim] = {}
        self.siblings: dict[Dim, list[Use]] = {}  # the reductions that run in each outermost loop of one
        self.grid: list[Dim] = []
        widths = [step.volume(step.inner_loops) for step in steps.all if columns and step.target and step.inner_loops]
        self.columns = {width: self._new(Kind.GRID, width, columns) for width in dict.fromkeys(widths)}
        self.free_place: dict[int, Size] = {}
        for axes, block in grid:
            extents = [steps.shared[k] for k in axes]
            self.grid.append(self._new(Kind.GRID, sizes.product(extents), block))
            self.free_place.update(zip(axes, unravel(self.grid[-1].position, extents), strict=True))
        for step in reversed(steps.all):
            self._settle(step)

    @functools.cached_property
    def counts(self) -> list[Size]:
        """The tiles along each of the grid's dimensions. The results' columns come last."""
        counts = [sizes.cdiv(dim.volume, dim.block) for dim in self.grid]
        across = [sizes.cdiv(dim.volume, dim.block) for dim in self.columns.values()]
        return counts + ([functools.reduce(sizes.maximum, across, sizes.ONE)] if across else [])

    def dims_of(self, place: Iterable[Size]) -> list[Dim]:
        return list(dict.fromkeys(self.dims[s] for at in place for s in at.symbols() if s in self.dims))

    def shape_of(self, place: Iterable[Size]) -> list[Dim]:
        return [dim for dim in self.dims_of(place) if not dim.is_scalar]

    def standard(self, place: Place) -> tuple[Place, dict[Dim, Dim]]:
        """Whole dimensions of one size are interchangeable. Gives the place in the first such, and what each stands for."""
        renamed: dict[Dim, Dim] = {}
        for dim in self.dims_of(place):
            if dim.kind is Kind.WHOLE:
                renamed[self._whole(dim.volume, dim.block, renamed)] = dim
        values = {old.symbol: new.position for new, old in renamed.items() if new is not old}
        return tuple(at.substitute(values) for at in place) if values else place, renamed

    def _new(self, kind: Kind, volume: Size, block: int, parent: Dim | None = None) -> Dim:
        dim = Dim(kind, Symbol(f"dim{len(self.dims)}"), volume, block, parent)
        self.dims[dim.symbol] = dim
        return dim

    def _whole(self, volume: Size, block: int, taken: Iterable[Dim]) -> Dim:
        alike = self._wholes.setdefault((volume, block), [])
        if all(dim in taken for dim in alike):
            alike.append(self._new(Kind.WHOLE, volume, block))
        return next(dim for dim in alike if dim not in taken)

    def _streamed(self, step: Step, volume: Size, block: int, parent: Dim | None, may_share: bool) -> Dim:
        """Reductions of one level cannot need each other, so they share a loop, and what it loads and computes."""
        if not may_share or step in self.softmaxes:
            return self._new(Kind.STREAMED, volume, block, parent)
        if (key := (volume, block, parent, step.level)) not in self._loops:
            self._loops[key] = self._new(Kind.STREAMED, volume, block, parent)
        return self._loops[key]

    def _held_block(self, volume: Size, most: int) -> int | None:
        largest = volume.substitute(self.steps.largest)
        bound = self.room.bounds.get(largest, largest.literal)
        return power_of_two(bound) if bound is not None and power_of_two(bound) <= min(most, self.room.held) else None

    def _divide(
        self, step: Step, groups: Sequence[Sequence[int]], around: Sequence[Dim]
    ) -> tuple[list[Dim], dict[int, Size]]:
        """A dimension for each group of loops. The innermost has the first claim on the room."""
        groups = [loops for loops in groups if step.volume(loops) != 1]
        left, blocks = max(self.room.elements // elements(around), 1), list[tuple[int, bool]]()
        for loops in reversed(groups):
            held = self._held_block(step.volume(loops), left)
            blocks.insert(0, (held or min(left, self.room.streamed), held is not None))
            left //= blocks[0][0]
        may_share = sum(not is_whole for _, is_whole in blocks) == 1 and groups[0][0] >= step.op.rank
        dims: list[Dim] = []
        place: dict[int, Size] = {}
        for loops, (block, is_whole) in zip(groups, blocks, strict=True):
            volume, outer = step.volume(loops), [*around, *dims]
            dims.append(
                self._whole(volume, block, outer)
                if is_whole
                else self._streamed(step, volume, block, _innermost(outer), may_share)
            )
            place.update(zip(loops, unravel(dims[-1].position, [step.extents[loop] for loop in loops]), strict=True))
        return dims, place

    def _demand(self, source: Source) -> None:
        if isinstance(source, Result):
            place, _ = self.standard(source.place)
            self.uses[source.step].setdefault(place, Use(source.step, place))

    def _demand_for(self, step: Step, value: ir.Value, place: Place) -> None:
        for element in step.needs(value)[1]:
            if isinstance(source := step.sources[element], Result):
                self._demand(source.at(place))

    def _store(self, step: Step) -> None:
        if step.target and (across := self.columns.get(step.volume(step.inner_loops))):
            extents = [step.extents[loop] for loop in step.inner_loops]
            dims, inner = [across], dict(zip(step.inner_loops, unravel(across.position, extents), strict=True))
        else:
            dims, inner = self._divide(step, [[loop] for loop in step.inner_loops], self.grid)
        inner |= {loop: self.free_place[k] for k, loop in enumerate(step.free_loops)}
        place = tuple(inner.get(loop, ZERO) for loop in range(step.op.rank))
        self.stored[step] = self.uses[step].setdefault(place, Use(step, place)), dims

    def _repeats(self, use: Use) -> int:
        """How often a use is computed again by the loops around it that it has no part in."""
        own = self.dims_of(use.place)
        loops = inner.loops if (inner := _innermost(own)) else []
        return math.prod(-(-estimate(dim.volume) // dim.block) for dim in loops if dim not in own)

    def _is_wasteful(self, step: Step) -> bool:
        if self.columns and step.target:  # Its other columns are stored by other programs, which cannot be waited for.
            return False
        uses = self.uses[step].values()
        if len(uses) > _MOST_USES:
            return True
        if not step.is_expensive:
            return step.op.cost > _CHEAP and any(self._repeats(use) > 1 for use in uses)
        volumes = [sizes.product(d.volume for d in self.dims_of(use.place) if d.kind is not Kind.GRID) for use in uses]
        computed = sum(self._repeats(use) * estimate(volume) for use, volume in zip(uses, volumes, strict=True))
        return computed > 1.5 * max(estimate(step.volume(step.inner_loops)), 1)

    def _settle(self, step: Step) -> None:
        if step.target:
            self._store(step)
        if self._is_wasteful(step):
            if not step.target:
                self._store(step)
            self.read_back.add(step)
            self.uses[step] = {self.stored[step][0].place: self.stored[step][0]}
        for use in self.uses[step].values():
            around = self.dims_of(use.place)
            if (found := self.passes.get((Result(step, use.place), _innermost(around)))) is not None:
                use.online = found
                continue
            if step.op.combiner:
                self._choose_sum(use, around)
                if use.loops and step not in self.softmaxes:
                    self.siblings.setdefault(use.loops[0], []).insert(0, use)
            widths = [elements(side) * elements(use.summed) for side in use.sides or [around]]
            self.largest = max(self.largest, elements(around), *widths)
            if step in self.softmaxes and use.loops:
                self._go_online(use, self.softmaxes[step])
            else:
                self._demand_for(step, step.op.value, use.everywhere)

    def _sides(self, use: Use) -> tuple[list[Dim], list[Dim]] | None:
        op = use.step.op
        if not op.contraction or use.step not in self.steps.products:
            return None
        rows, columns = (
            self.shape_of(use.place[loop] for loop in sorted(read.loops) if loop < op.rank)
            for read in (op.contraction.left, op.contraction.right)
        )
        is_matrix = not set(rows) & set(columns) and min(elements(rows), elements(columns)) >= LEAST_DOT
        return (rows, columns) if is_matrix else None

    def _choose_sum(self, use: Use, around: list[Dim]) -> None:
        step, loops = use.step, use.step.summed_loops
        use.sides = self._sides(use)
        if use.sides:
            volume, most = step.volume(loops), max(self.room.elements // max(map(elements, use.sides)), LEAST_DOT)
            if held := self._held_block(volume, most):
                dim = self._whole(volume, max(held, LEAST_DOT), around)
            else:
                dim = self._streamed(step, volume, min(most, self.room.depth), _innermost(around), True)
            extents = [step.extents[loop] for loop in loops]
            use.summed, use.summed_place = [dim], tuple(unravel(dim.position, extents))
            return
        cut = max((i for i in range(1, len(loops)) if not runs_on(step, loops[i - 1], loops[i])), default=0)
        use.summed, place = self._divide(step, [loops[:cut], loops[cut:]], around)
        use.summed_place = tuple(place.get(loop, ZERO) for loop in loops)

    def _go_online(self, use: Use, found: SoftmaxSum) -> None:
        peak, (dim,) = found.peak.at(use.everywhere), use.summed
        shared = self.passes.get((peak, dim.parent))
        if shared is None or (use.sides and shared.dim.block < LEAST_DOT):
            shared = self.passes[peak, dim.parent] = Pass(peak, dim)
            self._demand_for(peak.step, peak.step.op.value, (*peak.place, dim.position))
        shared.sums.append(use)
        use.online, use.summed, use.summed_place = shared, [shared.dim], (shared.dim.position,)
        if found.partner is not None:
            self._demand_for(use.step, found.partner, use.everywhere)
        for step, value, place in found.scales:
            self._demand_for(step, value, moved(place, use.everywhere))
        for _, source in found.factors:
            self._demand(source.at(use.everywhere))
