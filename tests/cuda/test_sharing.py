"""The plans that an H100 takes for few rows, long sums and value checks. Their PTX runs, so a race is an error."""

import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import workloads
from guarded import guard_new_tensors, guarded

import shapescript
from shapescript.lowering import pipeline
from shapescript.lowering.cuda import configs, plans, shares
from shapescript.lowering.fusion import budget

pytestmark = pytest.mark.ptx()


def norm(x):
    return F.layer_norm(x, x.shape[-1:])


ATTENTION = """(q: T[b n 16], k: T[b m 16], v: T[b m 16]) -> T[b n 16]:
    return softmax(masked_fill(einsum(q, k: b n d, b m d -> b n m) * 8, !causal[n m], -inf), over=m) @ v"""


def attention(q, k, v):
    n, m = q.shape[1], k.shape[1]
    return (q @ k.mT * 8).masked_fill(~torch.ones(n, m, dtype=torch.bool).tril(m - n), -math.inf).softmax(-1) @ v


# The function, its twin, the shapes of its arguments, and words of a plan that it must take with several blocks.
PROGRAMS = {
    "sum": ("(x: [n]) -> [] = mean(x)", torch.mean, [(30_000,)], "split sums"),
    "both extremes of odd rows": (
        "(x: [m n]) -> [m] = max(x, over=n) - min(x, over=n)",
        lambda x: x.amax(1) - x.amin(1),
        [(2, 9001)],
        "split sums",
    ),
    "sum with two loops": (
        "(x: [b 3 n]) -> [3] = sum(x, over=(b, n))",
        lambda x: x.sum((0, 2)),
        [(9, 3, 2000)],
        "split sums",
    ),
    "softmax": (
        "(x: [m n]) -> [m n] = softmax(x * 4, over=n)",
        lambda x: (x * 4).softmax(1),
        [(2, 9000)],
        "split sums",
    ),
    "online softmax": (
        "(x: [m n]) -> [m] = sum(softmax(x * 40, over=n) * x, over=n)",
        lambda x: ((x * 40).softmax(1) * x).sum(1),
        [(6, 8500)],
        "split sums",
    ),
    "sum of norms": (
        "(x: [b n d=8]) -> [b] = sum(sqrt(sum(x * x, over=d)), over=n)",
        lambda x: x.norm(dim=2).sum(1),
        [(2, 3000, 8)],
        "split sums",
    ),
    "attention for one token": (
        ATTENTION.replace("T[", "["),
        attention,
        [(2, 1, 16), (2, 700, 16), (2, 700, 16)],
        "split sums",
    ),
    "argmax": ("(x: [m n]) -> i64[m] = argmax(x, over=n)", lambda x: x.argmax(1), [(1, 9000)], "split sums"),
    "column statistics": (
        "(x: [n d]) -> [n d] = layer_norm(x, over=n)",
        lambda x: norm(x.T).T,
        [(200, 68)],
        "split sums",
    ),
    "long product": (
        "(a: [m k], b: [k n], c: [n]) -> [m n] = relu(a @ b + c)",
        lambda a, b, c: (a @ b + c).relu(),
        [(20, 520), (520, 36), (36,)],
        "split sums",
    ),
    "one row": ("(a: [m k], b: [k n]) -> [m n] = a @ b", torch.matmul, [(1, 1000), (1000, 40)], "matrix-vector"),
    "norm before two products": (
        "(x: [m d], a: [d 264], b: [d 40]) -> ([m 264], [m 40]):\n    y = layer_norm(x, over=d)\n"
        "    return y @ a, gelu(y @ b)",
        lambda x, a, b: (norm(x) @ a, F.gelu(norm(x) @ b)),
        [(2, 520), (520, 264), (520, 40)],
        "matrix-vector",
    ),
    "products of whole tiles and of different widths": (
        "(x: [m d], a: [d 96], b: [d 32]) -> ([m 96], [m 32]):\n    y = softmax(x, over=d)\n    return y @ a, y @ b",
        lambda x, a, b: (x.softmax(1) @ a, x.softmax(1) @ b),
        [(1, 64), (64, 96), (64, 32)],
        "matrix-vector",
    ),
    "a result that is read at many places": (
        "(x: [m 24], w: [24 200]) -> ([m 200], [m 40]):\n    y = x @ w\n    a, b, c, d, e = split(y, m (5 u) -> m u)\n"
        "    return y, a * b + c * d + e",
        lambda x, w: (y := x @ w, (p := y.chunk(5, 1))[0] * p[1] + p[2] * p[3] + p[4]),
        [(1, 24), (24, 200)],
        "matrix-vector",
    ),
}


def compiled(text):
    return shapescript.compile(f"fn f{text}", "sharing", backend="cuda-interpreter").f


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sampled
def test_values(name, emulator, monkeypatch):
    monkeypatch.setitem(pipeline._BUDGETS, "cuda", replace(budget.CUDA, long_row=8192))
    guard_new_tensors(monkeypatch)
    torch.manual_seed(0)
    text, twin, shapes, plan = PROGRAMS[name]
    arguments = [guarded(torch.randn(shape) / 4) for shape in shapes]
    got, want = compiled(text)(*arguments), twin(*(x.double() for x in arguments))
    for ours, theirs in zip(got, want, strict=True) if isinstance(got, tuple) else [(got, want)]:
        torch.testing.assert_close(ours, theirs.to(ours.dtype), rtol=1e-5, atol=1e-5 * float(theirs.abs().max()))
    assert any(plan in kernel.plan and blocks > 1 for kernel, _, blocks in emulator.launches)


@pytest.mark.parametrize("steps", [9, 13, 16])
def test_large_partial_results_are_combined_in_groups(steps, emulator, monkeypatch):
    monkeypatch.setattr(shares, "_COMBINED_BYTES", 0)
    monkeypatch.setattr(shares, "_SMALLEST_GROUP", 4)
    x = torch.randint(-9, 9, (128 * steps, 128)).float()
    f = shapescript.compile("fn f(x: [n 128]) -> [128] = sum(x, over=n)", "groups", backend="cuda-interpreter").f
    for _ in range(2):
        assert torch.equal(f(x), x.sum(0))
    assert emulator.launches[0][2] > 2 * 4


@pytest.mark.parametrize(("dtype", "slack"), [(torch.bfloat16, 4e-2), (torch.float32, 1e-5)], ids=["bf16", "f32"])
@pytest.mark.long(cases="f32")
def test_few_queries_share_their_keys(dtype, slack, emulator, monkeypatch):
    monkeypatch.setattr(plans, "_MANY_KEYS", 64)
    monkeypatch.setattr(shares, "_SMALLEST_GROUP", 2)
    monkeypatch.setattr(shares, "_COMBINED_BYTES", 0)
    guard_new_tensors(monkeypatch)
    torch.manual_seed(0)
    f = shapescript.compile(f"fn f[T: float]{ATTENTION}", "queries", backend="cuda-interpreter").f
    ours = [(torch.randn(1, n, 16) / 4).to(dtype).requires_grad_() for n in (20, 1000, 1000)]
    theirs = [x.detach().double().requires_grad_() for x in ours]
    got, want = f(*ours), attention(*theirs)
    weights = torch.randn_like(got)
    (ours_dq,), (their_dq,) = torch.autograd.grad(got, ours[0], weights), torch.autograd.grad(want, theirs[0], weights)
    for a, b in ((got, want), (ours_dq, their_dq)):
        torch.testing.assert_close(a.double(), b, rtol=0, atol=slack * float(b.detach().abs().max()))
    assert sum("split sums" in kernel.plan and blocks > 2 for kernel, _, blocks in emulator.launches) == 2


@pytest.mark.parametrize("special", [-math.inf, math.nan, math.inf])
@pytest.mark.sampled
def test_a_shared_softmax_treats_special_values_as_pytorch_does(special, emulator):
    x, v = torch.randn(2, 4, 8400)
    x[0, :4400] = x[1, 6000] = x[2] = special
    got = compiled("(x: [m n], v: [m n]) -> [m] = sum(softmax(x, over=n) * v, over=n)")(x, v)
    torch.testing.assert_close(got, (x.softmax(1) * v).sum(1), equal_nan=True)
    assert [("split sums" in kernel.plan, blocks > 1) for kernel, _, blocks in emulator.launches] == [(True, True)]


def test_counters_are_left_at_zero_for_the_next_kernel():
    f = compiled("(x: [n]) -> []:\n    y = zeros([])\n    for t in 3:\n        y = sum(x + y)\n    return y")
    assert f(torch.eye(1, 8192)[0] / 2**30).item() == pytest.approx((8192**2 + 8192 + 1) / 2**30)


@pytest.mark.ptx(multiprocessors=1)
@pytest.mark.parametrize("weight", ["k n", "n k"])
def test_tma(weight, emulator, monkeypatch):
    monkeypatch.setattr(plans, "_TMA_DEPTH", 8)
    a, b = torch.randn(136, 72).bfloat16(), torch.randn(72, 40).bfloat16()
    f = compiled(f"(a: bf16[m k], b: bf16[{weight}]) -> bf16[m n] = relu(einsum(a, b: m k, {weight} -> m n))")
    torch.testing.assert_close(
        f(a, b if weight == "k n" else b.T.contiguous()), (a.double() @ b.double()).relu().bfloat16()
    )
    assert [("TMA" in kernel.plan, blocks) for kernel, _, blocks in emulator.launches] == [(True, 1)]


@pytest.mark.ptx(multiprocessors=1)
def test_tma_keeps_to_each_matrix_of_a_batch(emulator, monkeypatch):
    monkeypatch.setattr(plans, "_TMA_DEPTH", 8)
    a, b = torch.randn(2, 72, 24).bfloat16(), torch.randn(2, 24, 40).bfloat16()
    b[1, 0, 0] = math.inf  # It lies where the first matrix's rows would go on.
    got = compiled("(a: bf16[h m k], b: bf16[h k n]) -> bf16[h m n] = a @ b")(a, b)
    torch.testing.assert_close(got, (a.double() @ b.double()).bfloat16())
    assert [("TMA" in kernel.plan, blocks) for kernel, _, blocks in emulator.launches] == [(True, 1)]


@pytest.mark.ptx(multiprocessors=1)
@pytest.mark.parametrize("precision", [configs.Precision.TF32, configs.Precision.FULL], ids=lambda x: x.value)
@pytest.mark.long
def test_the_tuners_tma_candidates_for_f32(precision, emulator, monkeypatch):
    (candidate,) = (config for config in configs.TILE_CANDIDATES[precision] if config.resident)
    monkeypatch.setitem(configs.TILES, precision, [candidate, *configs.TILES[precision]])
    monkeypatch.setattr(plans, "_TMA_DEPTH", 8)
    emulator.tf32 = precision is configs.Precision.TF32
    a, b = torch.randint(-9, 9, (136, 40)).float(), torch.randint(-9, 9, (40, 36)).float()
    f = shapescript.compile("fn f(a: [m k], b: [k n]) -> [m n] = a @ b", precision.value, backend="cuda-interpreter").f
    assert torch.equal(f(a, b), a @ b)
    assert [("TMA" in x.plan, x.is_tf32) for x, _, _ in emulator.launches] == [(True, emulator.tf32)]


@pytest.mark.parametrize("architecture", ["sm_90", "sm_80", "sm_86"])
@pytest.mark.sampled
def test_an_f64_product_keeps_every_bit_on_tensor_cores(architecture, emulator):
    emulator.architecture = architecture
    a, b = torch.randint(-(2**22), 2**22, (70, 40)), torch.randint(-(2**22), 2**22, (40, 36))
    assert torch.equal(
        compiled("(a: f64[m k], b: f64[k n]) -> f64[m n] = a @ b")(a.double(), b.double()), (a @ b).double()
    )
    ((kernel, code, _),) = emulator.launches
    assert "f64 products" in kernel.plan and ("mma.sync" in code.ptx) == (architecture != "sm_86")


@pytest.mark.ptx(tf32=True)
def test_tf32_has_no_bias(emulator):
    a, b = torch.rand(2, 64, 64) + 1
    error = compiled("(a: [m k], b: [k n]) -> [m n] = a @ b")(a, b) / (a.double() @ b.double()) - 1
    assert emulator.launches[0][0].is_tf32 and error.mean().abs() < 2e-5 < error.abs().max()  # Cutting gives -5e-4.


@pytest.mark.ptx(multiprocessors=1)
def test_a_product_in_three_parts_keeps_every_bit_and_the_special_values(emulator):
    f, a = (
        compiled("(a: [m k], b: [k n]) -> [m n] = a @ b"),
        torch.randn(72, 32) * 10.0 ** torch.randint(-20, 20, (72, 32)),
    )
    a[0, 0] = torch.finfo(torch.float32).max
    assert torch.equal(f(a, torch.eye(32)), a) and "split products" in emulator.launches[0][0].plan
    a, b = torch.randn(72, 32), torch.randn(32, 32)
    a[0, 0], a[1, 1], b[2, 2] = math.inf, math.nan, -math.inf
    torch.testing.assert_close(f(a, b), (a.double() @ b.double()).float(), rtol=0, atol=3e-6, equal_nan=True)


CHECKED = """(x: [n], ids: u8[n], table: [v]) -> [n]:
    y = x as Unit[n]
    return y + table[ids]"""


@pytest.mark.parametrize(("bad_x", "bad_ids"), [([], [0]), ([2999], []), ([2999], [0]), ([5, 1500, 2999], [1024])])
@pytest.mark.parametrize("value", [1.5, math.nan])
def test_the_error_is_that_of_the_first_check_that_fails_anywhere(bad_x, bad_ids, value, emulator):
    x, ids, table = torch.rand(3000), torch.ones(3000, dtype=torch.uint8), torch.ones(9)
    x[bad_x], ids[bad_ids], messages = value, 200, []
    for backend in ("torch", "cuda-interpreter"):
        with pytest.raises(shapescript.DomainError) as raised:
            shapescript.compile(f"fn f{CHECKED}", backend=backend).f(x, ids, table)
        messages.append(str(raised.value))
    assert messages[0] == messages[1] and len(emulator.launches) == 1
    assert "steps" not in emulator.launches[0][0].source  # Only a comprehension's check looks for a step.


def test_a_check_is_made_though_the_next_kernel_has_no_tiles():
    with pytest.raises(shapescript.DomainError, match=r"values in \[2, 2\]"):
        compiled("(ids: i64[k], table: [2 d]) -> [k d] = table[ids]")(torch.tensor([2]), torch.ones(2, 0))


def test_a_value_check_comes_before_a_later_claim_on_sizes():
    with pytest.raises(shapescript.DomainError, match="Unit"):
        compiled("(x: [n]) -> [3] = ((x as Unit[n]) as [3]) + 1")(torch.full((2,), 5.0))


def test_the_example_with_its_images_checked(emulator, tmp_path):
    text = Path(workloads.SPOTTER).read_text().replace("return tokenise(images,", "return tokenise(images as Unit,")
    forward, arguments = (
        shapescript.compile(text, backend="cuda-interpreter").forward,
        workloads.spotter_at(3).arguments(),
    )
    torch.testing.assert_close(forward(*arguments), workloads.spotter(*arguments))
    assert ["with a check" in kernel.plan for kernel, _, _ in emulator.launches] == [True]
