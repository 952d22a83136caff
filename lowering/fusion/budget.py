"""Says what a target lets one kernel do. Fusion knows a target only through its budget."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    unit_bytes: int  # the most scratch memory that the smallest possible tile may need
    rows_per_worker: int  # With fewer rows than this for each worker, loading large weights does not pay.
    fused_weights: int | None = None  # the most elements of weights for which a kernel over whole rows is made
    fused_width: int | None = None  # the widest result for which one is made, if registers must hold a row
    counts_left: bool = False  # whether a product's left factor can be such a weight
    few_rows: int = 0  # Up to this many rows, each tile of a contraction's columns recomputes the norm before it.
    long_row: int | None = None  # From this many elements on, the workers share each row if there are few rows.
    saves_launches: bool = False  # whether to regroup for fewer kernels, as `regrouping.py` does
    is_tunable: bool = False  # whether the host asks the tuner which plan to take


CPU = Budget(unit_bytes=256 << 10, rows_per_worker=132, fused_weights=1 << 18)
CUDA = Budget(
    unit_bytes=128 << 10,
    rows_per_worker=32,
    fused_width=256,
    counts_left=True,
    few_rows=4,
    long_row=1 << 15,
    saves_launches=True,
)
