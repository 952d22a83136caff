"""The CPU kernels that linalg cannot express. `kernels.Primitive` lists their arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.dialect.scalars import compare, op
from shapescript.dialect.sizes import ZERO, Size, cdiv
from shapescript.lowering.cpu.sorting import SCRATCH_BYTES, sort_row
from shapescript.lowering.kernel.primitives import Primitive
from shapescript.lowering.linalg.intrinsics import COMPACTION_BLOCK
from shapescript.lowering.native import code
from shapescript.lowering.native.code import Int, Values, advance, integer, load, store
from shapescript.lowering.native.lanes import extreme, memory_type

_STRIP = 64  # the columns in one tile of a `scan` or a `scatter`
_MASK_LANES = 64
_RUN = 8  # A scan along a row sums this many elements among themselves, and then adds what came before.


def _unpack(arguments: ir.Value, buffers: int, sizes: int) -> tuple[list[ir.Value], list[Int]]:
    return (
        [code.load_slot(arguments, i, code.pointer()) for i in range(buffers)],
        [Int(code.load_slot(arguments, buffers + i, integer())) for i in range(sizes)],
    )


def _combine(function: str, earlier: ir.Value, later: ir.Value) -> ir.Value:
    is_float = isinstance(code.element_of(later), ir.FloatType)
    if function == "max":
        return extreme("max", earlier, later) if is_float else op("arith.maxsi", earlier, later)
    return later if function == "replace" else op(f"arith.{function}{'f' if is_float else 'i'}", earlier, later)


def _scan(primitive: Primitive, arguments: ir.Value, tile: Int, scratch: ir.Value) -> None:
    element, combine = primitive.element, partial(_combine, primitive.function)
    (source, result), (_, length, inner) = _unpack(arguments, 2, 3)
    strips = (inner + (_STRIP - 1)) // _STRIP
    wide = ir.F64Type.get() if isinstance(element, ir.FloatType) else element  # A long f32 sum would drift.

    def running(place: Int, lanes: int, mask: ir.Value | None, summing: Callable[[ir.Value], ir.Value]) -> ir.Value:
        narrow = code.vector_of(element, lanes)

        def turned(x: ir.Value) -> ir.Value:
            return code.shuffle(x, x, range(lanes)[::-1]) if primitive.is_reversed and lanes == _RUN else x

        mask = None if mask is None else turned(mask)
        value = turned(load(advance(source, place, element), narrow, mask))
        total = summing(value if wide == element else op("arith.extf", value, to=code.vector_of(wide, lanes)))
        rounded = total if wide == element else op("arith.truncf", total, to=narrow)
        store(turned(rounded), advance(result, place, element), mask)
        return total

    def start(i: Int, count: int) -> Int:
        """Where `count` steps from step `i` on lie."""
        return length - i - count if primitive.is_reversed else i

    first = tile % strips.max(1) * _STRIP
    live = (inner - first).min(_STRIP)

    def down_columns(is_full: bool) -> None:
        mask = None if is_full else code.first_lanes(live, _STRIP)

        def step(i: Int, totals: Values) -> Values:
            return [
                running(
                    (tile // strips * length + start(i, 1)) * inner + first, _STRIP, mask, partial(combine, totals[0])
                )
            ]

        code.fold(0, length, 1, [mlir.constant(primitive.identity, code.vector_of(wide, _STRIP))], step)

    def along_row() -> None:
        # Shifting in +0 would become `vexpandpd`, which on some CPUs waits for its own last result.
        zero, nothing = (mlir.constant(primitive.identity or z, code.vector_of(wide, _RUN)) for z in (0.0, -0.0))
        whole = length - length % _RUN

        def step(i: Int, before: Values, mask: ir.Value | None = None) -> Values:
            def summing(x: ir.Value) -> ir.Value:
                for shift in (1 << k for k in range(_RUN.bit_length() - 1)):
                    x = combine(x, code.shuffle(nothing, x, range(_RUN - shift, 2 * _RUN - shift)))
                return combine(x, before[0])

            total = running(tile * length + start(i, _RUN), _RUN, mask, summing)
            return [code.shuffle(total, total, [_RUN - 1] * _RUN)]

        before = code.fold(0, whole, _RUN, [zero], step)
        with code.when(whole < length):
            step(whole, before, code.first_lanes(length - whole, _RUN))

    def any_columns() -> None:
        code.either(live < _STRIP, partial(down_columns, False), partial(down_columns, True))

    code.either(inner > 1, any_columns, along_row)


def _scatter(primitive: Primitive, arguments: ir.Value, tile: Int, scratch: ir.Value) -> None:
    element, combine = memory_type(primitive.element), partial(_combine, primitive.function)
    (target, ids, rows), (height, count, width) = _unpack(arguments, 3, 3)
    first = tile * _STRIP

    live = (width - first).min(_STRIP)

    def rows_of(columns: Int) -> None:
        def add(at: Int, k: Int, lanes: int | None, j: Int) -> None:
            place, source = (advance(x, i * width + first + j, element) for x, i in ((target, at), (rows, k)))
            store(combine(*(load(x, code.vector_of(element, lanes)) for x in (place, source))), place)

        def row(k: Int) -> None:
            at, done = Int(code.load_slot(ids, k, integer())), Int(0)
            with code.when(compare("ult", at.ir, height.ir)):
                for lanes in (16, 4, None):
                    stop = columns - columns % (lanes or 1)
                    code.repeat(done, stop, lanes or 1, partial(add, at, k, lanes))
                    done = stop

        code.repeat(0, count, 1, row)

    code.either(live > 1, partial(rows_of, live), partial(rows_of, Int(1)))


def _sort(primitive: Primitive, arguments: ir.Value, tile: Int, scratch: ir.Value) -> None:
    element = primitive.element
    (keys, result), (_, length, needed) = _unpack(arguments, 2, 3)
    keys, result = (advance(address, tile * length, element) for address in (keys, result))
    sort_row(keys, result, length, needed, scratch)


def _fold_words(mask: ir.Value, length: Int, block: Int, total: Int, body: Callable[[Int, ir.Value, Int], None]) -> Int:
    """Reads a block of a mask as words of bits. `body` gets each word's position, the word, and the hits before it."""
    start = block * COMPACTION_BLOCK
    stop = length.min(start + COMPACTION_BLOCK)
    whole = stop - (stop - start) % _MASK_LANES

    def word(at: Int, totals: Values, live: ir.Value | None = None) -> Values:
        flags = compare("ne", load(advance(mask, at, integer(8)), code.vector_of(integer(8), _MASK_LANES), live), 0)
        bits = op("llvm.bitcast", flags, to=integer())
        body(at, bits, Int(totals[0]))
        return [code.add(totals[0], op("math.ctpop", bits))]

    totals = code.fold(start, whole, _MASK_LANES, [total.ir], word)
    return Int(
        code.choose(whole < stop, lambda: word(whole, totals, code.first_lanes(stop - whole, _MASK_LANES)), totals)[0]
    )


def _count(primitive: Primitive, arguments: ir.Value, tile: Int, scratch: ir.Value) -> None:
    element = primitive.element
    (mask, counts), (length,) = _unpack(arguments, 2, 1)
    hits = code.choose(tile > 0, lambda: [_fold_words(mask, length, tile - 1, Int(0), lambda *_: None).ir], [Int(0).ir])
    store(hits[0], advance(counts, tile, element))


def _positions(primitive: Primitive, arguments: ir.Value, tile: Int, scratch: ir.Value) -> None:
    element = primitive.element
    (mask, starts, result), (length,) = _unpack(arguments, 3, 1)
    start, stop = (Int(code.load_slot(starts, tile + i, element)) for i in (0, 1))

    def write(at: Int, bits: ir.Value, first: Int) -> None:
        def hit(k: Int, rest: Values) -> Values:
            store((at + Int(op("math.cttz", rest[0]))).ir, advance(result, k, element))
            return [op("arith.andi", rest[0], (Int(rest[0]) - 1).ir)]

        code.fold(first, stop.min(first + Int(op("math.ctpop", bits))), 1, [bits], hit)

    _fold_words(mask, length, tile, start, write)


_PRIMITIVES = {"scan": _scan, "scatter": _scatter, "sort": _sort, "count": _count, "positions": _positions}


def share_out(primitive: Primitive, extents: Sequence[Size]) -> tuple[Size, Size, Size]:
    """A primitive's tiles, the scratch bytes that a worker needs, and the work."""
    match primitive.name, *extents:
        case "scan", Size() as outer, Size() as length, Size() as inner:
            return outer * cdiv(inner, _STRIP), ZERO, outer * length * inner * 32
        case "sort", Size() as rows, Size() as length, _:
            return rows, length * SCRATCH_BYTES, rows * length * 256
        case "scatter", _, Size() as count, Size() as width:
            return cdiv(width, _STRIP), ZERO, count * width * 16
    (length,) = extents
    blocks = cdiv(length, COMPACTION_BLOCK)
    return (blocks + 1, ZERO, length) if primitive.name == "count" else (blocks, ZERO, length * 4)


def emit_primitive(primitive: Primitive, arguments: ir.Value, tile: Int, scratch: ir.Value) -> None:
    _PRIMITIVES[primitive.name](primitive, arguments, tile, scratch)
