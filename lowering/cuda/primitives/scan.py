"""Running sums, products or maxima along the middle axis of `[outer, length, inner]`.

| Shape | A block takes | Launches |
|---|---|---|
| short rows | several whole rows, in one segmented scan | 1 |
| many rows, or rows of middling length | one row, a step at a time | 1 |
| a few long rows | one part, and adds the totals that earlier blocks publish | 2, of which one only clears |
| columns | a strip of them, or one part of its height if strips are few | 1, or 2 with parts |

Narrow dtypes are widened as they are loaded, and narrowed as they are stored.
Floats are combined in their own type within a step, and in f64 from one step to the next, so a long sum does not drift.
Columns may be scanned in place.
"""

from __future__ import annotations

from functools import partial

from torch_mlir import ir

from shapescript.dialect.types import DType
from shapescript.lowering.cuda.primitives.combiners import Combiner
from shapescript.lowering.cuda.primitives.launcher import Launcher, cdiv, kernel, up_to
from shapescript.lowering.cuda.spelling import type_name
from shapescript.lowering.linalg.shapes import element_bytes
from shapescript.lowering.native.code import Int, integer
from shapescript.runtime.abi import TritonKernel

STEP = 2048  # the elements that a block holds at once
MOST_STEPS = 8  # One block takes this many in less time than a second launch would cost.
BLOCKS_PER_WORKER = 4  # With fewer, too few loads are in flight to use the memory's bandwidth.
PART_BYTES = 32 << 10  # what one block of a long row takes
# The blocks in one link of the chain. It is at least a block's threads, so that no two of them poll one word.
LINK = 256
NARROW_STRIP, STRIP, WIDE_STRIP = 4, 32, 128

# A step starts at a multiple of four elements, and holds its own from `low` to `high`.
# Whole groups of four move as vectors. The rest, which is all if a buffer is not aligned, moves element by element.
_SPANS = """
@triton.jit
def _are_aligned(source, result):
    return (source.to(tl.int64) | result.to(tl.int64)) % 16 == 0


@triton.jit
def _span(size, low, high, is_aligned):
    low, high = tl.maximum(low, 0).to(tl.int32), tl.maximum(tl.minimum(high, size), 0).to(tl.int32)
    return low, (low + 3) // 4 * 4, tl.where(is_aligned, high // 4, 0) * 4, high


@triton.jit
def _in_fours(start, lane):
    return tl.multiple_of(start + lane, min(start.dtype.element_ty.primitive_bitwidth // 2, 16))


@triton.jit
def _load_span(start, lane, low, high, is_aligned, other: tl.constexpr):
    low, first, end, high = _span(lane.numel, low, high, is_aligned)
    x = tl.load(_in_fours(start, lane), mask=(lane >= first) & (lane < end), other=other)
    if (low != first) | (high != end):
        x = tl.load(_in_fours(start, lane), mask=_is_loose(lane, low, first, end, high), other=x)
    return x


@triton.jit
def _store_span(start, lane, low, high, is_aligned, x):
    low, first, end, high = _span(lane.numel, low, high, is_aligned)
    tl.store(_in_fours(start, lane), x, mask=(lane >= first) & (lane < end))
    if (low != first) | (high != end):
        tl.store(_in_fours(start, lane), x, mask=_is_loose(lane, low, first, end, high))


@triton.jit
def _is_loose(lane, low, first, end, high):
    # A thread has only four values of `near`. Comparing `lane` would keep a register for each of its elements.
    near, far = lane % 512, lane // 512 * 512
    return (near >= low - far) & (near < high - far) & ~((lane >= first) & (lane < end))
"""


def _buffers(c: Combiner) -> dict[str, ir.Type | DType]:
    return dict(zip(("source", "result"), c.primitive.stored or (c.element, c.element), strict=True))


def _padding(c: Combiner) -> str:
    """What stands for the elements that a block does not have. It must fit the source's dtype."""
    source = _buffers(c)["source"]
    if c.primitive.function == "max" and isinstance(source, DType) and not source.is_float:
        return str(source.limits[0])
    return c.identity


def _walk(c: Combiner) -> str:
    return f"""
@triton.jit
def _walk(source, result, start, stop, carried, step: tl.constexpr, writes: tl.constexpr):
    lane, is_aligned = tl.arange(0, step), _are_aligned(source, result)
    for first in range(start // 4 * 4, stop, step):
        x = _load_span(source + first, lane, start - first, stop - first, is_aligned, {_padding(c)}).to({type_name(c.element)})
        if writes:
            sums = {c.pair("carried.to(x.dtype)", c.running("x"))}
            _store_span(result + first, lane, start - first, stop - first, is_aligned, sums)
        carried = {c.pair("carried", c.total("x") + ".to(carried.dtype)")}
    return carried
"""


# A block publishes its own total, except that the last of each link publishes the total of the row so far.
# So a block adds up what its link and the end of the link before have published: always the same terms, in the same
# order. It waits only for lower-numbered blocks, which a GPU starts first.
# Each half of a total shares a word with the flag that says it is there, so neither side needs a fence.
def _chain(c: Combiner) -> str:
    return f"""
@triton.jit
def _publish(words, total):
    bits = total.to(tl.int64, bitcast=True)
    tl.atomic_xchg(words, bits << 32 | 1, sem="relaxed")
    tl.atomic_xchg(words + 1, bits >> 32 << 32 | 1, sem="relaxed")


@triton.jit
def _total_before(own, part, total, link: tl.constexpr):
    ends_link, back = part % link == link - 1, tl.arange(0, link)
    if not ends_link:
        _publish(own, total)
    lower = tl.where(back < tl.minimum(part % link + 1, part), 0, 1).to(tl.int64)
    upper, missing = lower, tl.minimum(part, 1).to(tl.int32)
    while missing > 0:
        lower = tl.load(own - 2 - 2 * back, mask=lower == 0, other=lower, volatile=True)
        upper = tl.load(own - 1 - 2 * back, mask=upper == 0, other=upper, volatile=True)
        missing = tl.sum(((lower == 0) | (upper == 0)).to(tl.int32), 0)
    bits = upper >> 32 << 32 | (lower >> 32).to(tl.uint32).to(tl.int64)
    terms = tl.where(back < tl.minimum(part % link + 1, part), bits.to(total.dtype, bitcast=True), {c.identity})
    before = {c.total("terms")}
    if ends_link:
        _publish(own, {c.pair("before", "total")})
    return before
"""


def _wide(element: ir.Type) -> ir.Type:
    return ir.F64Type.get() if isinstance(element, ir.FloatType) else element


def _short_rows(c: Combiner) -> TritonKernel:
    body = f"""
start, lane, is_aligned = tile * span, tl.arange(0, {STEP}), _are_aligned(source, result)
first = start // 4 * 4
low, high = start - first, tl.minimum(start + span, size) - first
x = _load_span(source + first, lane, low, high, is_aligned, {_padding(c)}).to({type_name(c.element)})
is_head = (lane + (4 * length - low).to(tl.int32)).to(tl.uint32) % length.to(tl.uint32) == 0
sums, _ = tl.associative_scan((x, is_head), 0, _combine_in_run)
_store_span(result + first, lane, low, high, is_aligned, sums)"""
    return kernel(_buffers(c), "size length span", body, _SPANS, c.in_run)


def _whole_rows(c: Combiner) -> TritonKernel:
    zero = c.identities("", is_wide=True)
    body = f"_walk(source, result, tile * length, tile * length + length, {zero}, {STEP}, True)"
    return kernel(_buffers(c), "length", body, _SPANS, _walk(c))


def _chained_rows(c: Combiner) -> TritonKernel:
    """A part that is ragged or not aligned is read twice, in steps, as its masks would double the registers."""
    wide, size = type_name(_wide(c.element)), _part_size(c.element)
    body = f"""
row, part, own = tile // parts * length, tile % parts, published + 2 * tile
first = row // 4 * 4 + part * {size}
start, stop = tl.maximum(first, row), tl.minimum(first + {size}, row + length)
if (stop - start == {size}) & _are_aligned(source, result):
    lane = tl.arange(0, {size})
    x = tl.load(_in_fours(source + first, lane)).to({type_name(c.element)})
    before = _total_before(own, part, {c.total("x")}.to({wide}), {LINK})
    tl.store(_in_fours(result + first, lane), {c.pair("before.to(x.dtype)", c.running("x"))})
else:
    total = _walk(source, result, start, stop, {c.identities("", is_wide=True)}, {2 * STEP}, False)
    _walk(source, result, start, stop, _total_before(own, part, total, {LINK}), {2 * STEP}, True)"""
    buffers = {**_buffers(c), "published": integer()}
    return kernel(buffers, "length parts", body, _SPANS, _walk(c), _chain(c), warps=8)


def _part_size(element: ir.Type) -> int:
    return PART_BYTES // element_bytes(element)


def _clear() -> TritonKernel:
    body = f"""
at = tile * {STEP} + tl.arange(0, {STEP})
tl.store(words + at, 0, mask=at < count)"""
    return kernel({"words": integer()}, "count", body)


def _columns(c: Combiner, strip: int) -> TritonKernel:
    """The columns of all outer slices are numbered as one. If `is_totalling`, a block only writes its part's totals.

    Columns are contiguous only within a slice. Saying that they all are puts neighbouring threads on neighbouring
    columns, and makes no load a vector, as no alignment is known.
    """
    height = STEP // strip
    body = f"""
strips, down = tl.cdiv(columns, {strip}), tl.arange(0, {height})[:, None]
part, column = tile // strips, (tile % strips * {strip} + tl.arange(0, {strip}))[None, :]
top, exists = column + column // inner * (length - 1) * inner, column < columns
carried = {c.identities(f"1, {strip}", is_wide=True)}
for first in range(0, part * (1 - is_totalling), {height // 2}):
    earlier = first + tl.arange(0, {height // 2})[:, None]
    terms = tl.load(totals + earlier * columns + column, mask=exists & (earlier < part), other={c.identity})
    carried = {c.pair("carried", c.total("terms") + "[None, :]")}
for first in range(part * span, tl.minimum(part * span + span, length), {height}):
    at = tl.max_contiguous(top + first * inner + down * inner, [1, {strip}])
    live = exists & (down < tl.minimum(length - first, {height}).to(tl.int32))
    x = tl.load(source + at, mask=live, other={_padding(c)}).to({type_name(c.element)})
    if is_totalling == 0:
        tl.store(result + at, {c.pair("carried.to(x.dtype)", c.running("x"))}, mask=live)
    carried = {c.pair("carried", c.total("x") + "[None, :].to(carried.dtype)")}
if is_totalling != 0:
    tl.store(totals + part * columns + column, carried, mask=exists)"""
    buffers = {**_buffers(c), "totals": _wide(c.element)}
    return kernel(buffers, "columns length inner span is_totalling", body)


def _along_rows(launcher: Launcher, c: Combiner, source: ir.Value, result: ir.Value, rows: Int, length: Int) -> None:
    slack = (length % 4).min(1) * 3  # how far before a row its first step may start

    def short() -> None:
        together = (Int(STEP) - slack) // length.max(1)
        tiles = cdiv(rows, together) * length.min(1)
        launcher.launch(_short_rows(c), tiles, source, result, rows * length, length, together * length)

    def whole() -> None:
        launcher.launch(_whole_rows(c), rows, source, result, length)

    def chained() -> None:
        parts = cdiv(length + slack, _part_size(c.element))
        words = rows * parts * 2
        with launcher.host.temporary(words, 8) as published:
            launcher.launch(_clear(), cdiv(words, STEP), published, words)
            launcher.launch(_chained_rows(c), rows * parts, source, result, published, length, parts)

    def long() -> None:
        up_to(launcher.host.workers * BLOCKS_PER_WORKER, rows, whole, chained)

    up_to(
        length, STEP // 2, partial(up_to, rows, 1, whole, short), partial(up_to, length, STEP * MOST_STEPS, whole, long)
    )


def _down_columns(
    launcher: Launcher, c: Combiner, source: ir.Value, result: ir.Value, columns: Int, length: Int, inner: Int
) -> None:
    enough = launcher.host.workers * BLOCKS_PER_WORKER

    def in_strips(strip: int) -> None:
        module, strips, height = _columns(c, strip), cdiv(columns, strip), STEP // strip

        def whole() -> None:
            launcher.launch(module, strips, source, result, 0, columns, length, inner, length, 0)

        def in_parts() -> None:
            span = cdiv(cdiv(length, height), cdiv(enough, strips.max(1))) * height
            parts = cdiv(length, span)
            with launcher.host.temporary(parts, columns, 8) as totals:
                arguments = (source, result, totals, columns, length, inner, span)
                launcher.launch(module, strips * (parts - 1), *arguments, 1)
                launcher.launch(module, strips * parts, *arguments, 0)

        up_to(length, height * MOST_STEPS, whole, partial(up_to, enough, strips, whole, in_parts))

    narrow, middling, wide = (partial(in_strips, strip) for strip in (NARROW_STRIP, STRIP, WIDE_STRIP))
    # In a wide strip each thread has a column to itself, which is the least work.
    tall = partial(up_to, enough * WIDE_STRIP, columns, wide, middling)
    up_to(columns, STRIP // 2, narrow, partial(up_to, length, STEP // STRIP // 2, wide, tall))


def scan(
    launcher: Launcher, c: Combiner, source: ir.Value, result: ir.Value, outer: Int, length: Int, inner: Int
) -> None:
    up_to(
        inner,
        1,
        lambda: _along_rows(launcher, c, source, result, outer * inner, length),
        lambda: _down_columns(launcher, c, source, result, outer * inner, length, inner),
    )
