"""Work that the compiler leaves out: half of a symmetric product, inserted zeros, and most of a sort for `topk`."""

import pytest
import torch
import torch.nn.functional as F
from guarded import guard_new_tensors, guarded

import shapescript
from shapescript import compiler
from shapescript.frontend import program
from shapescript.frontend.source import Source


def stage_of(text, stage):
    function = program.check(Source("f.ss", text)).main.functions["f"]
    return compiler.show_stage(stage, [(function, (), None)], "cpu", "x86-64-v4", "")


def whole_numbers(*shape):
    """Their products and sums are exact, in any order."""
    return guarded(torch.randint(-4, 5, shape).float())


# Whether it is symmetric, the function, its twin, and the shapes of its arguments.
PRODUCTS = {
    "rows": (True, "(x: [m k]) -> [m m] = einsum(x, x: i k, j k -> i j)", lambda x: x @ x.T, [(301, 259), (5, 3)]),
    "columns, in a batch, with an epilogue": (
        True,
        "(x: [b k m]) -> [b m m] = relu(einsum(x, x: b k i, b k j -> b i j) - k)",
        lambda x: (x.mT @ x - x.shape[1]).relu(),
        [(2, 270, 411), (1, 300, 9)],
    ),
    "a bias along one axis": (
        False,
        "(x: [m k]) -> [m m] = einsum(x, x: i k, j k -> i j) + x[:, 0][None]",
        lambda x: x @ x.T + x[:, 0],
        [(301, 259)],
    ),
    "a square": (False, "(x: [m m]) -> [m m] = einsum(x, x: i k, k j -> i j)", lambda x: x @ x, [(260, 260)]),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_symmetric_products(name):
    is_symmetric, text, twin, shapes = PRODUCTS[name]
    assert ("one triangle" in stage_of(f"fn f{text}", "kernels")) == is_symmetric
    for x in (whole_numbers(*shape) for shape in shapes):
        assert torch.equal(shapescript.compile(f"fn f{text}").f(x), twin(x))


@pytest.mark.parametrize(
    ("stride", "taps", "before", "flips"), [(2, 3, 1, True), (3, 2, 4, False), (2, 4, 0, False), (4, 7, 6, True)]
)
@pytest.mark.parametrize("backend", ["native", "cuda-interpreter"])
@pytest.mark.long(cases=r"interpreter-[34]")
def test_zeros_between_the_elements_are_not_multiplied(stride, taps, before, flips, backend, monkeypatch):
    length, tap = f"({stride}*n + {before + 1})", f"{taps - 1} - u" if flips else "u"
    text = f"""fn f(x: [b c n], k: [c 17 {taps}]) -> [b 17 {length}]:
    p = zeros([b c ({length} + {taps - 1})])
    p[:, :, {before} : {stride}*n + {before} : {stride}] = x
    return [sum([p[a, q, i + u] * k[q, o, {tap}] for q in c, u in {taps}]) for a in b, o in 17, i in {length}]"""
    assert f"static_strides = array<i64: 1, 1, {stride}>" not in (fused := stage_of(text, "fused"))
    assert f"[1, 1, {stride}]" not in fused
    guard_new_tensors(monkeypatch)
    for n in (13, 1, 0):
        x, k = whole_numbers(2, 3, n), whole_numbers(3, 17, taps)
        spread = torch.zeros(2, 3, stride * n + before + taps)
        spread[:, :, before : stride * n + before : stride] = x
        wanted = F.conv1d(spread, (k.flip(2) if flips else k).transpose(0, 1))
        assert torch.equal(shapescript.compile(text, backend=backend).f(x, k), wanted)


@pytest.mark.parametrize(
    ("taps", "stride", "padding", "extra"),
    [((3, 3), (2, 2), 1, 1), ((4, 1), (3, 2), 0, 0), ((2, 5), (1, 4), 1, 0), ((7, 2), (2, 3), 1, 1)],
)
@pytest.mark.long(cases=r"taps[23]")
def test_each_phase_of_a_transposed_convolution_is_a_product(taps, stride, padding, extra):
    options = f"stride={stride}, padding={padding}, output_padding={extra}"
    text = f"fn f(x: [b 3 h w], k: [3 18 {taps[0]} {taps[1]}]) -> [b 18 ?y ?z] = "
    function = shapescript.compile(f"{text}conv_transpose(x, k, over=(h, w), {options})").f
    for side in (5, 8):
        x, k = whole_numbers(2, 3, side, 7), whole_numbers(3, 18, *taps)
        assert torch.equal(function(x, k), F.conv_transpose2d(x, k, None, stride, padding, extra))


def test_the_gradient_of_a_strided_convolution_with_many_channels():
    text = "fn f(x: [b 16 h w], k: [5 16 3 3]) -> [b 5 ?y ?z] = conv(x, k, over=(h, w), stride=2, padding=1)"
    x, k = whole_numbers(2, 16, 9, 12).requires_grad_(), whole_numbers(5, 16, 3, 3)
    results = shapescript.compile(text).f(x, k), F.conv2d(x, k, None, 2, 1)
    assert torch.equal(*(torch.autograd.grad(y, x, results[1].detach())[0] for y in results))


def test_topk_keeps_the_first_of_equal_elements():
    function = shapescript.compile("fn f(x: [b n], k: size) -> ([b k], i64[b k]) = topk(x, k, over=n)").f
    for n, k in [(1, 1), (9, 0), (17, 17), (35, 8), (1000, 128), (129, 129), (1000, 600), (2064, 129), (5000, 200)]:
        x = torch.stack([whole_numbers(n), torch.randn(n), torch.arange(n) / 2, -torch.arange(n) / 2, torch.ones(n)])
        values, places = x.sort(descending=True, stable=True)
        torch.testing.assert_close(function(guarded(x), k), (values[:, :k], places[:, :k]), rtol=0, atol=0)


def test_a_long_sort_of_keys_that_use_every_bit():
    x = torch.cat([torch.tensor([2**63 - 1, -(2**63), 0, 0]), torch.randint(-(2**63), 2**63 - 1, [300])])
    got = shapescript.compile("fn f(x: i64[n]) -> (i64[n], i64[n]) = sort(x)").f(guarded(x))
    torch.testing.assert_close(got, tuple(x.sort(stable=True)), rtol=0, atol=0)
