"""Chooses the plans for a kernel: each one's block sizes, and what the host must check before taking it.

The last plan is valid at any size and alignment. The others assume 32-bit offsets and aligned rows,
which lets Triton use vector loads and pipeline them. Some also assume that a run-time width is small.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from torch_mlir import ir

from shapescript.dialect import sizes
from shapescript.dialect.sizes import Size, Symbol, estimate
from shapescript.lowering.cuda.alignment import find_multiples
from shapescript.lowering.cuda.blocks import Blocks, Kind, Room, elements, power_of_two
from shapescript.lowering.cuda.softmax import find_softmax_sum
from shapescript.lowering.cuda.steps import Step, Steps, runs_on
from shapescript.lowering.grouping import work
from shapescript.lowering.kernels import Kernel

_SLIGHT_WORK = 1 << 14  # A kernel this small is all launch, so one plan is enough.


@dataclass(frozen=True)
class Cores:
    """The blocks that suit one way of multiplying: about 64 registers a thread for the largest."""

    room: Room
    rows: int
    columns: int
    widths: tuple[int, ...]  # the bounds on run-time widths that get a plan


_HALF = Cores(Room(elements=16384, held=256, streamed=64, depth=64), rows=128, columns=128, widths=(64, 128, 256))
# Addresses of 64 bits, one for each element, leave fewer registers.
_HALF_GENERAL = replace(_HALF, rows=64, columns=64, room=replace(_HALF.room, elements=4096, depth=32))
_TF32 = Cores(Room(elements=8192, held=128, streamed=64, depth=32), rows=64, columns=128, widths=(64, 128))
_FULL = Cores(Room(elements=2048, held=64, streamed=32, depth=16), rows=32, columns=64, widths=(64,))
_FULL_TILED = replace(_FULL, rows=64, room=replace(_FULL.room, elements=4096))  # One product alone has room for more.
_NO_PRODUCT = Cores(
    Room(elements=2048, held=4096, streamed=512, depth=0), rows=0, columns=128, widths=(64, 256, 1024, 4096)
)
_FEW_TILES = 32  # the side of a product's tile where large ones would leave multiprocessors idle


@dataclass(frozen=True)
class Plan:
    blocks: Blocks
    is_general: bool = False
    is_tf32: bool = False
    must_fill_device: bool = False
    multiples: Mapping[Symbol, int] = field(default_factory=dict)

    @property
    def has_dots(self) -> bool:
        return any(use.sides for uses in self.blocks.uses.values() for use in uses.values())

    @property
    def warps(self) -> int:
        """Four warps make one group for `wgmma`. With no more, two tiles of a product share a multiprocessor."""
        is_tiled = sum(not dim.is_scalar for dim in self.blocks.grid) == 2
        return 8 if self.blocks.largest > (8192 * (1 + is_tiled) if self.has_dots else 2048) else 4

    @property
    def stages(self) -> int:
        return 3 if self.has_dots and not self.is_general else 2


def _is_half(step: Step) -> bool:
    assert step.op.product
    left, right = step.op.product.left.element.type, step.op.product.right.element.type
    return bool(left == right and left.width == 16)


def _scratch_users(blocks: Blocks) -> int:
    return sum(step.target is None for step in blocks.read_back)


class _Planner:
    def __init__(self, kernel: Kernel) -> None:
        self.steps = Steps(kernel)
        self.softmaxes = {step: found for step in self.steps.all if (found := find_softmax_sum(step))}
        self.products = [step for step in self.steps.all if step.op.product and isinstance(step.op.element, ir.F32Type)]
        self.batch, self.sides = self._product_axes() if self.products else ([], self._memory_axes())

    def _product_axes(self) -> tuple[list[int], list[list[int]]]:
        """The free axes that a program takes one of, and those that make the rows and perhaps the columns."""
        limited = {s for _, needed in self.steps.kernel.limits.values() for s in needed.symbols()}
        products = [(step.free_loops, step.op.product) for step in self.products if step.op.product]
        classes: dict[tuple[tuple[bool, bool], ...], list[int]] = {}
        for k in range(len(self.steps.free)):
            role = tuple((loops[k] in p.left.loops, loops[k] in p.right.loops) for loops, p in products)
            if (True, True) not in role:
                classes.setdefault(role, []).append(k)
        # A shortened loop needs to know where the tile ends along its axis, so that one stands alone.
        sides = [[k for k in axes if self.steps.free[k].extent in limited][-1:] or axes for axes in classes.values()]
        sides = sorted(sides, key=max)[-2:]
        return [k for k in range(len(self.steps.free)) if not any(k in side for side in sides)], sides

    def _memory_axes(self) -> list[list[int]]:
        axes = list(range(len(self.steps.free)))
        breaks = [
            k for k in axes[1:] if not all(runs_on(s, s.free_loops[k - 1], s.free_loops[k]) for s in self.steps.all)
        ]
        cut = max(breaks, default=0)
        return [side for side in (axes[:cut], axes[cut:]) if side]

    def _fitted(self, side: Sequence[int], block: int) -> int:
        volume = sizes.product(self.steps.free[k].size for k in side).literal
        return block if volume is None else min(power_of_two(volume), block)

    def _blocks(self, sides: Sequence[int], room: Room) -> Blocks:
        grid = [(self.batch, 1)] * bool(self.batch) + [
            (s, self._fitted(s, b)) for s, b in zip(self.sides, sides, strict=True)
        ]
        return Blocks(self.steps, self.softmaxes, grid, room)

    def _for_products(self, cores: Cores) -> Blocks:
        """The fewest rows that fill the heaviest product, among the choices that keep the most in registers."""
        if not self.sides:
            return self._blocks([], cores.room)
        heaviest = max(self.products, key=lambda step: estimate(work(step.op)))

        def cost(blocks: Blocks) -> tuple[bool, int, int]:
            dim = blocks.grid[-len(self.sides)]
            spans = [
                elements(side) for use in blocks.uses[heaviest].values() for side in use.sides or () if dim in side
            ]
            span = min(max(spans, default=dim.block), cores.rows)
            return blocks.largest > blocks.room.elements, _scratch_users(blocks), -span

        heights = dict.fromkeys(self._fitted(self.sides[0], 1 << i) for i in range(cores.rows.bit_length()))
        return min((self._blocks([rows, cores.columns][: len(self.sides)], cores.room) for rows in heights), key=cost)

    def _for_memory(self, cores: Cores) -> Blocks:
        """A block is as wide as memory runs, and then as tall as there is room for."""
        room = cores.room

        def inner(step: Step) -> int:
            extents = [
                step.extents[loop].substitute(self.steps.largest) for loop in (*step.inner_loops, *step.summed_loops)
            ]
            bounds = [room.bounds.get(extent, extent.literal) for extent in extents]
            return math.prod(room.streamed if n is None or n > room.held else power_of_two(n) for n in bounds)

        row = min(max(map(inner, self.steps.all)), room.held)
        room = replace(room, elements=max(room.elements if row > 1 else room.elements // 2, row))
        layouts = [(layout, step) for step in self.steps.all for layout in step.layouts]
        if not self.sides or not layouts:
            return self._blocks([1] * len(self.sides), room)
        most = max(sum(stride != 0 for stride in layout.strides) for layout, _ in layouts)
        widest = [(x, step) for x, step in layouts if sum(stride != 0 for stride in x.strides) == most]
        along = [any(x.strides[step.free_loops[side[-1]]] == 1 for x, step in widest) for side in self.sides]
        if len(self.sides) == 1:
            return self._blocks([max(room.elements // row, cores.columns // 2 * along[0], 1)], room)
        # A transpose runs along both sides, so its block is square.
        width = 32 if along[0] else cores.columns if along[1] else max(room.elements // row, 1)
        width = self._fitted(self.sides[1], width)
        return self._blocks([max(room.elements // (row * width), 1), width], room)

    def blocks(self, cores: Cores, bounds: Mapping[Size, int]) -> Blocks:
        cores = replace(cores, room=replace(cores.room, bounds=bounds))
        return self._for_products(cores) if self.products else self._for_memory(cores)

    def widths(self) -> list[Size]:
        """The run-time volumes that are worth holding whole: a result's widths, or else those that several loops share."""
        volumes = [
            (step.volume(loops).substitute(self.steps.largest), step.target is not None and loops[0] < step.op.rank)
            for step in self.steps.all
            for loops in (*([loop] for loop in step.inner_loops), step.summed_loops)
            if loops
        ]
        fixed = {s for axis in self.steps.fixed for s in axis.tile.symbols()}
        unknown = [(v, is_result) for v, is_result in volumes if v.literal is None and not fixed & set(v.symbols())]
        if any(is_result for _, is_result in volumes) or self.products:
            return list(dict.fromkeys(volume for volume, is_result in unknown if is_result))
        return list(dict.fromkeys(v for v, _ in unknown if sum(v == other for other, _ in unknown) > 1))

    def guarded(self, cores: Cores, is_tf32: bool) -> Iterator[Plan]:
        plan = partial(Plan, is_tf32=is_tf32, multiples=find_multiples(self.steps))
        widths, streamed = self.widths(), self.blocks(cores, {})
        for bound in cores.widths if widths else ():
            blocks = self.blocks(cores, dict.fromkeys(widths, bound))
            uses_bound = any(dim.kind is Kind.WHOLE and dim.volume.literal is None for dim in blocks.dims.values())
            if uses_bound and not _scratch_users(blocks):
                yield plan(blocks)
        is_tiled = len(self.sides) == 2 and bool(self.products) and elements(streamed.grid) > 2 * _FEW_TILES**2
        yield plan(streamed, must_fill_device=is_tiled)
        if is_tiled:
            deeper = replace(cores.room, depth=2 * cores.room.depth)
            yield plan(self.blocks(replace(cores, rows=_FEW_TILES, columns=_FEW_TILES, room=deeper), {}))


def choose_plans(kernel: Kernel) -> list[Plan]:
    """The host takes the first that suits a call."""
    planner, plans = _Planner(kernel), list[Plan]()
    is_half = all(map(_is_half, planner.products))
    cores = _NO_PRODUCT if not planner.products else _HALF if is_half else _FULL
    if kernel.work.literal is None or kernel.work.literal > _SLIGHT_WORK:
        if cores is _FULL:
            plans += [plan for plan in planner.guarded(_TF32, is_tf32=True) if plan.has_dots]
        plans += planner.guarded(_FULL_TILED if cores is _FULL and len(planner.sides) == 2 else cores, is_tf32=False)
    return [*plans, Plan(planner.blocks(_HALF_GENERAL if cores is _HALF else cores, {}), is_general=True)]
