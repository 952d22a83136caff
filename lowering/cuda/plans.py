"""Chooses the plans for a kernel: each one's blocks, and what the host must check before taking it.

The last plan is valid at any size and alignment. The others assume 32-bit offsets, and most assume aligned rows,
which lets Triton use vector loads and pipeline them. Some also assume that a run-time size is small, or large.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch_mlir import ir

from shapescript.dialect import sizes
from shapescript.dialect.sizes import Size
from shapescript.lowering.cuda import configs
from shapescript.lowering.cuda.alignment import Alignment, find_alignments
from shapescript.lowering.cuda.blocks import Blocks, Dim, Kind, Use
from shapescript.lowering.cuda.configs import Config, Precision
from shapescript.lowering.cuda.descriptors import Descriptor, find_descriptors
from shapescript.lowering.cuda.grids import Grid, scratch_users
from shapescript.lowering.cuda.shares import find_shared
from shapescript.lowering.cuda.steps import Step, Steps
from shapescript.lowering.kernel.reading import Kernel
from shapescript.lowering.linalg.shapes import root_of

_SLIGHT_WORK = 1 << 14  # A kernel this small is all launch, so one plan is enough.
_FEWEST_WORKERS, _MOST_WORKERS = 16, 512  # Every GPU that is served has a number of multiprocessors between these.
_MANY_KEYS = 1024  # A shorter softmax on tensor cores ends before an exchange would.
_VECTOR_ROWS = 4  # Up to this many rows of a product each stream the weights for themselves.
_TMA_DEPTH = 512  # A shorter sum does not pay for making descriptors.
# TMA's one block on each multiprocessor leaves the tensor cores idle during its epilogue, where two would take turns.
_CHEAP_EPILOGUE, _TMA_DEPTH_FOR_EACH_INSTRUCTION = 8, 128


@dataclass(frozen=True)
class Plan:
    blocks: Blocks
    config: Config
    alignment: Alignment | None  # None in the general plan
    at_most: Mapping[Size, int] = field(default_factory=dict)
    at_least: Mapping[Size, int] = field(default_factory=dict)
    fill: float = 0  # the fewest tiles for each multiprocessor
    most_fill: float = 0  # the most, if there is such a bound

    @property
    def has_dots(self) -> bool:
        return any(use.sides for uses in self.blocks.uses.values() for use in uses.values())

    @property
    def is_tf32(self) -> bool:
        return self.config.precision is Precision.TF32

    @property
    def warps(self) -> int:
        """Four warps make one group for `wgmma`. With no more, two tiles of a product share a multiprocessor."""
        is_tiled = sum(not dim.is_scalar for dim in self.blocks.grid) == 2
        return self.config.warps or (
            8 if self.blocks.largest > (8192 * (1 + is_tiled) if self.has_dots else 2048) else 4
        )

    @cached_property
    def shared(self) -> list[Use]:
        """The reductions that several programs may each take a part of. A plan that fills the device needs none."""
        if self.fill or self.config.resident:
            return []
        # Beside tensor cores the exchange costs registers, so a chain has it only in its plan for few tiles.
        return find_shared(self.blocks, in_chains=bool(self.most_fill) or not self.has_dots)

    @cached_property
    def descriptors(self) -> dict[Use, list[Descriptor]]:
        return find_descriptors(self.blocks, self.alignment) if self.config.resident and self.alignment else {}

    @property
    def description(self) -> str:
        sides = "x".join(
            str(dim.block) for dim in (*self.blocks.grid, *self.blocks.columns.values()) if not dim.is_scalar
        )
        kind = f"{self.config.precision.value} products" if self.has_dots else "rows" if sides else "one row"
        parts = ["matrix-vector" if self.config.is_vector else kind, *[f"tiles of {sides}"] * bool(sides)]
        parts += [f"widths up to {most}" for most in set(self.blocks.room.bounds.values())]
        parts += ["TMA"] * bool(self.descriptors) + ["split sums"] * bool(self.shared)
        return ", ".join(parts + (["general"] if not self.alignment else ["unaligned"] * bool(self.alignment.loose)))

    @property
    def may_fill(self) -> bool:
        """Whether its tiles may be within its bounds on some GPU."""
        tiles = sizes.product(self.blocks.counts).literal
        most = self.most_fill * _MOST_WORKERS or math.inf
        return tiles is None or self.fill * _FEWEST_WORKERS <= tiles <= most

    @property
    def is_possible(self) -> bool:
        """Whether some call may meet its conditions, and it does what its config says."""
        return (
            all((size.literal or 0) <= most for size, most in self.at_most.items())
            and all(size.literal is None or size.literal >= least for size, least in self.at_least.items())
            and (self.has_dots or not self.is_tf32)
            and bool(self.descriptors or not self.config.resident)
        )


def _is_half(step: Step) -> bool:
    assert step.op.contraction
    left, right = step.op.contraction.left.element.type, step.op.contraction.right.element.type
    return bool(left == right and left.width == 16)


def _exact_precision(products: Sequence[Step]) -> Precision:
    if all(map(_is_half, products)):
        return Precision.HALF
    return Precision.DOUBLE if isinstance(products[0].op.element, ir.F64Type) else Precision.FULL


def _leave_no_gap(held: Sequence[Plan], long: Plan) -> bool:
    """Whether rows of every length are either held or long."""
    (size, least), *others = long.at_least.items()
    return not others and (size.literal or max((plan.at_most.get(size, 0) for plan in held), default=0)) >= least


class Planner:
    def __init__(self, kernel: Kernel) -> None:
        self.grid = grid = Grid(steps := Steps(kernel))
        self.aligned, *self.odd = find_alignments(steps)
        self.is_slight = kernel.work.literal is not None and kernel.work.literal <= _SLIGHT_WORK
        self.has_few_rows = kernel.has_few_rows
        self.is_tiled = bool(grid.contractions) and len(grid.sides) == 2
        # For other chains with few rows, fusion makes a plan with a kernel for each product.
        self.is_like_attention = bool(grid.batch or grid.softmaxes)
        self.exact = _exact_precision(grid.contractions)
        self.precisions = [Precision.TF32, self.exact] if self.exact is Precision.FULL else [self.exact]

    def _held(self, config: Config, alignment: Alignment) -> Iterator[Plan]:
        """One for each bound on the run-time widths that lets whole rows be held."""
        widths = self.grid.widths()
        for bound in config.widths if widths else ():
            blocks = self.grid.blocks(config, bounds := dict.fromkeys(widths, bound))
            uses_bound = any(dim.kind is Kind.WHOLE and dim.volume.literal is None for dim in blocks.dims.values())
            if uses_bound and not scratch_users(blocks):
                yield Plan(blocks, config, alignment, bounds)

    def _streamed(self, config: Config, alignment: Alignment) -> Plan:
        plan = Plan(self.grid.blocks(config, {}), config, alignment)
        depths = {use.summed[0].volume: 1 for use in plan.descriptors}  # A descriptor cannot be empty.
        return replace(plan, at_least=depths) if depths else plan

    def _plans(self, config: Config, alignment: Alignment) -> Iterator[Plan]:
        yield from self._held(config, alignment)
        yield self._streamed(config, alignment)

    def _for_vectors(self, config: Config, alignments: Sequence[Alignment]) -> Iterator[Plan]:
        few = {} if self.has_few_rows else {self.grid.volume(self.grid.sides[0]): _VECTOR_ROWS}
        return (Plan(self.grid.blocks(config, {}), config, alignment, few) for alignment in alignments)

    def _vector(self) -> Config:
        step = self.grid.heaviest
        weights = [x for x in step.layouts if x.strides[step.op.rank - 1] != 0 and x.strides[-1] != 0]
        return configs.VECTORS[any(layout.strides[-1] == 1 for layout in weights)]

    def _for_tiles(self) -> Iterator[Plan]:
        yield from self._for_vectors(self._vector(), [self.aligned, *self.odd[-1:]])
        rows, depth = self.grid.volume(self.grid.sides[0]), self.grid.heaviest.volume(self.grid.heaviest.summed_loops)
        factors = {root_of(x.root) for step in self.grid.contractions for x in step.layouts if x.strides[-1] != 0}
        epilogue = sum(step.op.cost for step in self.grid.steps.all if not step.op.combiner)
        tma_depth = max(_TMA_DEPTH, _TMA_DEPTH_FOR_EACH_INSTRUCTION * (epilogue - _CHEAP_EPILOGUE))
        # Where only the results are not aligned, the loop is as good as ever.
        suited = [self.aligned, *(alignment for alignment in self.odd if not alignment.loose & factors)]
        for precision, alignment in itertools.product(self.precisions, suited):
            *larger, smallest = configs.TILES[precision]
            for config in larger:
                least = {rows: config.rows // 2 + 1} | ({depth: tma_depth} if config.resident else {})
                for plan in self._plans(config, alignment):
                    yield replace(plan, at_least=least, fill=2 if config.resident else 0.7)
            yield from self._plans(smallest, alignment)
        for alignment in (alignment for alignment in self.odd if alignment not in suited):
            config = configs.ODD_TILES[self.exact]
            least = {rows: config.rows // 2 + 1} if config.precision is Precision.SPLIT else {}
            yield from (replace(plan, at_least=least) for plan in self._plans(config, alignment))

    def _lengths(self, loops: Iterable[Dim], least: int) -> dict[Size, int]:
        return {dim.volume.substitute(self.grid.steps.largest): least for dim in loops}

    def _for_few_tiles(self, config: Config) -> Iterator[Plan]:
        plan = replace(next(self._plans(config, self.aligned)), most_fill=0.5)
        if plan.has_dots and plan.shared and not find_shared(plan.blocks, in_chains=False):
            yield replace(plan, at_least=self._lengths(plan.shared[0].loops, _MANY_KEYS))

    def _for_long_rows(self, alignment: Alignment) -> Iterator[Plan]:
        """A row that programs cannot share gets one to itself, if it is too long to be held."""
        config = configs.LONG_ROWS
        plan = self._streamed(config, alignment)
        loops = [dim for dim in plan.blocks.dims.values() if dim.kind is Kind.STREAMED]
        if {dim.block for dim in loops} == {config.room.streamed} and not plan.shared:
            yield replace(plan, at_least=self._lengths(loops, config.room.streamed))

    def _for_memory(self) -> Iterator[Plan]:
        config = self._memory()
        for alignment in (self.aligned, *self.odd[-1:]):
            is_aligned = alignment is self.aligned
            own = config if is_aligned else replace(config, widths=configs.ODD_WIDTHS)
            held = list(self._held(own, alignment))
            long = list(self._for_long_rows(alignment)) if config is configs.MEMORY else []
            yield from (*held, *long)
            if is_aligned and not (long and _leave_no_gap(held, long[0])):
                yield self._streamed(config, alignment)

    def _memory(self) -> Config:
        return configs.LONG_ROWS if self.has_few_rows or not self.grid.sides else configs.MEMORY

    def _for_chains(self) -> Iterator[Plan]:
        if self.grid.sides and self.grid.ends_in_contractions:
            yield from self._for_vectors(self._vector(), [self.aligned])
        elif self.grid.sides and self.is_like_attention:
            plan = next(self._plans(configs.ONE_ROW, self.aligned))
            yield replace(plan, at_most={**plan.at_most, self.grid.volume(self.grid.sides[0]): 1})
        for precision in self.precisions:
            if self.is_like_attention and precision in configs.FEW_TILES:
                yield from self._for_few_tiles(configs.FEW_TILES[precision])
            yield from self._plans(configs.CHAINS[precision], self.aligned)

    def _usual(self) -> Iterator[Plan]:
        if not self.grid.contractions:
            yield from self._for_memory()
        elif self.has_few_rows:
            yield from self._for_vectors(self._vector(), [self.aligned, *self.odd[-1:]])
        elif self.is_tiled:
            yield from self._for_tiles()
        else:
            yield from self._for_chains()

    def _general(self) -> Plan:
        config = self._memory()
        if self.grid.contractions:
            config = self._vector() if self.has_few_rows else configs.GENERAL[self.exact]
        return Plan(self.grid.blocks(config, {}), config, None)

    def _as_asked(self, plans: Sequence[Plan]) -> Iterator[Plan]:
        """`@schedule` takes the place of the cost model's choice among tile sizes."""
        for plan in plans:
            if plan.config.rows != 1 and not plan.fill and (blocks := self.grid.as_asked(plan.blocks)):
                yield replace(plan, blocks=blocks, config=replace(plan.config, warps=0))

    def plans(self) -> list[Plan]:
        """The host takes the first that suits a call."""
        usual = [plan for plan in self._usual() if plan.is_possible]
        chosen = list(self._as_asked(usual)) or ([] if self.is_slight else usual)
        return [*(plan for plan in chosen if plan.may_fill), self._general()]

    def candidates(self) -> dict[str, list[Plan]]:
        """What tuning may put before the usual plans, by name."""
        if self.is_slight:
            return {}
        alignments, found = [self.aligned, *self.odd], dict[str, list[Plan]]()
        listed = [] if self.grid.contractions else configs.MEMORY_CANDIDATES
        listed = [replace(x, columns=x.room.elements // 2) if self.has_few_rows else x for x in listed]
        if self.grid.contractions and self.grid.sides and self.grid.ends_in_contractions:
            found |= {x.name: list(self._for_vectors(x, alignments)) for x in configs.VECTOR_CANDIDATES}
        if self.grid.contractions and not self.has_few_rows:
            tables = configs.TILE_CANDIDATES if self.is_tiled else configs.CHAIN_CANDIDATES
            listed = [x for p in self.precisions for x in (*configs.TILES[p] * self.is_tiled, *tables.get(p, ()))]
        found |= {x.name: [plan for each in alignments for plan in self._plans(x, each)] for x in listed}
        return {name: usable for name, plans in found.items() if (usable := [x for x in plans if x.is_possible])}
