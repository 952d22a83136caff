"""A stable sort of long rows of 32-bit keys, a digit at a time from the lowest. It takes fewer passes than merging.

A pass counts each tile's digits, scans the counts, and moves each tile's items to where those say.
"""

from __future__ import annotations

from torch_mlir import ir

from shapescript.dialect.scalars import select
from shapescript.lowering.cuda.primitives.combiners import Combiner
from shapescript.lowering.cuda.primitives.launcher import Launcher, cdiv, kernel, null
from shapescript.lowering.cuda.primitives.network import PARTNER, THREADS, WARPS, by_rank, rank_of, sorting
from shapescript.lowering.cuda.primitives.scan import scan
from shapescript.lowering.kernel.primitives import Primitive
from shapescript.lowering.native import code
from shapescript.lowering.native.code import Int, Values, advance, integer
from shapescript.runtime.abi import TritonKernel

TILE = 4096
DIGIT_BITS = 8

# The words are positive floats, as a float's sign is changed off the integer pipeline, which bounds this network.
_ORDER = f"""{PARTNER}

@triton.jit
def _float_partner(x, apart: tl.constexpr):
    return _partner(x.to(tl.int32, bitcast=True), apart).to(tl.float32, bitcast=True)


@triton.jit
def _order(x, apart: tl.constexpr):
    is_upper = tl.arange(0, x.numel) & apart != 0
    if apart >= {THREADS}:
        other = _float_partner(x, apart)
        return tl.where(is_upper, tl.maximum(x, other), tl.minimum(x, other))
    else:
        sign = tl.where(is_upper, -1.0, 1.0)
        return tl.maximum(x * sign * -1.0, _float_partner(x * sign, apart)) * (sign * -1.0)
"""


def _digits() -> str:
    """Padding has the last digit and the last lanes, so it displaces nothing."""
    last = (1 << DIGIT_BITS) - 1
    return f"""
row, part, lane, digits = tile // parts, tile % parts, tl.arange(0, {TILE}), tl.arange(0, {last + 1})
first, live = row * count + part * {TILE}, lane < tl.minimum(count - part * {TILE}, {TILE}).to(tl.int32)
key = tl.load(keys + first + lane, mask=live, other={2**31 - 1})
digit = (key ^ {-(2**31)}) >> shift.to(tl.int32) & {last}"""


def _count_digits() -> TritonKernel:
    body = f"""{_digits()}
tl.store(counts + tile * digits.numel + digits, tl.histogram(digit, digits.numel))"""
    return kernel({"keys": integer(32), "counts": integer(32)}, "count parts shift", body)


def _move() -> TritonKernel:
    """A tile is first sorted by digit, so that it is written in runs. Null `places` are the positions themselves.

    `shift >> 32` is 0. Mixing in a loaded value makes Triton transpose the words once, and not all that they lead to.
    """
    bits = TILE.bit_length() - 1
    invert = f"word = (word.to(tl.int32, bitcast=True) ^ turns & {-(2**31)}).to(tl.float32, bitcast=True)"
    body = f"""{_digits()}
word, rank = (digit << {bits} | lane | {1 << 30}).to(tl.float32, bitcast=True), {rank_of("lane", TILE)}
{sorting(TILE, str(bits), "rank", invert, "word = _order(word, {apart})")}
key = tl.load(keys + first + lane, mask=live)
found = {by_rank("word", TILE)}.to(tl.int32, bitcast=True) | key & (shift >> 32).to(tl.int32)
before = tl.load(sums + (tile - 1) * digits.numel + digits, mask=part > 0, other=0)
own = tl.load(sums + tile * digits.numel + digits) - before
elsewhere = tl.load(sums + (row * parts + parts - 1) * digits.numel + digits) - own
shifts = tl.cumsum(elsewhere, 0) - elsewhere + before
out, source = lane + tl.gather(shifts, found >> {bits} & (digits.numel - 1), 0), found & {TILE - 1}
if moved_keys.to(tl.int64) != 0:
    tl.store(moved_keys + row * count + out, tl.gather(key, source, 0), mask=live)
if places.to(tl.int64) != 0:
    source = tl.gather(tl.load(places + first + lane, mask=live), source, 0)
else:
    source += part.to(tl.int32) * {TILE}
tl.store(moved_places + row * count + out, source, mask=live)"""
    buffers = dict.fromkeys(("moved_keys", "moved_places", "keys", "places", "sums"), integer(32))
    return kernel(buffers, "count parts shift", body, _ORDER, warps=WARPS)


def radix_sort(
    launcher: Launcher, keys: ir.Value, rows: Int, count: Int, bits: Int, sorted_keys: ir.Value, sorted_places: ir.Value
) -> None:
    """Orders each row by at least the lowest `bits` of its keys. `sorted_keys` may be null."""
    narrow, digits = integer(32), Int(1 << DIGIT_BITS)
    size, parts, passes = rows * count, cdiv(count, TILE), cdiv(bits, DIGIT_BITS)
    tiles = rows * parts

    with launcher.host.temporary(size * 4 + tiles * digits, 4) as memory:
        *buffers, counts = (advance(memory, size * i, narrow) for i in range(5))

        def one_pass(number: Int, state: Values) -> Values:
            keys, places, *spare = state
            sizes, is_last = (count, parts, number * DIGIT_BITS), number + 2 > passes
            launcher.launch(_count_digits(), tiles, keys, counts, *sizes)
            scan(launcher, Combiner(Primitive("scan", narrow)), counts, counts, rows, parts, digits)
            into = select(is_last, sorted_keys, spare[0]), select(is_last, sorted_places, spare[1])
            launcher.launch(_move(), tiles, *into, keys, places, counts, *sizes)
            return [*spare[:2], *spare[2:], *spare[:2]]

        code.fold(0, passes, 1, [keys, null(), *buffers], one_pass, unroll=False)
