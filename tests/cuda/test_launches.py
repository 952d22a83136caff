"""`shapescript launches`, and through it that each kind of kernel fills an H100."""

import json
from pathlib import Path

import pytest

from shapescript import commands

ROOT = Path(__file__).parents[2]
MULTIPROCESSORS = 132
KINDS, TRAINING = (ROOT / f"bench/gpu/{name}.ss" for name in ("kinds", "training"))
CHAINS = ROOT / "bench/programs/chains.ss"


@pytest.fixture
def run(capsys, tmp_path):
    def run(source, *words):
        if isinstance(source, str):
            (tmp_path / "f.ss").write_text(source)
        status = commands.shapescript(
            ["launches", str(tmp_path / "f.ss" if isinstance(source, str) else source), *words]
        )
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def launches(run):
    def launches(source, words):
        status, out, err = run(source, *words.split(), "--format", "json")
        assert status == 0, err
        return json.loads(out)

    return launches


def widest(found):
    return max(launch["blocks"] for launch in found)


def test_a_launch_has_its_lines_and_resources(launches):
    (launch,) = launches("\nfn f(x: [n]) -> [n] = x + 1", "f n=1099511627776")  # No memory is needed either.
    assert (launch["lines"], launch["blocks"], launch["allocated_bytes"]) == (["f.ss:2"], 2**30, 2**42)
    assert launch["threads"] == 128 and 0 < launch["registers"] <= 255 and launch["shared_bytes"] == 0


def test_a_loop_shares_a_row_of_the_table(run):
    status, out, _ = run(
        "fn f(x: [8], k: size) -> [8]:\n    for t in k:\n        x = x - mean(x)\n    return x", "f", "k=1000"
    )
    assert status == 0 and out.startswith("f on sm_90 with 132 multiprocessors: 1,002 launches")
    assert [line.split()[0] for line in out.splitlines()[1:] if line.endswith("f.ss:3")] == ["1,000"]


def test_a_recurrence_takes_all_its_steps_in_one_launch(run):
    source = "fn f(mut x: [b n]):\n    for t in range(1, n):\n        x[:, t] += tanh(x[:, t - 1])"
    status, out, _ = run(source, "f", "b=16384", "n=500", "--format", "json")
    assert status == 0 and [(launch["plan"], launch["blocks"]) for launch in json.loads(out)] == [("recurrence", 256)]


def test_a_loop_that_is_too_long_to_list(run):
    source = "fn f(x: [8], k: size) -> [8]:\n    for t in k:\n        x = x - mean(x)\n    return x"
    status, out, err = run(source, "f", f"k={10**12}")
    assert (status, out) == (2, "") and "more than 100,000 launches" in err


def test_values_that_only_a_real_run_has_are_guessed_aloud(run):
    source = 'extern fn g(x: [n]) -> [?j] = "no.such"\nfn f(x: [n]) -> [?k] = g(x[x > 0]) + 1'
    status, out, err = run(source, "f", "n=100")
    assert status == 0 and "f.ss:2" in out and "waits for 2 values" in err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("g n=1", "no function `g`"),
        ("f", "n=256"),
        ("f n=0", "`argmax` over an empty axis"),
        ("f n=1 --grad", "no gradient"),
        (f"f n={2**64}", "these sizes"),
    ],
)
def test_a_call_that_cannot_be_made(run, words, message):
    status, out, err = run("fn f(x: [n]) -> i64[] = argmax(x)", *words.split())
    assert (status, out) == (2, "") and message in err


@pytest.mark.parametrize(("given", "total"), [("f32", "f32"), ("bf16", "bf16"), ("bool", "i64")])
def test_a_long_scan(launches, given, total):
    found = launches(f"fn f(x: {given}[n]) -> {total}[n] = cumsum(x)", f"f n={2**24}")
    assert len(found) == 2 and widest(found) >= MULTIPROCESSORS


@pytest.mark.parametrize("function", ["chances", "winner"])
def test_each_pass_over_a_long_row(launches, function):
    assert min(launch["blocks"] for launch in launches(KINDS, f"{function} b=1 n={2**22}")) >= MULTIPROCESSORS
    assert len(launches(KINDS, f"{function} b=4096 n=1024")) == 1


def test_the_statistics_of_a_few_long_columns(launches):
    found = launches("fn f(x: [n d]) -> [n d] = layer_norm(x, over=n)", "f n=50000 d=200")
    assert min(launch["blocks"] for launch in found) >= MULTIPROCESSORS


def test_a_long_row_is_sorted_by_many_blocks_and_topk_sorts_little_of_it(launches):
    whole, best = (
        [x for x in launches(KINDS, f"{f} b=1 n={2**22}") if x["plan"] == "sort"] for f in ("ordered", "best")
    )
    assert min(widest(whole), widest(best)) >= MULTIPROCESSORS
    assert sum(x["blocks"] for x in best) < sum(x["blocks"] for x in whole) / 4
    assert sum(x["blocks"] >= MULTIPROCESSORS for x in best) == 1


def test_a_comprehension_with_a_check(launches):
    assert len(launches(KINDS, "rotated n=4096")) == len(launches(KINDS, "picked v=10 n=4096")) == 1


def test_a_stencil_that_wraps_around_both_axes(launches):
    source = "fn f(x: [n m]) -> [n m] = [x[(i + 1) % n, j] - x[i, (j + m - 1) % m] for i in n, j in m]"
    assert len(launches(source, "f n=1000 m=1000")) == 1


def test_value_checks_are_part_of_the_kernel_that_reads_the_value(launches):
    source = """fn f(x: [m 16], w: [16 32], table: [v 32], ids: i32[m]) -> [m 32]:
    y = x as Unit[m 16]
    return table[ids] + y @ w"""
    (launch,) = launches(source, "f m=4096 v=10")
    assert "with a check" in launch["plan"]


def test_a_check_is_not_left_to_a_kernel_of_one_block(launches):
    check, kernel = launches("fn f(x: [n 4]) -> [4] = (x as Unit[n 4])[0] * 2", f"f n={2**22}")
    assert check["blocks"] >= MULTIPROCESSORS and kernel["blocks"] == 1


@pytest.mark.parametrize("rows", [50257, 100])
def test_the_gradient_of_a_lookup(launches, rows):
    found = launches(TRAINING, f"lookup v={rows} d=768 k=8192 --grad")
    assert widest([x for x in found if x["plan"] == "scatter"]) >= MULTIPROCESSORS


@pytest.mark.parametrize("weight", ["k n", "n k"])
def test_aligned_operands_keep_their_loads_beside_an_odd_width(launches, weight):
    source = f"fn f(x: bf16[m k], w: bf16[{weight}]) -> bf16[m n] = einsum(x, w: m k, {weight} -> m n)"
    (launch,) = launches(source, "f m=1024 k=768 n=50257")
    assert {"asynchronous loads", "TMA"} & set(launch["uses"]) and "general" not in launch["plan"]


@pytest.mark.parametrize(
    ("sizes", "plan"), [("m=1 k=3072 n=768", "matrix-vector"), ("m=64 k=65536 n=64", "split sums")]
)
def test_a_product_with_few_tiles(launches, sizes, plan):
    (launch,) = launches(CHAINS, f"gemm {sizes}")
    assert plan in launch["plan"] and launch["blocks"] >= MULTIPROCESSORS


def test_a_long_sum_into_one_large_tile(launches):
    (launch,) = launches(
        "fn f(x: bf16[n 64], y: bf16[n 64]) -> bf16[64 64] = einsum(x, y: n i, n j -> i j)", "f n=1000000"
    )
    assert launch["blocks"] >= MULTIPROCESSORS


@pytest.mark.parametrize(
    ("heads", "sizes"), [("h", "h=12 n=1 m=32768"), ("h", "h=12 n=8 m=32768"), ("", "n=8 m=1000000")]
)
def test_attention_with_few_queries_and_many_keys(launches, heads, sizes):
    source = """fn f(q: bf16[{0} n 64], k: bf16[{0} m 64], v: bf16[{0} m 64]) -> bf16[{0} n 64]:
    return softmax(einsum(q, k: {0} n d, {0} m d -> {0} n m), over=m) @ v"""
    (launch,) = launches(source.format(heads), f"f {sizes}")
    assert launch["blocks"] >= MULTIPROCESSORS


@pytest.mark.parametrize("width", [32000, 50257])
def test_a_few_hundred_long_rows(launches, width):
    (launch,) = launches(KINDS, f"chances b=200 n={width}")
    assert launch["blocks"] >= MULTIPROCESSORS


def test_a_chain_of_convolutions_with_large_weights(launches):
    source = """fn f(x: [b 512 h w], k: [512 512 3 3], up: [2048 512 1 1]) -> [b 2048 h w]:
    return conv(x, k, over=(h, w), padding=1) |> relu |> conv(up, over=(h, w))"""
    products = [x for x in launches(source, "f b=64 h=7 w=7") if "products" in x["plan"]]
    assert len(products) == 2 and min(x["blocks"] for x in products) >= MULTIPROCESSORS


def test_one_token_of_a_decoder(launches):
    assert len(launches(ROOT / "examples/pretrained/gpt2.ss", "advance b=1 n=1 room=1024 start=100")) <= 80


def test_training_attention_takes_linear_memory(launches):
    short, long = (
        max(x["allocated_bytes"] for x in launches(TRAINING, f"attend b=2 H=12 n={n} --grad")) for n in (2048, 4096)
    )
    assert short < 64 << 20 and long == 2 * short


def test_a_large_product_uses_tma_where_there_is_one(launches):
    for architecture in ("sm_90", "sm_80"):
        (launch,) = launches(KINDS, f"half_product m=8192 k=8192 n=8192 --arch {architecture}")
        assert ("TMA" in launch["uses"]) == (architecture == "sm_90") and "tensor cores" in launch["uses"]


@pytest.mark.parametrize(
    ("schedule", "function", "words", "blocks"),
    [
        ("m=16, n=128", "f(a: bf16[m k], b: bf16[k n]) -> bf16[m n] = a @ b", "m=4096 k=64 n=4096", 256 * 32),
        ("n=300", "f(x: [n]) -> [n] = x + 1", "n=4096", 8),
        ("m=8", "f(x: [m d]) -> [m d] = softmax(x, over=d)", "m=4096 d=64", 512),
    ],
)
def test_a_schedule_sets_the_tiles(launches, schedule, function, words, blocks):
    (launch,) = launches(f"@schedule(tile=({schedule}))\nfn {function}", f"f {words}")
    assert launch["blocks"] == blocks
