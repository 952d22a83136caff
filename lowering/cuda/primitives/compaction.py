"""The two ends of a compaction: `count` finds each block's hits, and after a scan `positions` writes where they are."""

from __future__ import annotations

from torch_mlir import ir

from shapescript.lowering.cuda.primitives.launcher import Launcher, cdiv, kernel
from shapescript.lowering.linalg.intrinsics import COMPACTION_BLOCK
from shapescript.lowering.native.code import Int, integer

_COUNT = f"""
first, lane = (tile - 1) * {COMPACTION_BLOCK}, tl.arange(0, {COMPACTION_BLOCK})
size = tl.where(tile > 0, tl.minimum(length - first, {COMPACTION_BLOCK}), 0).to(tl.int32)
if (size == {COMPACTION_BLOCK}) & (mask.to(tl.int64) % 16 == 0):
    hits = tl.sum((tl.load(tl.multiple_of(mask + (first + lane), 16)) != 0).to(tl.int32), 0)
else:
    hits = tl.sum((tl.load(mask + first + lane, mask=lane < size, other=0) != 0).to(tl.int32), 0)
tl.store(counts + tile, hits.to(tl.int64))"""

# The loads are not vectors, so that neighbouring threads hold neighbouring flags, and their stores coalesce.
_POSITIONS = f"""
first, lane, start = tile * {COMPACTION_BLOCK}, tl.arange(0, {COMPACTION_BLOCK}), tl.load(starts + tile)
if start < tl.load(starts + tile + 1):
    size = tl.minimum(length - first, {COMPACTION_BLOCK}).to(tl.int32)
    hit = tl.load(mask + first + lane, mask=lane < size, other=0) != 0
    tl.store(result + (start - 1) + tl.cumsum(hit.to(tl.int32), 0), first + lane, mask=hit)"""


def count(launcher: Launcher, element: ir.Type, mask: ir.Value, counts: ir.Value, length: Int) -> None:
    module = kernel({"mask": integer(8), "counts": element}, "length", _COUNT, warps=8)
    launcher.launch(module, cdiv(length, COMPACTION_BLOCK) + 1, mask, counts, length)


def positions(
    launcher: Launcher, element: ir.Type, mask: ir.Value, starts: ir.Value, result: ir.Value, length: Int
) -> None:
    module = kernel({"mask": integer(8), "starts": element, "result": element}, "length", _POSITIONS, warps=8)
    launcher.launch(module, cdiv(length, COMPACTION_BLOCK), mask, starts, result, length)
