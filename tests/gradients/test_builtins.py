"""Every differentiable builtin passes `gradcheck` in f64, and has PyTorch's gradient where finite differences fail."""

import math
import re

import pytest
import torch

import shapescript
from shapescript.frontend.builtins.registry import BUILTINS

PARAMETERS = "x: f64[n m], y: f64[n m], w: f64[m k], ids: i64[n 2]"
SMOOTH = "neg abs square exp expm1 sin cos tanh erf relu sigmoid silu softplus gelu gelu_tanh floor ceil round sign"
GROUPS = {
    "functions": [f"{name}(x)" for name in SMOOTH.split()],
    "roots": [f"{name}(abs(x))" for name in ("sqrt", "rsqrt", "log", "log1p")]
    + ["abs(x) ** 0.5", "abs(x) ** -0.5", "x ** 3", "x ** -2", "x ** 7", "pow(abs(x), y)", "2.0 ** x"],
    "angles": [f"{name}(x)" for name in ("tan", "atan", "sinh", "cosh", "exp2")]
    + ["asin(tanh(x))", "acos(tanh(x))", "atan2(x, y)", "log2(abs(x))"],
    "running": ["cumprod(x, over=m)", "cummax(y, over=n)", "scatter_max(x, ids, y[:, :2] as [n 2], over=m)"],
    "operators": [
        *("add(x, y[0])", "sub(x, y[:, :1] as [n 1])", "mul(x, y)", "div(x, y)", "scale(x, 3)", "x % y", "x // y"),
        *("maximum(x, y)", "minimum(x, 0.1)", "clamp(x, -abs(y), abs(y) / 2)", "where(x > y, x, y * y)"),
        "masked_fill(x, y > 0, 2)",
    ],
    "reductions": [f"{name}(x, over=m)" for name in ("sum", "mean", "max", "min", "prod", "var", "logsumexp")]
    + ["max(y)", "reduce(y, n m -> m, mean)"],
    "along": [f"{name}(x, over=m)" for name in ("softmax", "log_softmax", "layer_norm", "rms_norm", "cumsum")]
    + ["cumsum(y, over=n)", "cross_entropy(x, ids[:, 0], over=m)", "cross_entropy(y, ids[:, 1], over=m, ignore=1)"],
    "products": [
        *("x @ w", "matmul(x[0], w)", "einsum(x, y, w: n m, j m, m k -> k j n)", "einsum(x, y: n m, n m -> n)"),
        *("einsum(x[:2, :2] as [2 2]: i i -> i)", "einsum(x, w: n m, j k -> n k)"),
    ],
    "moves": [
        *("flip(x, over=m)", "roll(x, 2, over=m)", "concat(x, y[1:], over=n)", "stack(x, y)", "full(f64[2], x[0, 0])"),
        *("pad(x, 1, 2, over=m, value=3)", "rearrange(x as [n ?a*2], n (a c) -> (a n) c, c=2)"),
        *("repeat(x, n m -> m 3 n)", "split(x as [n 2*?h], n (2 h) -> n h)[1]", "x[1:, ::3]", "x[-1]"),
    ],
    "choices": [
        *("x[:, ids]", "x[ids % 3, ids]", "take_along(x, ids, over=m)", "scatter_add(w, ids[:, 0], y @ w)"),
        *("sort(x, over=m)[0]", "topk(y, 2, over=m)[0]", "sum(x[y > 0] ** 2)"),
    ],
    "windows": [
        *(f"{name}(x, 2, over=m)" for name in ("max_pool", "avg_pool", "windows", "resize")),
        *(f"adaptive_{name}_pool(x, 3, over=m)" for name in ("max", "avg")),
        *("conv(x, y[None], over=m, padding=1)", "conv_transpose(x, y[:, None], over=m, stride=2)"),
    ],
    "stencils": [
        "[sum([x[:, i + j] * y[0, j] for j in 2]) for i in m - 1]",
        "[x[:, 2 * i + j] * y[:, j] for i in m // 2, j in 2]",
        "[x[i, m - 1 - j] * w[j // 2] for i in n, j in m]",
        "[sum(y[:i] ** 2) for i in n]",
    ],
}
WITHOUT_GRADIENT = (
    "isnan isinf any all argmax argmin zeros ones arange eye causal one_hot nonzero stop_gradient searchsorted"
)
RANDOM = "uniform normal dropout categorical"  # `test_random.py` has these.


def joined(expressions, parameters):
    """One function with one result, as each is compiled apart."""
    lines = [f"    v{i} = ({text})[None]" for i, text in enumerate(expressions)]
    flat = ", ".join(f"rearrange(v{i}, ... -> (...))" for i in range(len(expressions)))
    return "\n".join([f"fn f({parameters}) -> f64[?r]:", *lines, f"    return concat({flat})\n"])


def gradients(function, arguments):
    result = function(*arguments)
    weights = torch.linspace(1, 2, len(result), dtype=result.dtype)
    return torch.autograd.grad(result, [x for x in arguments if x.requires_grad], weights, materialize_grads=True)


def arguments():
    generator = torch.Generator().manual_seed(0)
    floats = [torch.randn(shape, dtype=torch.float64, generator=generator) for shape in ((3, 4), (3, 4), (4, 2))]
    return [*(x.requires_grad_() for x in floats), torch.tensor([[1, 3], [1, 1], [0, 2]])]


def test_no_builtin_is_left_out():
    used = set(re.findall(r"\w+", " ".join(text for group in GROUPS.values() for text in group)))
    assert {name for name in BUILTINS if name.isidentifier()} - used == set(f"{WITHOUT_GRADIENT} {RANDOM}".split())


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.long
def test_second_derivatives(group):
    """A derivative that a builtin states for itself must be differentiable in its turn."""
    source = joined(GROUPS[group], PARAMETERS).replace("-> f64[?r]", "-> f64[]").replace("    return ", "    v = ")
    f = shapescript.compile(source + "    return sum(square(v) + v)\n").f
    assert torch.autograd.gradgradcheck(
        f, arguments(), fast_mode=True, check_undefined_grad=False, atol=1e-4, rtol=1e-5
    )


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.sampled
def test_gradcheck(group):
    f = shapescript.compile(joined(GROUPS[group], PARAMETERS)).f
    assert torch.autograd.gradcheck(f, arguments())


@pytest.mark.parametrize("group", ["along", "choices"])
@pytest.mark.long(cases=r"choices")
def test_the_cuda_kernels(group):
    ours, oracle = (
        shapescript.compile(joined(GROUPS[group], PARAMETERS), backend=b).f for b in ("cuda-interpreter", "torch")
    )
    torch.testing.assert_close(gradients(ours, arguments()), gradients(oracle, arguments()))


def test_kinks_ties_and_tails():
    expressions = [
        *(
            f"{name}(x[{i}])"
            for i, name in enumerate(["relu", "abs", "sigmoid", "silu", "softplus", "gelu", "gelu_tanh", "tanh"])
        ),
        *("clamp(x[8], 0, 1)", "maximum(x[9], 1)", "sqrt(relu(x[10]))", "x[11] ** 0.0", "rsqrt(abs(x[12]) + 0)"),
        *("max(x[13] * (x[13] < 2))", "prod(x[14, 1:])", "prod(x[15] * (x[15] < 2))", "x[16] * stop_gradient(x[16])"),
        "softmax(masked_fill(x[17], x[17] > 0, -inf))",
        "log_softmax(x[18])",
        "sum(1 / x[19][x[19] != 0])",
        *("cumprod(x[20] * (x[20] < 30))", "cummax(x[21])", "atan2(x[22], x[22] * 2)"),
        "scatter_max(x[23], zeros(i64[n]) + 3, minimum(x[23], 1.0 + 0 * x[23]))",
    ]
    x = torch.tensor([-1000, -1, 0, 1, 1, 30, 1000], dtype=torch.float64).repeat(24, 1).requires_grad_()
    ours, oracle = (shapescript.compile(joined(expressions, "x: f64[24 n]"), backend=b).f for b in ("native", "torch"))
    (got,), (want,) = gradients(ours, [x]), gradients(oracle, [x])
    torch.testing.assert_close(got, want, equal_nan=True)
    assert all(map(math.isfinite, got[:12].flatten().tolist()))
