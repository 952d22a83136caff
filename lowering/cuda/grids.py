"""Lays a kernel's free axes out on a grid, and chooses the blocks that a config gives it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from shapescript.dialect import sizes
from shapescript.dialect.sizes import Size, estimate
from shapescript.lowering.cuda.blocks import Blocks, Room, elements, power_of_two
from shapescript.lowering.cuda.configs import Config
from shapescript.lowering.cuda.softmax import find_softmax_sums
from shapescript.lowering.cuda.steps import Step, Steps, runs_on

_SIDE_BY_SIDE = 64  # the fewest rows in a block, where it is they that lie next to each other in memory
_LARGEST_ASKED = 1 << 15  # elements in a block that `@schedule` asks for


def scratch_users(blocks: Blocks) -> int:
    return sum(step.target is None for step in blocks.read_back)


class Grid:
    """A program takes one position of the `batch` axes, and a block along each of one or two `sides`."""

    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        self.softmaxes = find_softmax_sums(steps)
        self.contractions = steps.products
        self.batch, self.sides = self._contraction_axes() if self.contractions else ([], self._memory_axes())

    def _contraction_axes(self) -> tuple[list[int], list[list[int]]]:
        """The free axes that a program takes one of, and those that make the rows and perhaps the columns."""
        products = [(step.free_loops, step.op.contraction) for step in self.contractions if step.op.contraction]
        classes: dict[tuple[tuple[bool, bool], ...], list[int]] = {}
        for k in range(len(self.steps.shared)):
            role = tuple((loops[k] in p.left.loops, loops[k] in p.right.loops) for loops, p in products)
            if (True, True) not in role:
                classes.setdefault(role, []).append(k)
        # A masked loop needs to know where the tile ends along its axis, so that one stands alone.
        sides = [[k for k in axes if self.steps.ends_masked_loop(k)][-1:] or axes for axes in classes.values()]
        sides = sorted(sides, key=max)[-2:]
        return [k for k in range(len(self.steps.shared)) if not any(k in side for side in sides)], sides

    def _memory_axes(self) -> list[list[int]]:
        axes = list(range(len(self.steps.shared)))
        breaks = [
            k for k in axes[1:] if not all(runs_on(s, s.free_loops[k - 1], s.free_loops[k]) for s in self.steps.all)
        ]
        cut = max(breaks, default=0)
        return [side for side in (axes[:cut], axes[cut:]) if side]

    @property
    def axes(self) -> list[list[int]]:
        """The shared axes that each dimension of the grid takes as one."""
        return [self.batch] * bool(self.batch) + self.sides

    @property
    def heaviest(self) -> Step:
        return max(self.contractions, key=lambda step: estimate(sizes.product(step.extents)))

    @property
    def ends_in_contractions(self) -> bool:
        """Whether no reduction follows a product, so that a result's columns need only those of the products."""
        return not any(
            step.op.combiner and (step.upstream - {step}) & set(self.contractions) for step in self.steps.all
        )

    def volume(self, axes: Sequence[int]) -> Size:
        return sizes.product(self.steps.shared[k] for k in axes)

    def _fitted(self, side: Sequence[int], block: int) -> int:
        volume = self.volume(side).literal
        return block if volume is None else min(power_of_two(volume), block)

    def _blocks(self, sides: Sequence[int], room: Room, columns: int = 0) -> Blocks:
        grid = [(self.batch, 1)] * bool(self.batch) + [
            (s, self._fitted(s, b)) for s, b in zip(self.sides, sides, strict=True)
        ]
        return Blocks(self.steps, self.softmaxes, grid, room, columns)

    def _for_contractions(self, config: Config) -> Blocks:
        """The fewest rows that fill the heaviest product, among the choices that keep the most in registers."""
        if not self.sides:
            return self._blocks([], config.room)
        heaviest = self.heaviest

        def cost(blocks: Blocks) -> tuple[bool, int, int]:
            dim = blocks.grid[-len(self.sides)]
            spans = [
                elements(side) for use in blocks.uses[heaviest].values() for side in use.sides or () if dim in side
            ]
            span = min(max(spans, default=dim.block), config.rows)
            return blocks.largest > blocks.room.elements, scratch_users(blocks), -span

        heights = dict.fromkeys(self._fitted(self.sides[0], 1 << i) for i in range(config.rows.bit_length()))
        return min((self._blocks([rows, config.columns][: len(self.sides)], config.room) for rows in heights), key=cost)

    def _for_memory(self, config: Config) -> Blocks:
        """A block is as wide as memory runs, and then as tall as there is room for."""
        room = config.room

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
            return self._blocks([max(room.elements // row, _SIDE_BY_SIDE * along[0], 1)], room)
        # A transpose runs along both sides, so its block is square.
        width = 32 if along[0] else config.columns if along[1] else max(room.elements // row, 1)
        width = self._fitted(self.sides[1], width)
        return self._blocks([max(room.elements // (row * width), 1), width], room)

    def blocks(self, config: Config, bounds: Mapping[Size, int]) -> Blocks:
        config = replace(config, room=replace(config.room, bounds=bounds))
        if config.is_vector and len(self.sides) == 1:
            return self._blocks([1], config.room, config.columns)
        if len(self.sides) == 2 and self.contractions and not any(step.inner_loops for step in self.steps.all):
            return self._blocks([config.rows, config.columns], config.room)
        return self._for_contractions(config) if self.contractions else self._for_memory(config)

    def as_asked(self, blocks: Blocks) -> Blocks | None:
        """With the tile sizes that `@schedule` asks for, as powers of two, if it asks for any that can be had."""
        asked = {k: size for k, size in self.steps.kernel.requested_tiles().items() if size}
        if not any(k in asked for side in self.sides for k in side):
            return None
        sides = []
        for side, dim in zip(self.sides, blocks.grid[bool(self.batch) :], strict=True):
            own = [asked.get(k) or self.steps.shared[k].literal or 1 for k in side if k >= min(asked)]
            sides.append(power_of_two(math.prod(own)) if any(k in asked for k in side) else dim.block)
        found = self._blocks(sides, replace(blocks.room, elements=max(blocks.room.elements, math.prod(sides))))
        return found if found.largest <= _LARGEST_ASKED else None

    def widths(self) -> list[Size]:
        """The run-time volumes that are worth holding whole: a result's widths, or else those that several loops share."""
        volumes = [
            (step.volume(loops).substitute(self.steps.largest), step.target is not None and loops[0] < step.op.rank)
            for step in self.steps.all
            for loops in (*([loop] for loop in step.inner_loops), step.summed_loops)
            if loops
        ]
        unknown = [(v, is_result) for v, is_result in volumes if v.literal is None]
        if any(is_result for _, is_result in volumes) or self.contractions:
            return list(dict.fromkeys(volume for volume, is_result in unknown if is_result))
        return list(dict.fromkeys(v for v, _ in unknown if sum(v == other for other, _ in unknown) > 1))
