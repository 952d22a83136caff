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


CPU = Budget(
    tile_bytes=96 << 10,
    unit_bytes=256 << 10,
    product_rows=264,
    masked_rows=72,
    row_step=24,
    product_columns=512,
    column_step=64,
)
CUDA = Budget(
    tile_bytes=64 << 10,
    unit_bytes=128 << 10,
    product_rows=64,
    masked_rows=64,
    row_step=32,
    product_columns=64,
    column_step=64,
)
