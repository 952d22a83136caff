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
    fuses_sums: bool = False  # whether a kernel of several stages may reduce over its own tile axes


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
    fuses_sums=True,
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
)
