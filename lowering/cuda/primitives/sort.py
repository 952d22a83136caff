"""A stable sort, which gives the first `needed` positions of each row.

An item is a key and its place in the row. No two are equal, so a network that is not stable gives the stable order.
A block sorts one run, or several short rows, with a bitonic network. Each further launch merges pairs of runs.
Long rows of 32-bit keys go to the radix sort instead.

Where few are needed, the row is first cut into groups. The least `k` items lie in the `k` groups with the least
minima, so only the minima and those groups are sorted: about `2 * sqrt(k * length)` items.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.dialect.scalars import select
from shapescript.lowering.cuda.primitives.launcher import Launcher, cdiv, ceil_log2, kernel, null, two_to, up_to
from shapescript.lowering.cuda.primitives.network import PARTNER, THREADS, WARPS, by_rank, rank_of, sorting
from shapescript.lowering.cuda.primitives.radix import radix_sort
from shapescript.lowering.cuda.spelling import type_name
from shapescript.lowering.linalg.shapes import element_bytes
from shapescript.lowering.native import code
from shapescript.lowering.native.code import Int, Values, advance, integer
from shapescript.runtime.abi import TritonKernel

RUN = 2048  # the items that a block holds at once
PROBES = 32  # the places that each step of a merge's search tries
BLOCKS_PER_WORKER = 16  # A merge gives a block several steps for one search, while this many blocks remain.
FEW = 16  # Groups pay where at most one item in this many is needed.
SHORT_ROW = 128  # Up to this length, sorting all of a row costs less than finding its groups' minima.
LARGEST_GROUP = 1024
NARROW_READ, WIDE_READ = 16, 128  # the keys of one group that a block reads at once
# A radix sort takes over where more than this is needed of a row, and there are more items than this in all.
LONGEST_MERGED, MOST_MERGED = 1 << 15, 1 << 20
NOWHERE = 2**31 - 1  # Padding has this place and the greatest key, so it follows every item.

_EXCHANGE = "key, place = _exchange(key, place, {apart})"
_NETWORK = f"""{PARTNER}

@triton.jit
def _precedes(key, place, other_key, other_place):
    if key.dtype == tl.int32:
        own = key.to(tl.int64) << 32 | place.to(tl.uint32).to(tl.int64)
        return own < (other_key.to(tl.int64) << 32 | other_place.to(tl.uint32).to(tl.int64))
    else:
        return (key < other_key) | ((key == other_key) & (place < other_place))


@triton.jit
def _exchange(key, place, apart: tl.constexpr):
    other_key, other_place = _partner(key, apart), _partner(place, apart)
    is_upper, is_behind = tl.arange(0, key.numel) & apart != 0, _precedes(other_key, other_place, key, place)
    if apart >= {THREADS}:  # One thread holds both, and this folds to one comparison for the pair.
        swaps = tl.where(is_upper, _precedes(key, place, other_key, other_place), is_behind)
    else:
        swaps = is_behind != is_upper
    return tl.where(swaps, other_key, key), tl.where(swaps, other_place, place)


@triton.jit
def _load_items(keys, places, at, live, greatest):
    return tl.load(keys + at, mask=live, other=greatest), tl.load(places + at, mask=live, other={NOWHERE}).to(tl.int32)
"""
_KEY_OF_ID = """
@triton.jit
def _key_of_id(row, lowest, limit):
    return tl.where((row >= lowest) & (row < lowest + limit), row - lowest, -1).to(tl.int32)
"""


def _greatest(element: ir.Type) -> str:
    return f"tl.full([], {2 ** (mlir.width(element) - 1) - 1}, {type_name(element)})"


def _sort_runs(element: ir.Type, of_ids: bool) -> TritonKernel:
    """Sorts runs of `2 ** levels` items, and writes the first `kept` of each, `step` apart.

    A row has `parts` runs, or a block has several rows. `Items` says how the items are found.
    """
    ids = "key, place = _key_of_id(tl.load(keys + at, mask=live, other=0), lowest, limit), at"
    keys = """
place = at
if shift >= 0:
    bits = shift.to(tl.int32)
    group = tl.load(chosen + first_row * listed + row * listed.to(tl.int32) + (at >> bits), mask=live, other=0)
    place = group.to(tl.int32) << bits | at & ((1 << bits) - 1)
live &= place < length.to(tl.int32)
key = tl.load(keys + first_row * length + row.to(tl.int64) * length.to(tl.int32) + place, mask=live, other=0)"""
    body = f"""
lane, depth, part = tl.arange(0, {RUN}), levels.to(tl.int32), tile % parts
rank, first_row = {rank_of("lane", RUN)}, tile // parts << ({RUN.bit_length() - 1} - levels)
row, in_run, height = rank >> depth, rank & ((1 << depth) - 1), tl.minimum(rows - first_row, {RUN}).to(tl.int32)
at = part.to(tl.int32) * {RUN} + in_run
live = (row < height) & (at < count.to(tl.int32))
{ids if of_ids else keys}
key, place = tl.where(live, key, {_greatest(element)}), tl.where(live, place, {NOWHERE})
{sorting(RUN, "depth", "in_run", "key, place = key ^ turns >> 31, place ^ turns >> 31", _EXCHANGE)}
row, in_run = lane >> depth, lane & ((1 << depth) - 1)
is_kept = (row < height) & (in_run < tl.minimum(kept, stride - part * step).to(tl.int32))
first, out = first_row * stride + part * step, row.to(tl.int64) * stride.to(tl.int32) + in_run
tl.store(sorted_places + first + out, {by_rank("place", RUN)}, mask=is_kept)
if sorted_keys.to(tl.int64) != 0:
    tl.store(sorted_keys + first + out, {by_rank("key", RUN)}, mask=is_kept)"""
    buffers = {"sorted_keys": element, "sorted_places": element}
    buffers |= {"keys": integer()} if of_ids else {"keys": element, "chosen": element}
    integers = f"{'lowest limit' if of_ids else 'length listed shift'} rows count parts levels kept step stride"
    return kernel(buffers, integers, body, _NETWORK, _KEY_OF_ID * of_ids, warps=WARPS)


def _keys_of_ids() -> TritonKernel:
    body = f"""
at = tile * {RUN} + tl.arange(0, {RUN})
tl.store(keys + at, _key_of_id(tl.load(ids + at, mask=at < count, other=0), lowest, limit), mask=at < count)"""
    return kernel({"keys": integer(32), "ids": integer()}, "lowest limit count", body, _KEY_OF_ID)


def _merge(element: ir.Type) -> TritonKernel:
    """A block writes `span` items of a merged pair. It first searches for how many before them came from the left.

    With the next items of the left run rising and those of the right falling, the lesser of each pair are the next
    items of both, and they form a bitonic sequence.
    """
    exchanges = "".join(f"\n        {_EXCHANGE.format(apart=RUN >> bit)}" for bit in range(1, RUN.bit_length()))
    body = f"""
row, start, first = tile // spans // pairs, tile // spans % pairs * 2 * run, tile % spans * span
left_size = tl.minimum(tl.minimum(run, needed), count - start)
right_size = tl.maximum(tl.minimum(tl.minimum(run, needed), count - start - run), 0)
stop, greatest = tl.minimum(tl.minimum(first + span, needed), left_size + right_size), {_greatest(element)}
keys, places = keys + (row * count + start), places + (row * count + start)
if first < stop:
    low, high = tl.maximum(first - right_size, 0), tl.minimum(first, left_size)
    while low < high:
        gap = tl.cdiv(high - low, {PROBES})
        probe = low + tl.arange(0, {PROBES}) * gap
        left_key, left_place = _load_items(keys, places, probe, probe < high, greatest)
        right_key, right_place = _load_items(keys, places, run + first - 1 - probe, probe < high, greatest)
        taken = tl.sum(((probe < high) & ~_precedes(right_key, right_place, left_key, left_place)).to(tl.int32), 0)
        low, high = tl.maximum(low, low + (taken - 1) * gap + 1), tl.minimum(high, low + taken * gap)
    lane = tl.arange(0, {RUN})
    for done in range(first, stop, {RUN}):
        back, right = {RUN - 1} - lane, run + done - low
        live = lane < (left_size - low).to(tl.int32)
        key, place = _load_items(keys + low, places + low, lane, live, greatest)
        live = back < (right_size + run - right).to(tl.int32)
        other_key, other_place = _load_items(keys + right, places + right, back, live, greatest)
        from_right = _precedes(other_key, other_place, key, place)
        key, place = tl.where(from_right, other_key, key), tl.where(from_right, other_place, place)
        low += {RUN} - tl.sum(from_right.to(tl.int32), 0){exchanges}
        out, is_kept = row * stride + start + done, lane < (stop - done).to(tl.int32)
        tl.store(sorted_places + out + lane, place, mask=is_kept)
        if sorted_keys.to(tl.int64) != 0:
            tl.store(sorted_keys + out + lane, key, mask=is_kept)"""
    buffers = dict.fromkeys(("sorted_keys", "sorted_places", "keys", "places"), element)
    return kernel(buffers, "count needed run pairs spans span stride", body, _NETWORK, warps=WARPS)


def _minima(element: ir.Type, width: int) -> TritonKernel:
    """Finds the least key of each group of `size`. To spare divisions, each row is given `2 ** bits` numbers."""
    height = RUN // width
    body = f"""
first_row, first_group = tile * {height} >> bits, tile * {height} & ((1 << bits) - 1)
number, lane = first_group.to(tl.int32) + tl.arange(0, {height}), tl.arange(0, {width})[None, :]
row, group = number >> bits.to(tl.int32), number & ((1 << bits) - 1).to(tl.int32)
exists = (row < tl.minimum(rows - first_row, {height}).to(tl.int32)) & (group < groups.to(tl.int32))
start, greatest = group * size.to(tl.int32), {_greatest(element)}
left = tl.where(exists, tl.minimum(length.to(tl.int32) - start, size.to(tl.int32)), 0)[:, None]
address = (keys + first_row * length + row * length.to(tl.int32) + start)[:, None] + lane
least = tl.zeros([{height}, {width}], greatest.dtype) + greatest
for first in range(0, size.to(tl.int32), {width}):
    least = tl.minimum(least, tl.load(address + first, mask=first + lane < left, other=greatest))
tl.store(minima + first_row * groups + row * groups.to(tl.int32) + group, tl.min(least, 1), mask=exists)"""
    return kernel({"keys": element, "minima": element}, "rows length groups bits size", body)


@dataclass(frozen=True)
class Items:
    """`count` items in each of `rows`, and how the kernel that sorts the first runs is to find them."""

    element: ir.Type  # of the keys and of the places
    rows: Int
    count: Int
    source: tuple[ir.Value | Int | int, ...]  # that kernel's arguments for it
    are_ids: bool = False

    @staticmethod
    def of_keys(element: ir.Type, keys: ir.Value, rows: Int, length: Int) -> Items:
        """Every key, which a shift of -1 stands for."""
        return Items(element, rows, length, (keys, 0, length, 0, -1))

    @staticmethod
    def of_ids(ids: ir.Value, count: Int, lowest: Int, limit: Int) -> Items:
        """The key is how far an id is above `lowest`, or -1 if that is not from 0 up to `limit`."""
        return Items(integer(32), Int(1), count, (ids, lowest, limit), are_ids=True)

    def among(self, chosen: ir.Value, listed: Int, shift: Int) -> Items:
        """Only the `listed` groups that `chosen` numbers for each row. A group has `2 ** shift` keys."""
        keys, _, length, *_ = self.source
        return replace(self, count=listed * two_to(shift), source=(keys, chosen, length, listed, shift))


@dataclass(frozen=True)
class Sorted:
    """Where sorted items go. `keys` is None if they are not wanted."""

    places: ir.Value
    stride: Int  # from one row to the next
    keys: ir.Value | None = None


def _launch_runs(launcher: Launcher, items: Items, kept: Int, step: Int | int, out: Sorted) -> None:
    levels, parts = ceil_log2(items.count.min(RUN)), cdiv(items.count, RUN)
    tiles = cdiv(items.rows, Int(RUN) // two_to(levels)) * parts * kept.min(1)
    sizes = (items.rows, items.count, parts, levels, kept, step, out.stride)
    module = _sort_runs(items.element, items.are_ids)
    launcher.launch(module, tiles, 0 if out.keys is None else out.keys, out.places, *items.source, *sizes)


def _merge_sort(launcher: Launcher, items: Items, needed: Int, out: Sorted) -> None:
    element, rows, count = items.element, items.rows, items.count

    def in_rounds() -> None:
        rounds, size = ceil_log2(cdiv(count, RUN)), rows * count
        steps = (rows * count // (launcher.host.workers * (BLOCKS_PER_WORKER * RUN))).max(1)

        def merge(number: Int, buffers: Values) -> Values:
            keys, places, spare_keys, spare_places = buffers
            run, is_last = two_to(number) * RUN, number + 2 > rounds
            merged = (run * 2).min(needed).max(1)
            pairs, spans = cdiv(count, run * 2), cdiv(merged, steps * RUN)
            last_keys = null() if out.keys is None else out.keys
            into = select(is_last, last_keys, spare_keys), select(is_last, out.places, spare_places)
            stride = select(is_last, out.stride.ir, count.ir)
            sizes = (count, needed, run, pairs, spans, cdiv(merged, spans * RUN) * RUN, stride)
            launcher.launch(_merge(element), rows * pairs * spans, *into, keys, places, *sizes)
            return [spare_keys, spare_places, keys, places]

        with launcher.host.temporary(size, rounds.min(2), 2 * element_bytes(element)) as memory:
            buffers = [advance(memory, size * i, element) for i in range(4)]
            _launch_runs(launcher, items, needed, RUN, Sorted(buffers[1], count, buffers[0]))
            code.fold(0, rounds, 1, buffers, merge, unroll=False)

    up_to(count, RUN, partial(_launch_runs, launcher, items, needed, RUN, out), in_rounds)


def sort_items(launcher: Launcher, items: Items, needed: Int, out: Sorted) -> None:
    """Writes the least `needed` of each row's items in order. It may write the rest too, so `out` has whole rows."""
    rows, count, merging = items.rows, items.count, partial(_merge_sort, launcher, items, needed, out)

    def by_digits(keys: ir.Value, bits: Int) -> None:
        radix_sort(launcher, keys, rows, count, bits, null() if out.keys is None else out.keys, out.places)

    def ids_by_digits() -> None:
        with launcher.host.temporary(count, 4) as keys:
            launcher.launch(_keys_of_ids(), cdiv(count, RUN), keys, *items.source, count)
            by_digits(keys, ceil_log2(Int(items.source[-1]) + 1))

    if items.element != integer(32):
        return merging()
    radix = ids_by_digits if items.are_ids else lambda: by_digits(Int(items.source[0]).ir, Int(32))
    is_large = partial(up_to, rows * count, MOST_MERGED, merging, radix)
    up_to(needed, LONGEST_MERGED, merging, is_large)


def _least(launcher: Launcher, items: Items, needed: Int, out: Sorted) -> None:
    """If few of a run are needed, sorting those of all runs together saves several rounds of merging."""

    def in_two_steps() -> None:
        listed = cdiv(items.count, RUN) * needed
        with launcher.host.temporary(items.rows, listed, element_bytes(items.element)) as chosen:
            _launch_runs(launcher, items, needed, needed, Sorted(chosen, listed))
            _merge_sort(launcher, items.among(chosen, listed, Int(0)), needed, out)

    at_once = partial(_merge_sort, launcher, items, needed, out)
    up_to(items.count, 2 * RUN, at_once, partial(up_to, needed, RUN // 4, in_two_steps, at_once))


def sort(
    launcher: Launcher, element: ir.Type, keys: ir.Value, result: ir.Value, rows: Int, length: Int, needed: Int
) -> None:
    items, out = Items.of_keys(element, keys, rows, length), Sorted(result, length)

    def by_groups() -> None:
        shift = ceil_log2(length // needed.max(1)).min(ceil_log2(Int(LARGEST_GROUP)) * 2) // 2
        size = two_to(shift)
        groups = cdiv(length, size)
        bits = ceil_log2(groups)
        with launcher.host.temporary(rows, groups + needed, element_bytes(element)) as minima:

            def find_minima(width: int) -> None:
                tiles = cdiv(rows * two_to(bits), RUN // width)
                launcher.launch(_minima(element, width), tiles, keys, minima, rows, length, groups, bits, size)

            chosen = advance(minima, rows * groups, element)
            up_to(size, WIDE_READ // 2, partial(find_minima, NARROW_READ), partial(find_minima, WIDE_READ))
            _least(launcher, Items.of_keys(element, minima, rows, groups), needed, Sorted(chosen, needed))
            _least(launcher, items.among(chosen, needed, shift), needed, out)

    whole = partial(sort_items, launcher, items, needed, out)
    if needed is length:
        return whole()
    # Rows that one launch sorts all at once gain nothing from three.
    is_long = partial(up_to, length, SHORT_ROW, whole, partial(up_to, needed * FEW, length, by_groups, whole))
    is_many = partial(up_to, rows * length, launcher.host.workers * RUN, whole, is_long)
    up_to(length, RUN, is_many, is_long)
