"""What a target lets one kernel do. Fusion and tiling know a target only through this."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    tile_bytes: int  # what a tile should touch, so that it stays in a core's own cache
    unit_bytes: int  # the most scratch memory that the smallest possible tile may need
    product_rows: int  # enough rows to pay for reading a large operand
    masked_rows: int
    row_step: int  # a product's tile has a multiple of this many rows
    product_columns: int
    column_step: int
    product_elements: int = 0  # A tile of few rows widens to hold this many, and so reads longer runs of memory.
    fused_weights: int | None = None  # the most elements of weights for which a kernel over whole rows is worth making
    fused_width: int | None = None  # the widest result for which it is, where registers must hold that
    few_rows: int = 0  # Up to this many rows, each tile of a product's columns computes the norm before it anew.
    long_row: int | None = None  # From this many elements on, a row is shared among workers if there are few rows.
    saves_launches: bool = False  # whether to regroup for fewer kernels, as `regrouping.py` does
    # What tuning may multiply a tile's rows and columns by, in quarters.
    tile_candidates: tuple[tuple[int, int], ...] = ()
    is_tunable: bool = False  # whether the host is to ask which candidates tuning has picked


CPU = Budget(
    tile_bytes=96 << 10,
    unit_bytes=256 << 10,
    product_rows=264,
    masked_rows=72,
    row_step=24,
    product_columns=512,
    column_step=64,
    product_elements=4096,
    fused_weights=1 << 18,
    tile_candidates=((1, 4), (2, 4), (8, 4), (16, 4), (4, 2), (4, 8)),
)
CUDA = Budget(
    tile_bytes=64 << 10,
    unit_bytes=128 << 10,
    product_rows=64,
    masked_rows=64,
    row_step=32,
    product_columns=64,
    column_step=64,
    fused_width=256,
    few_rows=4,
    long_row=1 << 15,
    saves_launches=True,
)
