"""Adds rows into a table at their ids, in a fixed order and with no atomics.

The same kernels take the maximum, or keep the last row, if that is what the combiner does in place of adding.

The ids are sorted, and a block sums the runs of equal ids in one chunk of that order, for one strip of columns.
It adds each run that starts in its chunk to the table, so no two blocks write one row. The run that it takes over from
the chunk before becomes one row of a much shorter list, and the same kernel adds that list in the next launch.

A few ids are not sorted: the block of an id's first occurrence looks for the others.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from torch_mlir import ir

from shapescript.lowering.cuda.primitives.combiners import Combiner
from shapescript.lowering.cuda.primitives.launcher import Launcher, cdiv, ceil_log2, kernel, null, up_to
from shapescript.lowering.cuda.primitives.sort import Items, Sorted, sort_items
from shapescript.lowering.cuda.spelling import type_name
from shapescript.lowering.linalg.shapes import element_bytes
from shapescript.lowering.native import code
from shapescript.lowering.native.code import Int, Values, advance, integer
from shapescript.runtime.abi import TritonKernel


@dataclass(frozen=True)
class Block:
    chunk: int  # the rows that it sums
    step: int  # those that it holds at once
    strip: int
    warps: int


FEW = 512
FEW_STEP, FEW_STRIP = 16, 128
THIN_BLOCK, NARROW_BLOCK = Block(1024, 1024, 1, warps=4), Block(128, 128, 16, warps=4)
# With one warp, each thread has four whole columns, and so sums them with no help from the others.
WIDE_BLOCK = Block(32, 8, 128, warps=1)
BATCH = 2**30  # The sort has 32-bit keys and places, so it takes this many ids, and rows of the table, at a time.


def _add_few(c: Combiner) -> TritonKernel:
    chunk, strip = FEW_STEP, FEW_STRIP
    if c.primitive.function == "replace":
        combining = "total = tl.load(rows + last * width + column, mask=column < width)"
    else:
        combining = f"""total = tl.load(target + row * width + column, mask=column < width, other=0)
    for first in range(own, last + 1, {chunk}):
        at = (first + tl.arange(0, {chunk}))[:, None]
        live = (tl.load(ids + at, mask=at < count, other=-1) == row) & (column < width)
        x = tl.load(rows + at * width + column, mask=live, other={c.identity})
        total = {c.pair("total", c.total("x") + "[None, :].to(total.dtype)")}"""
    body = f"""
strips, lane = tl.cdiv(width, {strip}), tl.arange(0, {FEW})
own, column = tile // strips, (tile % strips * {strip} + tl.arange(0, {strip}))[None, :]
row = tl.load(ids + own)
is_alike = tl.load(ids + lane, mask=lane < count, other=-1) == row
if (row >= 0) & (row < height) & (tl.min(tl.where(is_alike, lane, {FEW}), 0) == own):
    last = tl.max(tl.where(is_alike, lane, 0), 0)
    {combining}
    tl.store(target + row * width + column, total, mask=column < width)"""
    return kernel({"target": c.element, "ids": integer(), "rows": c.element}, "height count width", body)


def _add_runs(c: Combiner, block: Block) -> TritonKernel:
    """Equal `ids` are neighbours, and -1 is no id. `places` numbers their rows, or is null if those are in order."""
    chunk, step, strip = block.chunk, block.step, block.strip
    body = f"""
strips, down = tl.cdiv(width, {strip}), tl.arange(0, {step})[:, None]
part, column = tile // strips, (tile % strips * {strip} + tl.arange(0, {strip}))[None, :]
first, has_places = part * {chunk}, places.to(tl.int64) != 0
size, taken_over = tl.minimum(count - first, {chunk}).to(tl.int32), tl.load(ids + first - 1, mask=part > 0, other=-1)
carried = tl.zeros([1, {strip}], {type_name(c.element)})
for done in range(0, size, {step}):
    at = done + down
    row = tl.load(ids + first + at, mask=at < size, other=-1)
    is_head = row != tl.load(ids + first - 1 + at, mask=(at > 0) & (at < size), other=-1)
    is_tail = row != tl.load(ids + first + 1 + at, mask=at + 1 < size, other=-1)
    place = tl.load(places + first + at, mask=(at < size) & has_places, other=first.to(tl.int32) + at)
    live, is_own = (row >= 0) & (column < width), row != taken_over
    address = tl.where(is_own, target + row * width, left_rows + part * width) + column
    x = tl.load(rows + place * width + column, mask=live, other=0)
    old = tl.load(address, mask=live & is_tail & is_own, other={c.identity})
    x = tl.where((down == 0) & ~is_head, {c.pair("carried", "x")}, x)
    sums, _ = tl.associative_scan((x, tl.broadcast_to(is_head, x.shape)), 0, _combine_in_run)
    tl.store(address, {c.pair("old", "sums")}, mask=live & is_tail)
    carried = tl.sum(tl.where(down == {step - 1}, sums, 0), 0)[None, :].to(x.dtype)
if (tile % strips == 0) & (count > {chunk}):
    tl.store(left_ids + part, tl.where(tl.load(ids + first) == taken_over, taken_over, -1))"""
    narrow = integer(32)
    buffers = {"target": c.element, "ids": narrow, "places": narrow, "rows": c.element}
    buffers |= {"left_ids": narrow, "left_rows": c.element}
    return kernel(buffers, "count width", body, c.in_run, warps=block.warps)


def _add_sorted(
    launcher: Launcher, c: Combiner, target: ir.Value, items: Items, rows: ir.Value, width: Int, block: Block
) -> None:
    chunk, strip, count, narrow = block.chunk, block.strip, items.count, integer(32)
    module, chunks = _add_runs(c, block), cdiv(count, chunk)
    # Launches leave their lists in two places by turns, and each list is shorter than the last.
    listed = chunks + cdiv(chunks, chunk)
    row_bytes = cdiv(listed * width * element_bytes(c.element), 16) * 16
    with launcher.host.temporary(row_bytes + (count * 2 + listed) * 4) as left_rows:
        ids = advance(left_rows, row_bytes, integer(8))
        places, left_ids = advance(ids, count, narrow), advance(ids, count * 2, narrow)
        sort_items(launcher, items, count, Sorted(places, count, ids))

        def add(_: Int, state: Values) -> Values:
            size, ids, places, rows, *lists = state
            parts, left, spare = cdiv(Int(size), chunk), lists[:2], lists[2:]
            launcher.launch(module, parts * cdiv(width, strip), target, ids, places, rows, *left, size, width)
            return [parts.ir, left[0], null(), left[1], *spare, *left]

        spare = advance(left_ids, chunks, narrow), advance(left_rows, chunks * width, c.element)
        launches = cdiv(ceil_log2(count), chunk.bit_length() - 1).max(1)
        code.fold(0, launches, 1, [count.ir, ids, places, rows, left_ids, left_rows, *spare], add, unroll=False)


def scatter(
    launcher: Launcher,
    c: Combiner,
    target: ir.Value,
    ids: ir.Value,
    rows: ir.Value,
    height: Int,
    count: Int,
    width: Int,
) -> None:
    def few() -> None:
        launcher.launch(_add_few(c), count * cdiv(width, FEW_STRIP), target, ids, rows, height, count, width)

    def batch(lowest: Int, first: Int) -> None:
        own = advance(ids, first, integer()), (count - first).min(BATCH), lowest, (height - lowest).min(BATCH)
        table, terms = advance(target, lowest * width, c.element), advance(rows, first * width, c.element)
        thin, narrow, wide = (
            partial(_add_sorted, launcher, c, table, Items.of_ids(*own), terms, width, block)
            for block in (THIN_BLOCK, NARROW_BLOCK, WIDE_BLOCK)
        )
        up_to(width, NARROW_BLOCK.strip // 4, thin, partial(up_to, width, WIDE_BLOCK.strip // 4, narrow, wide))

    def many() -> None:
        code.repeat(0, height, BATCH, lambda lowest: code.repeat(0, count, BATCH, partial(batch, lowest)))

    up_to(count, FEW, few, many)
