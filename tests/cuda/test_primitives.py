"""Every path of the hand-written CUDA kernels, under the interpreter and against guard pages.

Blocks and thresholds are shrunk, so that small inputs take many blocks and many launches.
The tests that are marked `ptx` run the compiled code, with blocks of the real size, and would see a race.
"""

import functools
import math

import pytest
import torch
from guarded import guard_new_tensors, guarded

import shapescript
from shapescript import compiler
from shapescript.frontend import program
from shapescript.frontend.source import Source
from shapescript.lowering.cuda.primitives import radix, scan, scatter, sort
from shapescript.lowering.linalg.intrinsics import COMPACTION_BLOCK
from shapescript.runtime.cuda import interpreter

SHRUNK = {
    scan: {"STEP": 64, "MOST_STEPS": 2, "PART_BYTES": 256, "LINK": 4, "NARROW_STRIP": 2, "STRIP": 8, "WIDE_STRIP": 16},
    sort: {
        **{"RUN": 32, "PROBES": 4, "BLOCKS_PER_WORKER": 2, "FEW": 4, "SHORT_ROW": 8},
        **{"LARGEST_GROUP": 16, "NARROW_READ": 2, "WIDE_READ": 8, "LONGEST_MERGED": 100, "MOST_MERGED": 300},
    },
    radix: {"TILE": 128},
    scatter: {
        **{"FEW": 16, "FEW_STEP": 4, "FEW_STRIP": 8, "BATCH": 320},
        "THIN_BLOCK": scatter.Block(16, 16, 1, warps=1),
        "NARROW_BLOCK": scatter.Block(8, 8, 4, warps=1),
        "WIDE_BLOCK": scatter.Block(8, 4, 16, warps=1),
    },
}
PROGRAMS = {
    "scan": "fn f[T](x: T[a n b]) -> T[a n b] = cumsum(x, over=n) to T",
    "running": "fn f(x: [a n b]) -> ([a n b], [a n b]) = cumprod(sign(x), over=n), cummax(x, over=n)",
    "totals": "fn f[T](x: T[a n b]) -> (T[a n b], T[a n b]) = cummax(x, over=n), cumsum(x, over=n) to T",
    "wide": "fn f(x: u8[a n b], mask: bool[a n b]) -> (i64[a n b], i64[a n b]) = cumsum(x, over=n), cumsum(mask, over=n)",
    "combining": """
fn f(x: [h w], ids: i64[n], rows: [n w]) -> ([h w], [h w]):
    highest = scatter_max(x, ids, rows)
    x[ids] = rows
    return highest, x""",
    "sort": "fn f[T](x: T[m n], down: bool) -> i64[m n] = sort(x, over=n, descending=down)[1]",
    "topk": "fn f[T](x: T[m n], like: [k]) -> i64[m k] = topk(x, k, over=n)[1]",
    "scatter": "fn f[T](x: T[h w], ids: i64[n], rows: T[n w]) -> T[h w] = scatter_add(x, ids, rows)",
    "compact": "fn f(mask: bool[n]) -> i64[?k] = nonzero(mask)",
}
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]


@functools.cache
def compiled(name, size):
    return shapescript.compile(PROGRAMS[name], f"{name}_{size}", backend="cuda-interpreter").f


def is_primitive(kernel):
    return kernel.plan in ("scan", "sort", "scatter", "count", "positions")


@pytest.fixture
def launches(monkeypatch):
    """The kernel and the blocks of each launch of a primitive."""
    made = []

    def interpret(kernel, arguments, programs, run=interpreter.interpret):
        if is_primitive(kernel):
            made.append((kernel, programs))
        run(kernel, arguments, programs)

    torch.manual_seed(0)
    guard_new_tensors(monkeypatch)
    monkeypatch.setattr(interpreter, "interpret", interpret)
    return made


@pytest.fixture
def shrunk(monkeypatch, launches):
    for module, constants in SHRUNK.items():
        for name, value in constants.items():
            monkeypatch.setattr(module, name, value)
    return lambda name, *arguments: compiled(name, "shrunk")(*arguments)


def whole_numbers(shape, dtype=torch.float32, below=9):
    """Their sums are exact in any order, and they have many ties."""
    return guarded(torch.randint(-below, below, shape).to(dtype))


def extremes(shape, dtype):
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        values = [
            math.nan,
            -math.nan,
            math.inf,
            -math.inf,
            0.0,
            -0.0,
            info.max,
            info.min,
            info.tiny / 2,
            1 + info.eps,
            1,
        ]
    else:
        info = torch.iinfo(dtype)
        values = [info.min, info.min + 1, info.max - 1, info.max, 0, 1]
    return guarded(torch.tensor(values, dtype=dtype)[torch.randint(len(values), shape)])


# The shape, and the launches that it takes.
SCANS = {
    "short rows": [((70, 1, 1), 1), ((45, 3, 1), 1), ((9, 16, 1), 1), ((5, 31, 1), 1), ((3, 32, 1), 1)],
    "whole rows": [((1, 2, 1), 1), ((3, 33, 1), 1), ((1, 128, 1), 1), ((8, 131, 1), 1)],
    "long rows": [((1, 129, 1), 2), ((1, 64 * 9, 1), 2), ((3, 64 * 4 + 1, 1), 2), ((2, 190, 1), 2)],
    "narrow strips": [((1, 33, 3), 1), ((1, 700, 2), 2), ((2, 129, 2), 2)],
    "strips": [((3, 15, 3), 1), ((1, 100, 5), 2), ((2, 17, 33), 1)],
    "wide strips": [((11, 3, 3), 1), ((1, 9, 130), 1)],
    "nothing": [((0, 5, 1), 0), ((5, 0, 1), 0), ((5, 5, 0), 0), ((0, 500, 1), 0), ((0, 500, 2), 0)],
}


@pytest.mark.parametrize("name", SCANS)
def test_scan(name, shrunk, launches):
    for shape, count in SCANS[name]:
        launches.clear()
        x = whole_numbers(shape)
        assert torch.equal(shrunk("scan", x), x.cumsum(1)) and len(launches) == count, shape


@pytest.mark.parametrize("shape", [(20, 5, 1), (2, 70, 1), (1, 330, 1), (1, 300, 2)], ids=str)
def test_running_products_and_maxima(shape, shrunk):
    x = whole_numbers(shape) - 9 - torch.arange(shape[1], 0, -1)[:, None] // 8
    torch.testing.assert_close(shrunk("running", x), (x.sign().cumprod(1), x.cummax(1).values))


@pytest.mark.parametrize("shape", [(20, 5, 1), (2, 70, 1), (1, 170, 1), (1, 100, 2)], ids=str)
def test_integer_sums_keep_all_their_bits(shape, shrunk):
    x = whole_numbers(shape, torch.int64, 2**62)
    assert torch.equal(shrunk("scan", x), x.cumsum(1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int32, torch.int8, torch.uint8], ids=str)
def test_narrow_dtypes_are_totalled_in_wide_ones(dtype, shrunk):
    for shape in [(20, 5, 1), (2, 71, 1), (2, 171, 1), (1, 100, 2)]:
        x = guarded(torch.randint(-120, -9, shape).to(dtype))
        maxima, sums = shrunk("totals", x)
        assert torch.equal(maxima, x.cummax(1).values), shape
        assert torch.equal(sums, x.long().cumsum(1).to(dtype)), shape


def test_bytes_and_bools_are_counted_without_a_sign(shrunk):
    x = guarded(torch.randint(256, (2, 171, 1), dtype=torch.uint8))
    torch.testing.assert_close(shrunk("wide", x, x > 99), (x.cumsum(1), (x > 99).cumsum(1)))


@pytest.mark.parametrize("shape", [(20, 5, 1), (3, 70, 1), (2, 130, 1), (1, 100, 2)])
def test_a_value_that_is_not_finite_spoils_only_what_follows_it(shape, shrunk):
    x = whole_numbers(shape, torch.float64)
    x[0, shape[1] // 3, 0], x[0, -2, 0], x[-1, 2, -1] = math.inf, -math.inf, math.nan
    torch.testing.assert_close(shrunk("scan", x), x.cumsum(1), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(1, 128, 1), (1, 640, 1), (1, 320, 2)])
def test_small_terms_are_not_lost_after_a_large_total(shape, shrunk):
    x = torch.full(shape, 2.0**-7)
    x[:, :64], x[:, 0] = 0, 2.0**24  # An f32 total would round each later step's sum away.
    assert torch.equal(shrunk("scan", x)[:, -1], x.double().sum(1).float())


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_sort_orders_extreme_values_of_every_dtype(dtype, shrunk):
    x = extremes((1, 31), dtype)
    for down in (False, True):
        assert torch.equal(shrunk("sort", x, down), x.argsort(dim=1, descending=down, stable=True))


@pytest.mark.parametrize(
    ("shape", "count"),
    [
        *(((0, 5), 0), ((0, 50), 0), ((5, 0), 0), ((40, 1), 1), ((19, 3), 1), ((3, 16), 1), ((2, 17), 1), ((1, 32), 1)),
        *(((3, 33), 2), ((1, 64), 2), ((2, 97), 3), ((1, 260), 5)),
    ],
    ids=str,
)
def test_sort(shape, count, shrunk, launches):
    x = whole_numbers(shape, below=40)
    assert torch.equal(shrunk("sort", x, False), x.argsort(dim=1, stable=True)) and len(launches) == count


def test_radix_sort(shrunk, launches):
    x = extremes((2, 151), torch.int32)
    x[:, ::2] = torch.randint(-(2**31), 2**31, [40])[torch.randint(40, x[:, ::2].shape)]
    assert torch.equal(shrunk("sort", x, False), x.argsort(dim=1, stable=True)) and len(launches) == 4 * 3


@pytest.mark.parametrize("slope", [-1, 0, 1])
def test_sort_of_runs_that_do_not_interleave(slope, shrunk):
    x = guarded(torch.arange(100)[None] * slope << 40)
    assert torch.equal(shrunk("sort", x, False), x.argsort(dim=1, stable=True))


@pytest.mark.parametrize(
    ("shape", "k"),
    [
        *(((2, 70), 0), ((2, 20), 3), ((9, 20), 2), ((2, 70), 1), ((2, 131), 3), ((1, 530), 5), ((1, 300), 11)),
        *(((1, 150), 40), ((2, 70), 20), ((1, 70), 70)),
    ],
    ids=str,
)
def test_topk(shape, k, shrunk):
    x = whole_numbers(shape, below=shape[1] // 4)
    x[0, -1] = math.nan  # so that the ragged last group is chosen
    assert torch.equal(shrunk("topk", x, torch.empty(k)), x.argsort(dim=1, descending=True, stable=True)[:, :k])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_topk_tells_the_least_value_from_padding(dtype, shrunk):
    x = guarded(torch.full((1, 203), torch.iinfo(dtype).min, dtype=dtype))
    x[0, -2] += 1
    assert shrunk("topk", x, torch.empty(4)).tolist() == [[201, 0, 1, 2]]


def test_only_a_gpu_limits_the_length_of_a_sort():
    text, x = "fn f(x: [m n]) -> [m n] = sort(x, over=n)[0]", torch.empty(0, 2**31)
    assert shapescript.compile(text).f(x).shape == x.shape
    with pytest.raises(shapescript.ShapeError, match=r"^model.ss:1:27: .* up to 2147483647 elements, not 2147483648"):
        shapescript.compile(text, backend="cuda-interpreter").f(x)


@pytest.mark.parametrize(
    ("height", "count", "width"),
    [
        *((5, 0, 3), (5, 20, 0), (1, 1, 1), (3, 16, 9), (40, 17, 1), (2, 70, 1), (1, 65, 3), (9, 33, 4), (3, 70, 17)),
        *((100, 32, 16), (330, 330, 1)),
    ],
)
def test_scatter(height, count, width, shrunk):
    x, rows, ids = (
        whole_numbers((height, width)),
        whole_numbers((count, width)),
        guarded(torch.randint(height, [count])),
    )
    assert torch.equal(shrunk("scatter", x, ids, rows), x.index_add(0, ids, rows))


@pytest.mark.parametrize(("height", "count", "width"), [(3, 16, 9), (2, 70, 1), (3, 70, 17)])
def test_scatter_by_maximum_and_by_replacing(height, count, width, shrunk):
    x, rows, ids = -torch.rand(height, width), -torch.rand(count, width), torch.randint(height, [count])
    highest, last = x.clone(), x.clone()
    for i, row in zip(ids, rows, strict=True):
        highest[i], last[i] = highest[i].maximum(row), row
    torch.testing.assert_close(shrunk("combining", x, ids, rows), (highest, last), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64, torch.uint8], ids=str)
@pytest.mark.parametrize("count", [7, 20])
def test_scatter_in_other_dtypes(dtype, count, shrunk):
    x, rows, ids = whole_numbers((3, 5), dtype), whole_numbers((count, 5), dtype), torch.randint(3, [count])
    assert torch.equal(shrunk("scatter", x, ids, rows), x.index_add(0, ids, rows))


@pytest.mark.parametrize("count", [12, 40])
def test_scatter_keeps_a_nan_to_its_own_row(count, shrunk):
    x, rows, ids = whole_numbers((4, 5)), whole_numbers((count, 5)), torch.arange(count) % 4
    rows[5, 0], rows[6, 1] = math.nan, math.inf
    torch.testing.assert_close(shrunk("scatter", x, ids, rows), x.index_add(0, ids, rows), equal_nan=True)


@pytest.mark.parametrize("count", [12, 40])
def test_scatter_leaves_out_ids_that_are_out_of_range(count, shrunk, monkeypatch):
    """On a GPU the check that they fail does not stop the kernels."""
    monkeypatch.setattr(interpreter.Interpreter, "settle", lambda self: self.status.fill(0))
    x, rows, ids = whole_numbers((4, 5)), whole_numbers((count, 5)), torch.randint(4, [count])
    ids[1:12:2] = torch.tensor([4, -5, 2**32 + 1, -(2**32) - 3, 2**63 - 1, -(2**63)])
    inside = (ids >= 0) & (ids < 4)
    assert torch.equal(shrunk("scatter", x, ids, rows), x.index_add(0, ids[inside], rows[inside]))


@pytest.mark.parametrize(
    ("text", "kernels"),
    [
        ("(x: [n m]) -> [n m] = cumsum(x, over=m)", 4),
        ("(x: [n m=100]) -> [n 100] = cumsum(x, over=m)", 2),
        ("(x: [n m=100]) -> i64[n 100] = sort(x, over=m)[1]", 1),
        ("(x: [50257]) -> i64[50] = topk(x, 50)[1]", 2),
        ("(x: [h 768], ids: i64[8192], rows: [8192 768]) -> [h 768] = scatter_add(x, ids, rows)", 3),
    ],
)
def test_known_sizes_leave_out_kernels(text, kernels):
    function = program.check(Source("f.ss", f"fn f{text}")).main.functions["f"]
    code, _ = compiler.compile_function(function, (), "cuda", [next(iter(compiler.target.family()))])
    assert sum(is_primitive(kernel.triton) for kernel in code.kernels) == kernels


@pytest.mark.ptx
def test_compaction(launches):
    for length in (0, 1, COMPACTION_BLOCK, 3 * COMPACTION_BLOCK + 16, 2 * COMPACTION_BLOCK + 1):
        mask = guarded(torch.rand(length) < 0.5)
        mask[COMPACTION_BLOCK : 2 * COMPACTION_BLOCK] = False
        assert torch.equal(compiled("compact", "full")(mask), mask.nonzero()[:, 0])


@pytest.mark.ptx
def test_compiled_scans(launches):
    for shape in [(300, 7, 1), (4, 2051, 1), (2, 17_002, 1), (1, 5000, 3), (1, 600, 33), (90, 5, 3)]:
        x = whole_numbers(shape)
        assert torch.equal(compiled("scan", "full")(x), x.cumsum(1)), shape
    assert len({kernel for kernel, _ in launches}) == 7


@pytest.mark.ptx
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)
def test_compiled_scans_of_narrow_rows_that_start_off_a_vector(dtype, launches):
    x = whole_numbers((2, 17_004, 1), dtype)
    assert torch.equal(compiled("scan", "full")(x), x.long().cumsum(1).to(dtype))


@pytest.mark.ptx
@pytest.mark.long
def test_compiled_sorts(launches, monkeypatch):
    monkeypatch.setattr(sort, "LONGEST_MERGED", radix.TILE)
    monkeypatch.setattr(sort, "MOST_MERGED", radix.TILE)
    for shape, k in [((10, 77), 77), ((1, 2100), 2100), ((1, 4100), 4100), ((1, 2100), 5)]:
        x = guarded(torch.randn(shape).round(decimals=2))
        want = x.argsort(dim=1, descending=True, stable=True)[:, :k]
        assert torch.equal(compiled("topk", "full")(x, torch.empty(k)), want), shape
    assert len({kernel for kernel, _ in launches}) == 6


@pytest.mark.ptx
def test_compiled_scatters(launches):
    for count, width in [(9, 130), (1100, 1), (513, 5), (513, 33)]:
        x, rows, ids = whole_numbers((7, width)), whole_numbers((count, width)), torch.randint(7, [count])
        assert torch.equal(compiled("scatter", "full")(x, ids, rows), x.index_add(0, ids, rows)), width
    assert len({kernel for kernel, _ in launches}) == 5
