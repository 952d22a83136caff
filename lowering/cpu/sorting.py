"""Finds the positions that put a row of i64 keys in rising order, or the first few of them. Ties keep their order."""

from __future__ import annotations

from functools import partial

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.dialect.scalars import compare, op, select
from shapescript.lowering.native import code
from shapescript.lowering.native.code import Int, Values, advance, integer, store

SCRATCH_BYTES = 24  # for each key: two copies of it, and its position
_FEW, _MOVED = 128, 8  # Up to this many of the least keys are found by insertion, which moves so many at once.
_LONG, _MOST_SHARE = 128, 16  # A row this long is sorted by digits, if more than one key in so many is needed.
_DIGIT_BITS = 8
_LOOKED_AT = 16  # keys that are compared with the worst so far at once


def sort_row(keys: ir.Value, result: ir.Value, length: Int, needed: Int, scratch: ir.Value) -> None:
    def many() -> None:
        takes_all = op("arith.andi", length > _LONG - 1, needed * _MOST_SHARE > length)
        whole, part = (
            partial(_radix_sort, keys, result, length, scratch),
            partial(_least_many, keys, result, length, needed, scratch),
        )
        code.either(takes_all, whole, part)

    code.either(needed > _FEW, many, partial(_least_few, keys, result, length, needed))


def _offer_each(keys: ir.Value, length: Int, first: Int, state: Values, offer: code.Step) -> Values:
    """Skips the runs of keys, after the `first` few, in which none is below the worst, which is the last of `state`."""

    def run(start: Int, state: Values) -> Values:
        def is_any_better() -> Values:
            vector = code.load(advance(keys, start, integer()), code.vector_of(integer(), _LOOKED_AT))
            better = compare("slt", vector, code.splat(state[-1], _LOOKED_AT))
            return [compare("ne", op("llvm.bitcast", better, to=integer(_LOOKED_AT)), 0)]

        stop, may_skip = (
            length.min(start + _LOOKED_AT),
            op("arith.andi", start > first - 1, start + _LOOKED_AT < length),
        )
        (counts,) = code.choose(may_skip, is_any_better, [mlir.constant(1, integer(1))])
        return code.choose(counts, lambda: code.fold(start, stop, 1, state, offer), state)

    return code.fold(0, length, _LOOKED_AT, state, run)


def _radix_sort(keys: ir.Value, result: ir.Value, length: Int, scratch: ir.Value) -> None:
    """A pass for each digit, from the lowest up, of the keys' distance from the least of them."""
    element, digits = integer(), 1 << _DIGIT_BITS
    places = code.stack_memory(element, digits)

    def extremes(i: Int, ends: Values) -> Values:
        key = Int(code.load_slot(keys, i, element))
        return [key.min(Int(ends[0])).ir, key.max(Int(ends[1])).ir]

    least, most = map(Int, code.fold(0, length, 1, [code.load(keys, element)] * 2, extremes))
    passes = (Int(64 + _DIGIT_BITS - 1) - Int(op("math.ctlz", (most - least).ir))) // _DIGIT_BITS
    is_odd, spare = passes % 2 > 0, advance(scratch, length * 2, element)
    first, second = select(is_odd, spare, result), select(is_odd, result, spare)
    code.repeat(0, length, 1, lambda i: store(i.ir, advance(first, i, element)))

    def one_pass(number: Int, buffers: Values) -> Values:
        (old_keys, old, new), new_keys = buffers, advance(scratch, number % 2 * length, element)

        def take_place(i: Int) -> tuple[ir.Value, Int]:
            key = code.load_slot(old_keys, i, element)
            digit = Int(op("arith.shrui", (Int(key) - least).ir, (number * _DIGIT_BITS).ir)) % digits
            place = Int(code.load_slot(places, digit, element))
            store((place + 1).ir, advance(places, digit, element))
            return key, place

        def start_at(digit: Int, total: Values) -> Values:
            count = code.load_slot(places, digit, element)
            store(total[0], advance(places, digit, element))
            return [code.add(total[0], count)]

        def move(i: Int) -> None:
            key, place = take_place(i)
            store(key, advance(new_keys, place, element))
            store(code.load_slot(old, i, element), advance(new, place, element))

        code.repeat(0, digits, 1, lambda digit: store(Int(0).ir, advance(places, digit, element)))
        code.repeat(0, length, 1, take_place)
        code.fold(0, digits, 1, [Int(0).ir], start_at)
        code.repeat(0, length, 1, move)
        return [new_keys, new, old]

    code.fold(0, passes, 1, [keys, first, second], one_pass)


def _least_few(keys: ir.Value, result: ir.Value, length: Int, needed: Int) -> None:
    """Insertion into a short sorted list, which most keys never enter. It moves a vector of ranks at a time."""
    element, vector = integer(), code.vector_of(integer(), _MOVED)
    best, places = (advance(code.stack_memory(element, _FEW + 2 * _MOVED), _MOVED, element) for _ in range(2))
    for at in (best, places):  # No key goes before the first rank, and LLVM must read nothing that is undefined.
        code.repeat(-_MOVED, needed, _MOVED, partial(_fill_with_least, at))

    def offer(i: Int, worst: Values) -> Values:
        key, size = code.load_slot(keys, i, element), needed.min(i + 1)
        news = {best: code.splat(key, _MOVED), places: code.splat(i.ir, _MOVED)}

        def move(back: Int) -> None:
            first = (size - 1) // _MOVED * _MOVED - back
            olds = {at: [code.load(advance(at, first - k, element), vector) for k in (0, 1)] for at in news}
            ranks = op("arith.addi", code.ramp(_MOVED), code.splat(first.ir, _MOVED))
            gives_way, is_shifted = (compare("slt", news[best], old) for old in olds[best])
            gives_way = op("arith.ori", gives_way, compare("sge", ranks, news[places]))  # Those ranks are still empty.
            for at, (own, before) in olds.items():
                store(select(is_shifted, before, select(gives_way, news[at], own)), advance(at, first, element))

        def insert() -> Values:
            code.repeat(0, size, _MOVED, move)
            return [code.load_slot(best, size - 1, element)]

        return code.choose(op("arith.ori", i < needed, compare("slt", key, worst[0])), insert, worst)

    _offer_each(keys, length * needed.min(1), needed, [Int(0).ir], offer)
    code.repeat(
        0, needed.min(length), 1, lambda k: store(code.load_slot(places, k, element), advance(result, k, element))
    )


def _fill_with_least(memory: ir.Value, first: Int) -> None:
    store(mlir.constant(-(2**63), code.vector_of(integer(), _MOVED)), advance(memory, first, integer()))


def _least_many(keys: ir.Value, result: ir.Value, length: Int, needed: Int, scratch: ir.Value) -> None:
    """Gathers the keys that may be among the least. Each time that there are twice too many, it sorts and drops half."""
    needed = needed.min(length)
    room = (needed * 2).min(length)

    def offer(i: Int, state: Values) -> Values:
        (count, worst), key = state, code.load_slot(keys, i, integer())
        is_last = i > length - 2

        def sort(count: Int) -> Values:
            _merge_sort(keys, result, count, scratch)
            return [needed.ir, code.load_slot(keys, Int(code.load_slot(result, needed - 1, integer())), integer())]

        def take() -> Values:
            store(i.ir, advance(result, Int(count), integer()))
            more = Int(count) + 1
            return code.choose(op("arith.ori", is_last, more > room - 1), partial(sort, more), [more.ir, worst])

        may_count = op("arith.ori", op("arith.ori", i < room, is_last), compare("slt", key, worst))
        return code.choose(may_count, take, state)

    _offer_each(keys, length, room, [Int(0).ir] * 2, offer)


def _merge_sort(keys: ir.Value, result: ir.Value, length: Int, scratch: ir.Value) -> None:
    """Sorts the positions that `result` holds, bottom up, to and fro between there and the scratch memory."""
    element = integer()
    rounds = Int(64) - Int(op("math.ctlz", (length - 1).max(0).ir))
    is_odd = rounds % 2 > 0
    first, second = select(is_odd, scratch, result), select(is_odd, result, scratch)
    with code.when(is_odd):
        code.repeat(0, length, 1, lambda i: store(code.load_slot(result, i, element), advance(scratch, i, element)))

    def merge_round(number: Int, buffers: Values) -> Values:
        source, target = buffers
        run = Int(op("arith.shli", Int(1).ir, number.ir))

        def merge(pair: Int) -> None:
            start = pair * run * 2
            middle, stop = length.min(start + run), length.min(start + run * 2)

            def take(k: Int, cursors: Values) -> Values:
                i, j = map(Int, cursors)
                a, b = (code.load_slot(source, at.min(stop - 1), element) for at in (i, j))
                in_order = compare("sle", *(code.load_slot(keys, Int(at), element) for at in (a, b)))
                from_left = op("arith.andi", i < middle, op("arith.ori", j > stop - 1, in_order))
                store(select(from_left, a, b), advance(target, k, element))
                return [select(from_left, (i + 1).ir, i.ir), select(from_left, j.ir, (j + 1).ir)]

            code.fold(start, stop, 1, [start.ir, middle.ir], take)

        code.repeat(0, (length + run * 2 - 1) // (run * 2), 1, merge)
        return [target, source]

    code.fold(0, rounds, 1, [first, second], merge_round)
