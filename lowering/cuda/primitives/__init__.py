"""The CUDA kernels that linalg cannot express. `kernels.Primitive` lists their arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch_mlir import ir

from shapescript.dialect.sizes import Size
from shapescript.lowering.cpu.code import Int
from shapescript.lowering.cpu.primitives import share_out
from shapescript.lowering.cuda.library import indented, triton_module
from shapescript.lowering.cuda.spelling import pointer_type, type_name
from shapescript.lowering.intrinsics import COMPACTION_BLOCK
from shapescript.lowering.kernels import STRIP, Primitive
from shapescript.lowering.launches import Host
from shapescript.runtime.abi import TritonKernel

_EACH_TILE = "for each in range(tl.program_id(0), tiles, tl.num_programs(0)):\n    tile = tl.cast(each, tl.int64)\n"
_PRIMITIVES = {
    "scan": (
        "source:T result:T outer length inner",
        f"""
    if inner == 1:
        total = tl.zeros([], WIDE)
        for first in range(0, length, 1024):
            at = first + tl.arange(0, 1024)
            run = tl.load(source + tile * length + at, mask=at < length, other=0).to(WIDE)
            tl.store(result + tile * length + at, (total + tl.cumsum(run, 0)).to(ELEMENT), mask=at < length)
            total += tl.sum(run, 0)
    else:
        strips = (inner + {STRIP - 1}) // {STRIP}
        column = (tile % strips * {STRIP} + tl.arange(0, {STRIP}))[None, :]
        carried = tl.zeros([1, {STRIP}], WIDE)
        for first in range(0, length, 32):
            row = (first + tl.arange(0, 32))[:, None]
            place, live = (tile // strips * length + row) * inner + column, (row < length) & (column < inner)
            x = tl.load(source + place, mask=live, other=0).to(WIDE)
            tl.store(result + place, (carried + tl.cumsum(x, 0)).to(ELEMENT), mask=live)
            carried += tl.sum(x, 0)[None, :]""",
    ),
    # Sixteen rows at a time. Those with one id are added up first, and written by the first of them.
    "scatter": (
        "target:T ids:i64 rows:T height count width",
        f"""
    column, lane = (tile * {STRIP} + tl.arange(0, {STRIP}))[None, :], tl.arange(0, 16)
    for first in range(0, count, 16):
        k = first + lane
        row = tl.load(ids + k, mask=k < count, other=-1)
        x = tl.load(rows + k[:, None] * width + column, mask=(k < count)[:, None] & (column < width), other=0)
        is_alike = row[:, None] == row[None, :]
        is_first = tl.min(tl.where(is_alike, lane[None, :], 16), 1) == lane
        added = tl.sum(tl.where(is_alike[:, :, None], x[None, :, :], 0), 1)
        place = target + row[:, None] * width + column
        live = (is_first & (row >= 0) & (row < height))[:, None] & (column < width)
        tl.store(place, (tl.load(place, mask=live, other=0) + added).to(ELEMENT), mask=live)
        tl.debug_barrier()""",
    ),
    # A merge sort. Each round, an element finds its place by a binary search in the neighbouring run.
    "sort": (
        "keys:i64 result:i64 rows length needed",
        """
    row, out = keys + tile * length, result + tile * length
    spare = (scratch + tl.program_id(0).to(tl.int64) * scratch_bytes).to(tl.pointer_type(tl.int64))
    for first in range(0, length, 256):
        at = first + tl.arange(0, 256).to(tl.int64)
        tl.store(out + at, at, mask=at < length)
    run = tl.full([], 1, tl.int64)
    while run < length:
        tl.debug_barrier()
        for first in range(0, length, 256):
            at = first + tl.arange(0, 256).to(tl.int64)
            own = tl.load(out + at, mask=at < length, other=0)
            key, is_right = tl.load(row + own), at // run % 2 == 1
            other = tl.minimum((at // run ^ 1) * run, length)
            size = tl.minimum(other + run, length) - other
            before, step = tl.zeros([256], tl.int64), run
            while step > 0:
                exists = (before + step <= size) & (at < length)
                theirs = tl.load(row + tl.load(out + other + before + step - 1, mask=exists, other=0))
                before += tl.where(exists & ((theirs < key) | (is_right & (theirs == key))), step, 0)
                step = step // 2
            tl.store(spare + at // (2 * run) * 2 * run + at % run + before, own, mask=at < length)
        tl.debug_barrier()
        for first in range(0, length, 256):
            at = first + tl.arange(0, 256).to(tl.int64)
            tl.store(out + at, tl.load(spare + at, mask=at < length, other=0), mask=at < length)
        run = run * 2""",
    ),
    "count": (
        "mask:i8 counts:i64 length",
        f"""
    at = (tile - 1) * {COMPACTION_BLOCK} + tl.arange(0, {COMPACTION_BLOCK})
    hit = tl.load(mask + at, mask=(at >= 0) & (at < length), other=0) != 0
    tl.store(counts + tile, tl.sum(hit.to(tl.int32), 0).to(tl.int64))""",
    ),
    "positions": (
        "mask:i8 starts:i64 result:i64 length",
        f"""
    at = tile * {COMPACTION_BLOCK} + tl.arange(0, {COMPACTION_BLOCK})
    hit = tl.load(mask + at, mask=at < length, other=0) != 0
    tl.store(result + tl.load(starts + tile) + tl.cumsum(hit.to(tl.int32), 0) - 1, at, mask=hit)""",
    ),
}


def _print_primitive(primitive: Primitive) -> tuple[dict[str, str], list[str]]:
    words, body = _PRIMITIVES[primitive.name]
    element = type_name(primitive.element)
    parameters = {}
    for name, _, kind in (word.partition(":") for word in words.split()):
        parameters[name] = pointer_type(primitive.element) if kind == "T" else f"*{kind}" if kind else "i64"
    body = body.replace("ELEMENT", element).replace("WIDE", "tl.float64" if "float" in element else element)
    return parameters, indented(_EACH_TILE + body)


def run_primitive(
    host: Host,
    number: Callable[[TritonKernel], ir.Value],
    primitive: Primitive,
    buffers: Sequence[ir.Value],
    extents: Sequence[Size],
) -> None:
    """`number` gives a kernel's handle."""
    amounts = (Int(host.size(size)) for size in share_out(primitive, extents))
    host.launch(number(triton_module(*_print_primitive(primitive))), [*buffers, *map(host.size, extents)], *amounts)
