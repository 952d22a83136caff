"""Each builtin and operator, on every backend, against the plain PyTorch way to say the same."""

import math

import pytest
import torch
import torch.nn.functional as F

import shapescript

torch.manual_seed(0)
X, Y, W = torch.randn(5, 19), torch.randn(5, 19), torch.randn(19, 3)
IDS, MASK = torch.tensor([3, 0, 4, 4, 1]), Y > 0
NAN, INF = math.nan, math.inf
EDGES = torch.tensor(
    [0.0, -0.0, 1e-42, 1e-20, 0.5, -0.5, 1, -1, 1.5, 2.5, -7.3, 19, 88.5, -103, 200, -200, 3e38, INF, -INF, NAN]
)

# The result's type, an expression over x, y: [n m], w: [m 3], ids: i64[n] and mask: bool[n m], and its value.
CASES = [
    ("[n m]", "x * 2 - y / 3 + 1", X * 2 - Y / 3 + 1),
    ("[n m]", "x |> scale(2) |> sub(y, _) |> div(4)", (Y - X * 2) / 4),
    ("[n m]", "-x ** 2 + 2 ** y + abs(x) ** 0.3", -(X**2) + 2**Y + X.abs() ** 0.3),
    ("[n m]", "x // 0.75 + x % -0.75", X // 0.75 + X % -0.75),
    ("bool[n m]", "!mask & x > 0 | x == y", ~MASK & (X > 0) | (X == Y)),
    ("[n m]", "clamp(x, -0.5, y)", X.clamp(torch.tensor(-0.5), Y)),
    ("[n m]", "where(mask, x, 1) + masked_fill(y, mask, 2)", torch.where(MASK, X, 1) + Y.masked_fill(MASK, 2)),
    ("i64[n m]", "mask + ids", MASK + IDS[:, None]),
    ("[n]", "ids / 2 + ids * 0.5 + 1 / sqrt(m)", IDS / 2 + IDS * 0.5 + 19**-0.5),
    ("i64[n]", "ids ** ids + ids ** 5", IDS**IDS + IDS**5),
    ("[m]", "var(x, over=n) + logsumexp(y, over=n)", X.var(0, correction=0) + Y.logsumexp(0)),
    ("[]", "mean(x) + prod(y[0]) + min(x, over=(n, m))", X.mean() + Y[0].prod() + X.min()),
    ("i64[n]", "argmax(x, over=m) + argmin(x) + sum(mask, over=m)", X.argmax(1) + X.argmin() + MASK.sum(1)),
    ("bool[m]", "any(mask, over=n) & !all(mask, over=n)", MASK.any(0) & ~MASK.all(0)),
    ("[n m]", "softmax(x, over=n) + log_softmax(y, over=m)", X.softmax(0) + Y.log_softmax(1)),
    (
        "[n m]",
        "layer_norm(x, over=m) + rms_norm(y, over=m, eps=0.1)",
        F.layer_norm(X, [19]) + F.rms_norm(Y, [19], eps=0.1),
    ),
    ("[n m]", "cumsum(x, over=m) + flip(y, over=n) + roll(x, -2, over=m)", X.cumsum(1) + Y.flip(0) + X.roll(-2, 1)),
    ("[n 3]", "x @ w + x[0] @ w", X @ W + X[0] @ W),
    ("[n]", "x @ y[0]", X @ Y[0]),
    ("[2 n 3]", "stack(x, y) @ w[None]", torch.stack([X, Y]) @ W),
    ("[3]", "einsum(x, y, w: n i, n j, j k -> k)", torch.einsum("ni,nj,jk->k", X, Y, W)),
    ("[]", "einsum(x @ rearrange(y, n m -> m n): i i ->)", (X @ Y.T).trace()),
    ("[m*n]", "rearrange(x, n m -> (m n))", X.T.flatten()),
    ("[n 2*m]", "repeat(x, n m -> n (m 2))", X.repeat_interleave(2, 1)),
    ("[n]", "reduce(x, n ... -> n, max)", X.amax(1)),
    ("[m]", "split(w, m (3 1) -> m)[2]", W[:, 2]),
    (
        "[n m]",
        "zeros([n m]) + ones([m]) + full([n], 2) + arange(n)",
        torch.full((5, 19), 3.0) + torch.arange(5)[:, None],
    ),
    ("[n n]", "eye(n)", torch.eye(5)),
    ("bool[n m]", "causal[n m]", torch.ones(5, 19, dtype=torch.bool).tril(14)),
    ("[n 3*m]", "concat(x, y, mask, over=m)", torch.cat([X, Y, MASK], 1)),
    ("[(n + 3) m]", "pad(x, 1, 2, over=n, value=7)", F.pad(X, (0, 0, 1, 2), value=7)),
    ("[n 1]", "take_along(x, -ids[:, None], over=m)", X[torch.arange(5), -IDS][:, None]),
    ("i64[n 6]", "one_hot(ids, 6)", F.one_hot(IDS, 6)),
    ("[n m]", "scatter_add(x, ids, y)", X.index_add(0, IDS, Y)),
    ("[n m]", "sort(x, over=n)[0]", X.sort(0).values),
    ("i64[n]", "sort(ids, descending=true)[1]", torch.tensor([2, 3, 0, 4, 1])),
    ("i64[n 4]", "topk(x, 4, over=m)[1]", X.topk(4).indices),
    ("i64[?k]", "nonzero(mask)[1]", MASK.nonzero()[:, 1]),
    ("i64[4]", "nonzero(ids > 2, size=4)", torch.tensor([0, 2, 3, -1])),
    ("[n]", "cross_entropy(x, ids, over=m, ignore=4)", F.cross_entropy(X, IDS, reduction="none", ignore_index=4)),
    ("[?p ?q]", "stop_gradient(x[1:-1, ::3])", X[1:-1, ::3]),
    ("[n]", "x[ids, -ids]", X[IDS, -IDS]),
    ("[?k]", "x[mask]", X[MASK]),
    ("[n ?k]", "x[:, mask[0]]", X[:, MASK[0]]),
    ("i8[n m]", "x * 30 to i32 to i8", (X * 30).int().to(torch.int8)),
    ("[n 3]", "[sum(x[i, :] * w[:, j]) for i in n, j in 3]", X @ W),
    (
        "[n (m - 2)]",
        "[sum([x[r, i + k] * w[0, k] for k in 3]) for r in n, i in m - 2]",
        F.conv1d(X[:, None], W[:1, None])[:, 0],
    ),
    ("[n]", "[x[i, ids[i]] for i in n]", X[torch.arange(5), IDS]),
    ("[n m]", "[sum(x[: i + 1] as [?seen m], over=seen) for i in n]", X.cumsum(0)),
]


@pytest.mark.parametrize(("result", "expression", "expected"), CASES, ids=[case[1] for case in CASES])
def test_expression(backend, result, expression, expected):
    source = f"fn f(x: [n m], y: [n m], w: [m 3], ids: i64[n], mask: bool[n m]) -> {result} = {expression}"
    torch.testing.assert_close(
        shapescript.compile(source, backend=backend).f(X, Y, W, IDS, MASK), expected, rtol=1e-4, atol=1e-4
    )


UNARY = {
    name: getattr(torch, name)
    for name in [
        "neg",
        "abs",
        "sign",
        "square",
        "sqrt",
        "rsqrt",
        "exp",
        "expm1",
        "log",
        "log1p",
        "sin",
        "cos",
        "tanh",
        "erf",
        *("tan", "asin", "acos", "atan", "sinh", "cosh", "log2", "exp2"),
        "floor",
        "ceil",
        "round",
        "relu",
        "sigmoid",
    ]
} | {"softplus": F.softplus, "silu": F.silu}


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_functions_are_accurate_and_right_at_the_edges(backend, dtype):
    results = ", ".join([f"{dtype}[n]"] * len(UNARY))
    source = f"fn f(x: {dtype}[n]) -> ({results}) = {', '.join(f'{name}(x)' for name in UNARY)}"
    x = torch.cat([EDGES, torch.linspace(-10, 10, 401), torch.logspace(-30, 4, 200)]).to(
        {"f32": torch.float32, "f64": torch.float64}[dtype]
    )
    for (name, function), got in zip(UNARY.items(), shapescript.compile(source, backend=backend).f(x), strict=True):
        limits = torch.finfo(x.dtype)
        want = function(x.double()).to(x.dtype)
        torch.testing.assert_close(
            got, want, rtol=8 * limits.eps, atol=200 * limits.tiny, equal_nan=True, msg=lambda m, n=name: f"{n}: {m}"
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_angles_and_powers_of_two(backend, dtype):
    source = (
        "fn f[T: float](x: T[n], k: T[m]) -> (T[n n], T[m], T[m]) = atan2(x[:, None], x[None]), exp2(k), log2(exp2(k))"
    )
    x = torch.cat([EDGES, torch.linspace(-3, 3, 41)]).to(dtype)
    whole = torch.arange(-149, 128) if dtype is torch.float32 else torch.arange(-1074, 1024)
    angles, powers, exponents = shapescript.compile(source, backend=backend).f(x, whole.to(dtype))
    want, limits = torch.atan2(x.double()[:, None], x.double()).to(dtype), torch.finfo(dtype)
    torch.testing.assert_close(angles, want, rtol=4 * limits.eps, atol=limits.tiny, equal_nan=True)
    assert powers.tolist() == [2.0**k for k in whole.tolist()] and exponents.tolist() == whole.tolist()


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.uint8], ids=str)
def test_bits(backend, dtype):
    source = """
const MASK = ~(1 << 3) & 15 ^ 1
fn f[T: int](x: T[n 1], k: T[1 m], t: int) -> (T[4 n m], int):
    return stack(x << k, x >> k, x ^ k, ~x & MASK | k), ~t << 1 + 1 ^ -t >> 1
"""
    x, k = torch.tensor([[0], [1], [-7], [100]]).to(dtype), torch.tensor([[0, 1, 6, 7, 8, 63, 64, -1]]).to(dtype)
    tensors, number = shapescript.compile(source, backend=backend).f(x, k, 5)
    assert torch.equal(tensors, torch.stack([x << k, x >> k, x ^ k, ~x & 6 | k])) and number == ~5 << 2 ^ -5 >> 1


def test_powers_are_accurate(backend):
    power = shapescript.compile("fn f(a: [n], b: [m]) -> [n m] = a[:, None] ** b[None, :]", backend=backend).f
    a, b = torch.logspace(-6, 6, 77), torch.linspace(-6, 6, 131)
    torch.testing.assert_close(power(a, b), (a.double()[:, None] ** b.double()).float(), rtol=4e-7, atol=0)


def test_powers_at_the_edges(backend):
    power = shapescript.compile("fn f(a: [n], b: [m]) -> [n m] = a[:, None] ** b[None, :]", backend=backend).f
    torch.testing.assert_close(power(EDGES, EDGES), (EDGES.double()[:, None] ** EDGES.double()).float(), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_narrow_float_converts_exactly(backend, dtype):
    source = "fn f[T: float](x: T[n], y: [n]) -> ([n], T[n]) = x to f32, y to T"
    narrow = torch.arange(-(2**15), 2**15, 7).to(torch.int16).view(dtype)
    between = (narrow.float() + narrow.float().roll(1)) / 2
    widened, narrowed = shapescript.compile(source, backend=backend).f(narrow, between)
    torch.testing.assert_close(widened, narrow.float(), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(narrowed, between.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("length", [0, 1, 2, 5, 64, 300, 5000])
def test_sorting_scanning_and_compaction_at_any_length(backend, length):
    source = "fn f(x: [n]) -> (i64[n], [n], [?k]) = sort(x)[1], cumsum(floor(x)), x[x > 0]"
    x = torch.randint(-9, 9, (length,)).float()
    order, sums, kept = shapescript.compile(source, backend=backend).f(x)
    assert torch.equal(order, x.argsort(stable=True)) and torch.equal(sums, x.cumsum(0)) and torch.equal(kept, x[x > 0])


def test_nan_sorts_last(backend):
    order = shapescript.compile("fn f(x: [n]) -> i64[n] = sort(x)[1]", backend=backend).f(
        torch.tensor([NAN, 0.0, INF, -0.0, -INF])
    )
    assert order.tolist() == [4, 1, 3, 2, 0]


def test_a_long_sum_stays_accurate():
    sums = shapescript.compile("fn f(x: [n m]) -> ([], [m]) = sum(x), sum(x, over=n)").f
    x = torch.full((1_000_000, 20), 0.1)
    total, columns = sums(x)
    assert float(total) == pytest.approx(2e6, rel=1e-5) and columns.tolist() == pytest.approx([1e5] * 20, rel=1e-5)
