"""Programs that should fuse: how many kernels each makes, and its values at awkward sizes on every kind of code."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from guarded import guarded

import shapescript
from shapescript import compiler, modules
from shapescript.frontend import program
from shapescript.frontend.source import Source
from shapescript.lowering.native import target
from shapescript.runtime.call.entries import supported_cpus


def attention(q, k, v):
    allowed = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril(k.shape[-2] - q.shape[-2])
    return (q @ k.mT).masked_fill(~allowed, -math.inf).softmax(-1) @ v


def pair_sum(r, q):
    return torch.where((r[:, None] - r[None, :]).abs() < 0.5, q[:, None] * q[None, :], 0).sum()


# The number of kernels, the function, its twin, and the shapes of the arguments of each call.
PROGRAMS = {
    "chain": (
        1,
        "(x: [m d], up: [d h], down: [h d]) -> [m d] = x + gelu(layer_norm(x, over=d) @ up) @ down",
        lambda x, up, down: x + F.gelu(F.layer_norm(x, x.shape[1:]) @ up) @ down,
        [[(37, 19), (19, 67), (67, 19)], [(3, 259), (259, 521), (521, 259)], [(301, 259), (259, 521), (521, 259)]],
    ),
    "transposed product": (
        1,
        "(x: [m k], w: [n k], bias: [n]) -> [m n] = relu(einsum(x, w: m k, n k -> m n) + bias)",
        lambda x, w, bias: F.linear(x, w, bias).relu(),
        [
            [(1, 33), (7, 33), (7,)],
            [(2, 0), (3, 0), (3,)],
            [(4, 16501), (19, 16501), (19,)],
            [(29, 37), (83, 37), (83,)],
            [(283, 531), (599, 531), (599,)],
        ],
    ),
    "transposed left operand": (
        1,
        "(x: [70 m], w: [70 n]) -> [m n] = einsum(x, w: k m, k n -> m n)",
        lambda x, w: x.T @ w,
        [[(70, m), (70, n)] for m, n in ((3, 5), (131, 95), (137, 19), (1201, 70))],
    ),
    "few rows, large weight": (
        1,
        "(x: [m k], w: [k n]) -> [m n] = x @ w",
        torch.mm,
        [[(1, 1), (1, 1)], [(3, 517), (517, 531)]],
    ),
    "transposed left": (
        1,
        "(x: [k m], y: [k n]) -> [m n] = einsum(x, y: k m, k n -> m n)",
        lambda x, y: x.T @ y,
        [[(5, 7), (5, 3)], [(300, 149), (300, 83)], [(3, 145), (3, 16)]],
    ),
    "weight that is widened and split": (
        1,
        "(x: [m 3 5], w: bf16[n 15]) -> [m n] = einsum(rearrange(x, m a c -> m (a c)), w to f32: m k, n k -> m n)",
        lambda x, w: x.flatten(1) @ w.bfloat16().double().T,
        [[(1, 3, 5), (7, 15)], [(9, 3, 5), (83, 15)]],
    ),
    "long sum of products": (
        2,
        "(x: [n 5], y: [n 19]) -> [5 19] = einsum(x, y: n i, n j -> i j)",
        lambda x, y: x.T @ y,
        [[(0, 5), (0, 19)], [(701, 5), (701, 19)], [(70001, 5), (70001, 19)]],
    ),
    "causal attention": (
        1,
        """(q: [b n 8], k: [b m 8], v: [b m 8]) -> [b n 8]:
    scores = einsum(q, k: b n d, b m d -> b n m) |> masked_fill(!causal[n m], -inf)
    return softmax(scores, over=m) @ v""",
        attention,
        [[(2, n, 8), (2, m, 8), (2, m, 8)] for n, m in ((1, 1), (70, 70), (100, 20), (3, 0), (5, 130), (400, 400))],
    ),
    "compaction that is only summed": (
        2,
        "(r: [n], q: [n]) -> []:\n    i, j = nonzero(abs(r[:, None] - r[None, :]) < 0.5)\n    return sum(q[i] * q[j])",
        pair_sum,
        [[(0,), (0,)], [(37,), (37,)], [(701,), (701,)]],
    ),
    "column statistics": (
        2,
        "(x: [n d]) -> [d] = mean(x, over=n)",
        lambda x: x.mean(0),
        [[(3, 5)], [(300, 67)], [(211, 4099)]],
    ),
    "transpose": (
        1,
        "(a: [n m], c: [m n]) -> [n m] = a + rearrange(c, m n -> n m)",
        lambda a, c: a + c.T,
        [[(1, 2), (2, 1)], [(37, 19), (19, 37)], [(130, 531), (531, 130)]],
    ),
    "pooling": (
        1,
        "(x: [c 2*h 2*w]) -> [c h w] = reduce(x, c (h 2) (w 2) -> c h w, max)",
        lambda x: F.max_pool2d(x, 2),
        [[(3, 6, 38)]],
    ),
    "convolution": (
        1,
        "(x: [c (h + 2) (w + 2)], f: [o c 3 3]) -> [o h w] = [sum(x[:, i : i + 3, j : j + 3] * f[k]) for k in o, i in h, j in w]",
        F.conv2d,
        [[(2, 4, 5), (3, 2, 3, 3)], [(7, 23, 85), (11, 7, 3, 3)]],
    ),
    "product by comprehension": (
        1,
        "(a: [m k], b: [k n]) -> [m n] = [sum(a[i, :] * b[:, j]) for i in m, j in n]",
        torch.mm,
        [[(0, 3), (3, 2)], [(13, 7), (7, 37)]],
    ),
    "running total": (
        1,
        "(x: [n m]) -> [n m] = cumsum(x, over=m)",
        lambda x: x.cumsum(1),
        [[(3, 0)], [(2, 7)], [(3, 67)]],
    ),
    "least few": (3, "(x: [n m]) -> [n 3] = topk(x, 3, over=m)[0]", lambda x: x.topk(3).values, [[(2, 3)], [(3, 300)]]),
    "joined": (
        2,
        "(x: [n a], y: [n b]) -> [n (a + b + 1)] = concat(x, y, over=a) |> pad(1, 0, over=a + b) |> exp",
        lambda x, y: F.pad(torch.cat([x, y], 1), (1, 0)).exp(),
        [[(2, 0), (2, 3)], [(3, 37), (3, 19)]],
    ),
}


def stage_of(text, stage="kernels", device="cpu"):
    function = program.check(Source("f.ss", text)).main.functions["f"]
    return compiler.show_stage(stage, [(function, (), None)], device, "x86-64-v4", "")


def check_values(function, twin, calls):
    torch.manual_seed(0)
    for shapes in calls:
        arguments = [torch.randn(shape) / 4 for shape in shapes]
        want = twin(*(x.double() for x in arguments)).float()
        for at_end in (True, False):
            got = function(*(guarded(x, at_end) for x in arguments))
            scale = float(want.nan_to_num().abs().max()) if want.numel() else 1
            torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-5 * scale, equal_nan=True)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_number_of_kernels(name, device):
    kernels, text, _, _ = PROGRAMS[name]
    if device == "cuda" and name in ("compaction that is only summed", "column statistics", "long sum of products"):
        kernels = 1  # A GPU combines partial results in the kernel that makes them.
    if (device, name) == ("cpu", "convolution"):
        kernels = 3  # The weights are packed for one of two algorithms, and the result of either is then transposed.
    assert stage_of(f"fn f{text}", device=device).startswith(f"f: {kernels} kernel")


@pytest.mark.parametrize("cpu", supported_cpus())
@pytest.mark.parametrize("name", PROGRAMS)
def test_values_on_each_cpu(name, cpu, monkeypatch):
    monkeypatch.setattr(modules, "supported_cpus", lambda: [cpu])
    _, text, twin, calls = PROGRAMS[name]
    check_values(shapescript.compile(f"fn f{text}").f, twin, calls)


@pytest.mark.parametrize(
    "name", ["chain", "transposed product", "transposed left operand", "causal attention", "transpose"]
)
def test_values_with_the_registers_of_neon(name, monkeypatch):
    """NEON's microkernels, in this machine's instructions. `make test-arm` runs the real ones."""
    own, (neon,) = target.family()[supported_cpus()[0]], target.AARCH64
    mixed = replace(own, vector_bytes=neon.vector_bytes, registers=neon.registers, scales_vectors=neon.scales_vectors)
    monkeypatch.setitem(target.CPUS, own.name, replace(mixed, multiplies_by_lane=True, has_nan_extremes=True))
    _, text, twin, calls = PROGRAMS[name]
    check_values(shapescript.compile(f"fn f{text}", name="neon").f, twin, calls)


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.long(cases=r"causal")
@pytest.mark.sampled
def test_values_under_the_interpreter(name):
    _, text, twin, calls = PROGRAMS[name]
    small = [shapes for shapes in calls if sum(map(math.prod, shapes)) < 21_000 and shapes != [(701,), (701,)]]
    assert small
    check_values(shapescript.compile(f"fn f{text}", backend="cuda-interpreter").f, twin, small)


@pytest.mark.parametrize("cpu", supported_cpus()[:2])
@pytest.mark.parametrize(("left", "right"), [("m k", "k n"), ("m k", "n k"), ("k m", "k n")])
def test_products_of_bf16_are_exact_on_small_whole_numbers(left, right, cpu, monkeypatch):
    monkeypatch.setattr(modules, "supported_cpus", lambda: [cpu])
    text = f"fn f(x: bf16[{left}], w: bf16[{right}]) -> bf16[m n] = einsum(x, w: {left}, {right} -> m n)"
    product = shapescript.compile(text).f
    torch.manual_seed(0)
    for numbers in ((1, 1, 1), (7, 0, 3), (7, 33, 19), (3, 600, 259), (20, 1031, 150)):
        size = dict(zip("mkn", numbers, strict=True))
        x, w = (torch.randint(-2, 3, [size[axis] for axis in axes.split()]).bfloat16() for axes in (left, right))
        want = torch.einsum(f"{left},{right}->mn", x.double(), w.double()).bfloat16()
        for at_end in (True, False):
            assert torch.equal(product(guarded(x, at_end), guarded(w, at_end)), want)


def test_a_long_product_of_one_row_stays_accurate():
    product = shapescript.compile("fn f(x: [m k], w: [k n]) -> [m n] = x @ w").f
    x, w = torch.ones(1, 1_000_000), torch.full((1_000_000, 3), 0.1)
    torch.testing.assert_close(product(x, w), torch.full((1, 3), 100_000.0), rtol=1e-4, atol=0)


def test_a_mask_in_a_loop_is_not_stored_because_its_range_is_used_outside():
    text = """fn f(x: [n n], steps: size) -> [n n]:
    x = x + arange(n)[:, None]
    for t in steps:
        x = softmax(masked_fill(x, !causal[n n], -inf) as [i=n j=n], over=j)
    return x"""
    assert stage_of(text).startswith("f: 3 kernels")  # before the loop, in it, and the copy of its result


def test_weights_known_to_be_large_get_one_plan_that_keeps_attention_whole():
    text = """fn f(q: [h=4 n 256], k: [h=4 m 256], out: [1024 1024]) -> [n 1024]:
    weights = softmax(einsum(q, k: h n d, h m d -> h n m), over=m)
    return gelu(einsum(weights, k: h n m, h m d -> n (h d)) @ out)"""
    kernels = stage_of(text)
    assert kernels.startswith("f: 2 kernels")
    assert "only when" not in kernels


SUMS = """fn f(x: [n d], w: [d h]) -> ([h d], [h], [], [n h]):
    y = tanh(x @ w)
    return einsum(y, x: n h, n d -> h d) * 2, max(y, over=n), sum(y), y"""


def sums(x, w):
    y = (x @ w).tanh()
    return y.T @ x * 2, y.amax(0), y.sum(), y


def test_sums_over_the_rows_share_their_kernel():
    assert stage_of(SUMS).startswith("f: 5 kernels")  # Three combine partial results, and one doubles.


@pytest.mark.parametrize(("n", "d", "h"), [(1, 1, 1), (5, 0, 3), (4099, 19, 37), (70, 401, 333)])
def test_values_of_sums_over_the_rows(n, d, h):
    torch.manual_seed(0)
    x, w = torch.rand(n, d), torch.rand(d, h) / 64
    got, want = shapescript.compile(SUMS).f(guarded(x), guarded(w)), sums(x.double(), w.double())
    torch.testing.assert_close(got, tuple(x.float() for x in want), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("fn f(x: [n m]) -> ([], [m], [n]) = sum(x), sum(x, over=n), sum(x, over=m)", [(1001, 777)]),
        (SUMS, [(4099, 19), (19, 37)]),
        ("fn f(x: [m k], w: [n k]) -> [m n] = einsum(x, w: m k, n k -> m n)", [(52, 300), (40, 300)]),
        ("fn f(x: [m k], w: [k n]) -> [m n] = x @ w", [(130, 300), (300, 512)]),
    ],
    ids=["plain", "fused", "a last tile of few rows", "tiles of fewer rows"],
)
def test_the_same_sums_give_the_same_bits_on_any_number_of_threads(text, shapes):
    function, arguments = shapescript.compile(text).f, [torch.randn(shape) for shape in shapes]
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 5, 5):
            torch.set_num_threads(count)
            results.append(function(*arguments))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(results, [results[0]] * 4, rtol=0, atol=0)


def test_a_schedule_sets_the_tiles():
    text = "@schedule(tile=(m=77))\nfn f(x: [m n]) -> [m n] = x * 2"
    assert 'schedule = {rule = "requested", tiles = [77, "whole"]}' in stage_of(text, "scheduled")
    assert "arith.constant 77 : index" in stage_of(text, "tiled")


@pytest.mark.parametrize(("axis", "name"), [(0, "m"), (1, "n")])
def test_a_scan_between_flips_is_one_kernel(axis, name):
    text = f"fn f(x: [m n]) -> [m n] = flip(x, over={name}) |> cumsum(over={name}) |> flip(over={name})"
    backwards = shapescript.compile(text).f
    for shape in ((1, 1), (3, 8), (5, 77), (0, 4), (70, 3)):
        x = torch.randint(-9, 9, shape).float()
        for at_end in (True, False):
            assert torch.equal(backwards(guarded(x, at_end)), x.flip(axis).cumsum(axis).flip(axis))
    assert stage_of(text).startswith("f: 1 kernel")
