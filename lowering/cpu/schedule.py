"""Attaches to each kernel the rule by which a CPU tiles it.

Tile sizes depend on sizes that only a call knows, so a schedule is a rule with its numbers. `tile_sizes.py` then turns
the rule into arithmetic for the host. A kernel that already has a schedule keeps it.

    "kernel.fused"(%empty) ({ ... })
    =>
    "kernel.fused"(%empty) ({ ... }) {schedule = {rule = "balanced", rows = [0], columns = [1], tile_bytes = 98304, ...}}

Each rule divides the shared axes into nests. Within a nest, an axis has a tile above 1 only if all later axes are
whole. A tile is therefore one run of consecutive rows, and its loops can be merged.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import ClassVar

from torch_mlir import ir

from shapescript.dialect.attributes import to_attribute
from shapescript.lowering.kernel import ops
from shapescript.lowering.kernel.axes import FusedOps
from shapescript.lowering.kernel.masked_loops import MaskedLoop
from shapescript.lowering.kernel.reading import Kernel, read_kernel
from shapescript.lowering.linalg.generics import Generic
from shapescript.lowering.linalg.shapes import element_bytes

ROW_MULTIPLE, VECTOR_MULTIPLE = 24, 64  # These fill whole microkernels, and whole vectors.
_MASKED_ROWS = 72  # A tile runs as far along a masked loop as its last row needs, so a lower tile wastes less.
_WIDE_ROWS = 144  # This many rows of `f64` fill the band that a transposed operand is packed into.
_CANDIDATES = ((25, 100), (50, 100), (200, 100), (400, 100), (100, 50), (100, 200))


@dataclass(frozen=True)
class Balanced:
    """Tiles that fit a core's cache, in a number that gives each worker the same share."""

    rule: ClassVar[str] = "balanced"
    rows: Sequence[int]  # the shared axes that make the rows
    columns: Sequence[int]  # those that make the columns of a contraction or a transpose
    row_multiple: int
    most_rows: int = 0  # 0 sets no limit.
    tile_bytes: int = 96 << 10  # what a tile should touch, so that it stays in a core's own cache
    rows_for_weights: int = 264  # This many rows pay for loading an operand of any size that all rows share.
    follows_cache: bool = False  # whether those rows grow with the machine's second-level cache
    most_columns: int = 256
    least_elements: int = 4096  # A tile of few rows widens to hold this many, and so reads longer runs of memory.
    candidates: Sequence[Sequence[int]] = ()  # the percentages of the rows and of the columns that the tuner may try

    @property
    def nests(self) -> list[Sequence[int]]:
        return [self.rows, self.columns]


@dataclass(frozen=True)
class Requested:
    """The tiles that `@schedule` asks for."""

    rule: ClassVar[str] = "requested"
    tiles: Sequence[int | str]  # for each shared axis a size, or "parallel" for one tile a worker, or "whole"

    @property
    def nests(self) -> list[Sequence[int]]:
        return [[k] for k in range(len(self.tiles))]


@dataclass(frozen=True)
class Fixed:
    """Tiles that do not depend on the number of workers, for a sum whose rounding depends on where it starts."""

    rule: ClassVar[str] = "fixed"
    rows: Sequence[int]
    most_rows: int = _MASKED_ROWS

    @property
    def nests(self) -> list[Sequence[int]]:
        return [self.rows]


@dataclass(frozen=True)
class Split:
    """Tiles along the reduced loops of one op, few enough to combine cheaply, and then along its parallel loops."""

    rule: ClassVar[str] = "split"
    reduced: Sequence[int]
    parallel: Sequence[int]
    most_partials: int = 512
    most_columns: int = 2048
    least_steps: int = 64

    @property
    def nests(self) -> list[Sequence[int]]:
        return [self.reduced, self.parallel]


CpuSchedule = Balanced | Requested | Fixed | Split
_RULES: dict[str, type[CpuSchedule]] = {rule.rule: rule for rule in (Balanced, Requested, Fixed, Split)}


def schedule_for_cpu(module: ir.Module, is_tunable: bool = False) -> None:
    for op in ops.kernels_in(module):
        if ops.SCHEDULE not in op.attributes:
            kernel = read_kernel(op)
            schedule = choose_schedule(kernel, kernel.masked, is_tunable)
            if kernel.triangle and isinstance(schedule, Balanced):  # Small tiles follow the diagonal more closely.
                schedule = replace(
                    schedule, rows_for_weights=_WIDE_ROWS, follows_cache=False, most_columns=2 * VECTOR_MULTIPLE
                )
            attach_schedule(op, schedule)


def attach_schedule(op: ir.OpView, schedule: CpuSchedule) -> None:
    op.attributes[ops.SCHEDULE] = to_attribute({"rule": schedule.rule, **asdict(schedule)})


def read_schedule(kernel: Kernel) -> CpuSchedule:
    fields = kernel.schedule
    return _RULES[fields.pop("rule")](**fields)


def choose_schedule(fused: FusedOps, masked: MaskedLoop | None, is_tunable: bool = False) -> CpuSchedule:
    axes = range(len(fused.axes))
    if masked and masked.hides_start:
        return Fixed(list(axes))
    if requests := fused.requested_tiles():
        return Requested([requests.get(k, "whole") or "parallel" for k in axes])
    columns = _column_axes(fused)
    if not strip_axes(fused) <= set(columns[-1:]):  # Only the last axis of a nest can be cut at whole strips.
        return Requested([VECTOR_MULTIPLE] * len(axes))
    # The tiles of a sum decide how it rounds, so the tuner may not change them.
    candidates = [x for x in _CANDIDATES if columns or x[1] == 100] if is_tunable and axes and not fused.sums else []
    rows = [k for k in axes if k not in columns]
    usual = Balanced(rows, columns, _row_multiple(fused), _MASKED_ROWS if masked else 0, candidates=candidates)
    if turned := [
        op for op in fused.ops if _has_turned_rows(op)
    ]:  # Its rows must fit the band that they are packed in.
        return replace(usual, rows_for_weights=_WIDE_ROWS) if element_bytes(turned[0].element) == 8 else usual
    return replace(usual, follows_cache=not fused.sums and any(op.contraction for op in fused.ops))


def _has_turned_rows(op: Generic) -> bool:
    """Whether it is a contraction whose left operand is transposed."""
    return op.contraction is not None and set(op.contraction.left.reads[0].steps[-1]) <= set(range(op.rank))


def strip_axes(fused: FusedOps) -> set[int]:
    """The shared axes along which a contraction's weights lie in strips."""
    packed = [op for op in fused.ops if op.strip_width and fused.shares_columns(op)]
    return {fused.shared_loops(op).index(op.rank - 1) for op in packed}


def _column_axes(fused: FusedOps) -> list[int]:
    for op in fused.ops:
        if op.contraction and fused.shares_columns(op):
            return [k for k, axis in enumerate(fused.axes) if axis[op] not in op.contraction.left.loops]
    for op in fused.ops:  # A transpose wants square tiles too, so the axis along which it reads must end the rows.
        turned = [loops[-1] for _, loops in op.inputs if op.rank - 1 in loops[:-1]]
        if not op.combiner and fused.shares_columns(op) and set(turned) & set(fused.shared_loops(op)):
            shared = fused.shared_loops(op)
            last = max(shared.index(loop) for loop in turned if loop in shared)
            return [k for k, loop in enumerate(shared) if loop == op.rank - 1 or last < k < shared.index(op.rank - 1)]
    return []


def row_loops(op: Generic) -> frozenset[int]:
    """Gives the loops along which a contraction reuses its right operand. Any other op has none."""
    return op.contraction.left.loops - op.contraction.right.loops if op.contraction else frozenset()


def _runs_along_memory(fused: FusedOps, op: Generic) -> bool:
    """Whether the contiguous axis of an op's widest operand is a shared axis."""
    widest = [loops for _, loops in op.inputs if len(loops) == len(op.extents)] or [tuple(range(op.rank))]
    is_statistic = any(other.rank > op.rank or (other.combiner and not op.combiner) for other in fused.ops)
    return not is_statistic and any(loops and loops[-1] in fused.shared_loops(op) for loops in widest)


def _row_multiple(fused: FusedOps) -> int:
    if contractions := [op for op in fused.ops if op.contraction]:
        tiled = [op for op in contractions if row_loops(op) & set(fused.shared_loops(op))]
        return ROW_MULTIPLE if any(fused.unshared_volume(op, row_loops(op)) == 1 for op in tiled) else 1
    return VECTOR_MULTIPLE if any(_runs_along_memory(fused, op) for op in fused.ops) else 1
