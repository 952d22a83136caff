"""Every plan that a call could take gives the right values, under the interpreter."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from guarded import guarded

import shapescript
from shapescript.lowering.cuda import configs

pytestmark = pytest.mark.usefixtures("compiling_interpreter")


def causal(scores):
    n, m = scores.shape[-2:]
    return scores.masked_fill(~torch.ones(n, m, dtype=torch.bool).tril(m - n), -math.inf)


def norm(x):
    return F.layer_norm(x, x.shape[-1:])


def gates(x, w):
    a, b = (x @ w).chunk(2, -1)
    return a.sigmoid() * b.tanh()


ATTENTION = """(q: T[b n d], k: T[b m d], v: T[b m d]) -> T[b n d]:
    scores = einsum(q, k: b n d, b m d -> b n m) |> scale(0.5) |> masked_fill(!causal[n m], -inf)
    return softmax(scores, over=m) @ v"""

# The function, its twin, and the shapes of the arguments of each call.
PROGRAMS = {
    "chain": (
        "(x: T[m d], up: T[d h], down: T[h d]) -> T[m d] = x + gelu(layer_norm(x, over=d) @ up) @ down",
        lambda x, up, down: x + F.gelu(norm(x) @ up) @ down,
        [[(131, 24), (24, 72), (72, 24)], [(5, 264), (264, 256), (256, 264)], [(3, 8), (8, 0), (0, 8)]],
    ),
    "product with an epilogue": (
        "(x: T[m k], w: T[n k], bias: T[n]) -> T[m n] = relu(einsum(x, w: m k, n k -> m n) + bias)",
        lambda x, w, bias: F.linear(x, w, bias).relu(),
        [[(130, 72), (136, 72), (136,)], [(290, 8), (40, 8), (40,)]],
    ),
    "attention": (
        ATTENTION,
        lambda q, k, v: causal(q @ k.mT * 0.5).softmax(-1) @ v,
        [[(2, n, 8), (2, m, 8), (2, m, 8)] for n, m in ((150, 150), (100, 20), (3, 0), (1, 131))],
    ),
    "attention for one token": (
        "(q: T[h 8], k: T[h m 8], v: T[h m 8]) -> T[h 8] = einsum(softmax(einsum(q, k: h d, h m d -> h m), over=m), v: h m, h m d -> h d)",
        lambda q, k, v: ((q[:, None] @ k.mT).softmax(-1) @ v)[:, 0],
        [[(3, 8), (3, 700, 8), (3, 700, 8)]],
    ),
    "softmax": (
        "(x: T[n m]) -> T[n m] = softmax(x * 20, over=m)",
        lambda x: (x * 20).softmax(-1),
        [[(5, 48)], [(2, 4200)]],
    ),
    "scores that are returned": (
        "(q: T[n 16], k: T[m 16]) -> T[n m] = softmax(einsum(q, k: n d, m d -> n m), over=m)",
        lambda q, k: (q @ k.T).softmax(-1),
        [[(70, 16), (136, 16)]],
    ),
    "norm with a gain": (
        "(x: T[b n d], gain: T[d]) -> T[b n d] = layer_norm(x, over=d) * gain",
        lambda x, g: norm(x) * g,
        [[(3, 5, 1032), (1032,)], [(3, 15, 56), (56,)]],
    ),
    "slices of a product": (
        "(x: T[b 24], w: T[24 64]) -> T[b 32]:\n    p, q = split(x @ w, b (2 u) -> b u)\n    return sigmoid(p) * tanh(q)",
        gates,
        [[(70, 24), (24, 64)]],
    ),
    "products along two axes": (
        "(x: T[b 4 4 16], t: T[16 32], c: T[16 16]) -> T[b 32 16]:\n    y = rearrange(x @ c, b y x w -> b (y x) w)\n"
        "    return einsum(layer_norm(y, over=w), t: b s w, s h -> b h w)",
        lambda x, t, c: t.T @ norm((x @ c).flatten(1, 2)),
        [[(9, 4, 4, 16), (16, 32), (16, 16)]],
    ),
    "product whose result is transposed": (
        "(x: T[4 k n], w: T[16 k]) -> T[4 16 n] = einsum(x, w: b k n, m k -> b m n) * 0.25",
        lambda x, w: w @ x * 0.25,
        [[(4, 24, 8), (16, 24)]],
    ),
    "large weights on the left": (
        "(x: T[b 8 n], up: T[h 8], down: T[264 h]) -> T[b 264 n] = down @ relu(up @ x)",
        lambda x, up, down: down @ (up @ x).relu(),
        [[(2, 8, 24), (512, 8), (264, 512)], [(2, 8, 24), (16, 8), (264, 16)]],
    ),
    "mask of a known size": (
        "(x: T[b n=64 m=64], v: T[b 64 8]) -> T[b 64 8]:\n"
        "    return softmax(masked_fill(softmax(x, over=n), !causal[n m], -inf), over=m) @ v",
        lambda x, v: causal(x.softmax(-2)).softmax(-1) @ v,
        [[(3, 64, 64), (3, 64, 8)]],
    ),
    "gradient of a weight": (
        "(x: T[n 16], y: T[n 24]) -> T[16 24] = einsum(x, y: n i, n j -> i j)",
        lambda x, y: x.T @ y,
        [[(704, 16), (704, 24)]],
    ),
}


def compiled(text, name="model"):
    return shapescript.compile(f"fn f[T: float]{text}", name, backend="cuda-interpreter").f


def check_plans(each_plan, function, twin, calls, dtype):
    torch.manual_seed(0)
    kernels = set()
    for shapes in calls:
        arguments = [guarded((torch.randn(shape) / 4).to(dtype)) for shape in shapes]
        want = twin(*(x.double() for x in arguments))
        slack = (4 if dtype.itemsize == 2 else 100) * torch.finfo(dtype).eps * float(want.nan_to_num().abs().max())
        for got, launched in each_plan(function, arguments):
            torch.testing.assert_close(got.double(), want, rtol=0, atol=slack, equal_nan=True)
            kernels.update(launched)
    assert any(kernel.is_optional for kernel in kernels)


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.long(cases=r"^chain|epilogue|on the left")
@pytest.mark.sampled
def test_each_plan(name, each_plan):
    text, twin, calls = PROGRAMS[name]
    check_plans(each_plan, compiled(text), twin, calls, torch.bfloat16 if name != "softmax" else torch.float32)


@pytest.mark.parametrize("name", ["product with an epilogue", "attention", "products along two axes"])
@pytest.mark.long(cases=r"attention|epilogue")
def test_each_plan_in_f32(name, each_plan):
    text, twin, calls = PROGRAMS[name]
    check_plans(each_plan, compiled(text), twin, calls[:1], torch.float32)


@pytest.mark.parametrize("name", ["slices of a product", "product with an epilogue", "gradient of a weight"])
@pytest.mark.sampled
def test_each_plan_in_f64(name, each_plan):
    text, twin, calls = PROGRAMS[name]
    check_plans(each_plan, compiled(text), twin, calls[:1], torch.float64)


@pytest.mark.parametrize("name", ["chain", "slices of a product", "products along two axes"])
@pytest.mark.long(cases=r"chain")
def test_each_plan_with_few_registers(name, each_plan, monkeypatch):
    """What does not fit is streamed, or goes through scratch memory."""
    half = configs.CHAINS[configs.Precision.HALF]
    cramped = replace(half, rows=16, room=replace(half.room, elements=256, held=8, streamed=16, depth=16))
    for table in (configs.CHAINS, configs.GENERAL):
        monkeypatch.setitem(table, half.precision, cramped)
    text, twin, calls = PROGRAMS[name]
    check_plans(each_plan, compiled(text, "cramped"), twin, calls[:1], torch.float16)


@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("places", [slice(0, 600), slice(1100, 1101), slice(None)])
def test_online_softmax_treats_special_values_as_pytorch_does(special, places, each_plan):
    x, v = torch.randn(3, 1200), torch.randn(1200, 2)
    x[1, places] = special
    function = compiled("(x: T[n m], v: T[m 2]) -> (T[n m], T[n 2]) = softmax(x, over=m), softmax(x, over=m) @ v")
    for got, _ in each_plan(function, [x, v]):
        torch.testing.assert_close(got, (x.softmax(-1), x.softmax(-1) @ v), equal_nan=True)


@pytest.mark.parametrize(
    "mask", ["j < i + 70", "j > i - 70", "j >= i + 70", "(j <= i) & (j + 100 > i)", "j == i", "i + j < m"]
)
def test_attention_under_other_masks(mask, each_plan):
    text = f"""(q: T[n 16], k: T[m 16]) -> T[n 16]:
    i, j = arange(n)[:, None], arange(m)[None, :]
    return softmax(where({mask}, einsum(q, k: n d, m d -> n m), -inf), over=m) @ k"""
    (q, k), i, j = torch.randn(2, 200, 16), torch.arange(200)[:, None], torch.arange(200)
    want = torch.where(eval(mask, {"i": i, "j": j, "m": 200}), q @ k.T, -math.inf).softmax(-1) @ k
    got, _ = next(each_plan(compiled(text), [q, k]))
    torch.testing.assert_close(got, want, equal_nan=True)


def with_weights(weights):
    return ATTENTION.replace("softmax(scores, over=m)", weights.format("softmax(scores, over=m)"))


@pytest.mark.parametrize(
    "weights",
    [
        "dropout({0}, 0.25)",
        "({0} * (1 / (m - arange(m)) to T))",
        "({0} * (tanh(scores) * {0}))",
        "({0} * sigmoid(scores))",
    ],
)
@pytest.mark.sampled
def test_attention_whose_weights_are_scaled(weights, each_plan):
    text = with_weights(weights)
    for n in (1, 20):
        arguments = [guarded(torch.randn(2, rows, 8)) for rows in (n, 141, 141)]
        torch.manual_seed(0)
        want = shapescript.compile(f"fn f[T: float]{text}", backend="torch").f(*arguments)
        torch.manual_seed(0)
        for got, _ in each_plan(compiled(text), arguments):
            torch.testing.assert_close(got, want)
            torch.manual_seed(0)


def test_a_sum_of_many_squarings_compiles():
    text = "(x: T[n]) -> T[]:\n" + "    x = x * x\n" * 40 + "    return sum(x)"
    assert compiled(text)(torch.tensor([1.0, -1.0, 0.5])) == 2


@pytest.mark.parametrize("text", [ATTENTION, with_weights("dropout({0}, 0.25)")], ids=["plain", "dropout"])
def test_attention_makes_one_pass_and_keeps_no_scores(text, each_plan):
    arguments = torch.randn(3, 1, 128, 64).bfloat16()
    _, (kernel,) = next(each_plan(compiled(text), arguments))
    _, before_the_diagonal, rest = kernel.source.split("for ")
    assert before_the_diagonal.count("tl.dot") == rest.count("tl.dot") == 2 and "barrier" not in kernel.source
    assert "<" not in before_the_diagonal and "<" in rest


def test_an_address_that_is_not_aligned_takes_the_general_plan(each_plan):
    x, function = torch.randn(1025), compiled("(x: T[n]) -> T[n] = x + 1")
    for part, is_aligned in ((x[:-1], True), (x[1:], False), (x[:-2], False)):
        got, (kernel,) = next(each_plan(function, [part]))
        assert kernel.is_optional == is_aligned and torch.equal(got, part + 1)


UPDATES = {
    "parts of a split": (
        1,
        """(mut a: [b 2 m 4], mut c: [b 2 m 4], x: [b n 24]):
    q, k, v = split(x, b n (3 h d) -> b h n d, h=2)
    a[:, :, 1 : 1 + n] = k
    c[:, :, 1 : 1 + n] = v""",
        [(2, 2, 5, 4), (2, 2, 5, 4), (2, 3, 24)],
    ),
    "a value that is needed again": (
        1,
        "(mut a: [m d], x: [d]) -> [d]:\n    y = tanh(x)\n    a[2] = y\n    return y",
        [(4, 8), (8,)],
    ),
    "a strided window": (1, "(mut a: [9 d], x: [4 d]):\n    a[1::2] = x * 2", [(9, 8), (4, 8)]),
    "a window of the same tensor": (2, "(mut a: [n 8]):\n    a[1:] = a[:-1] + 1", [(300, 8)]),
}


@pytest.mark.parametrize("name", UPDATES)
def test_a_kernel_writes_into_an_update_unless_it_reads_there(name, each_plan):
    launches, text, shapes = UPDATES[name]
    ours = [guarded(torch.randn(shape)) for shape in shapes]
    theirs = [x.clone() for x in ours]
    got, launched = next(each_plan(shapescript.compile(f"fn f{text}", backend="cuda-interpreter").f, ours))
    torch.testing.assert_close((got, ours), (shapescript.compile(f"fn f{text}", backend="torch").f(*theirs), theirs))
    assert len(launched) == launches
