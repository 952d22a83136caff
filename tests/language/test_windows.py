"""Convolutions, pools, padding and resizing agree with PyTorch's own functions, and so do their gradients."""

import os
from random import Random

import pytest
import torch
import torch.nn.functional as F

import shapescript

AXES = ["h", "w", "d"]


def agree(source, twin, arguments, backend, tolerance=1e-9):
    print(source, [getattr(x, "shape", x) for x in arguments])
    tensors = [x.requires_grad_() for x in arguments if isinstance(x, torch.Tensor)]
    got, want = shapescript.compile(source, backend=backend).f(*arguments), twin(*arguments)
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)
    weights = torch.randn_like(want)
    gradients = [torch.autograd.grad(y, tensors, weights) for y in (got, want)]
    torch.testing.assert_close(*gradients, rtol=tolerance, atol=tolerance)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


class Options:
    """A seeded choice of options. Each size is written as a number, or is known only at run time."""

    def __init__(self, *seed):
        self.random = Random(str(seed))
        torch.manual_seed(self.random.getrandbits(32))
        self.rank = self.random.choice([1, 2, 2, 3])
        self.names, self.parameters, self.values = " ".join(AXES[: self.rank]), "", []
        self.over = f"over=({', '.join(AXES[: self.rank])})"

    def each(self, low, high):
        return [self.random.randint(low, high) for _ in range(self.rank)]

    def written(self, **options):
        def spell(value):
            if self.random.random() < 0.8:
                return str(value)
            self.parameters += f", s{len(self.values)}: size"
            self.values.append(value)
            return f"s{len(self.values) - 1}"

        return ", ".join(f"{name}=({', '.join(map(spell, values))})" for name, values in options.items())

    def result(self, lead):
        return f"f64[{lead} {' '.join(f'?{name}2' for name in AXES[: self.rank])}]"


def cases(count):
    count *= 20 if os.environ.get("SHAPESCRIPT_FUZZ") == "long" else 1
    return (
        [("native", seed) for seed in range(count)]
        + [("torch", seed) for seed in range(count)]
        + [("cuda-interpreter", 1)]
    )


@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
@pytest.mark.parametrize(("backend", "seed"), cases(5))
@pytest.mark.long(cases=r"cuda-interpreter-1-conv\]")
@pytest.mark.sampled
def test_a_convolution(name, backend, seed):
    p = Options(name, seed)
    groups, taken, made = p.random.choice([1, 1, 2, 3]), p.random.choice([1, 2, 6]), p.random.choice([1, 7, 19])
    window, options = (
        p.each(1, 3),
        {"stride": p.each(1, p.random.choice([1, 3])), "padding": p.each(0, 2), "dilation": p.each(1, 2)},
    )
    first = [made * groups, taken] if name == "conv" else [taken * groups, made]
    if name != "conv":
        options["output_padding"] = [p.random.randrange(step) for step in options["stride"]]
    x, weight, is_last = (
        normal(2, taken * groups, *p.each(5, 7 if p.rank == 3 or backend != "native" else 23)),
        normal(*first, *window),
        p.random.random() < 0.3,
    )
    call = f"{name}(x, weight, {p.over}, {p.written(**options, groups=[groups])}, channels=c)"
    if is_last:
        call = f"rearrange(x, b c {p.names} -> b {p.names} c) |> {call.replace('x, ', '')}"
        call += f" |> rearrange(b {'p q r'[: 2 * p.rank]} o -> b o {'p q r'[: 2 * p.rank]})"
    source = (
        f"fn f(x: f64[b c={taken * groups} {p.names}], weight: f64[{' '.join(map(str, weight.shape))}]{p.parameters})"
        f" -> {p.result('b ?o')} = {call}"
    )
    twin = getattr(F, f"{name}{p.rank}d")
    agree(source, lambda x, w, *_: twin(x, w, groups=groups, **options), [x, weight, *p.values], backend)


@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
@pytest.mark.parametrize(("backend", "seed"), cases(4))
@pytest.mark.long(cases=r"cuda-interpreter-1-max")
@pytest.mark.sampled
def test_a_pool(name, backend, seed):
    p = Options(name, seed)
    window, flags = p.each(1, 4), {"ceil_mode": p.random.random() < 0.5}
    options = {"stride": p.each(1, 3), "padding": [p.random.randint(0, size // 2) for size in window]}
    if name == "max_pool":
        options["dilation"] = p.each(1, 2)
    else:
        flags["count_include_pad"] = p.random.random() < 0.5
    words = "".join(f", {key}={str(value).lower()}" for key, value in flags.items())
    call = f"{name}(x, {p.written(size=window, **options)}, {p.over}{words})"
    source = f"fn f(x: f64[b c {p.names}]{p.parameters}) -> {p.result('b c')} = {call}"
    twin, with_ties = getattr(F, f"{name}{p.rank}d"), normal(2, 2, *p.each(7, 9)).round()
    agree(source, lambda x, *_: twin(x, window, **options, **flags), [with_ties, *p.values], backend)


def scaled(size, **options):
    return lambda x: F.interpolate(x, size, **options)


OTHERS = {
    "adaptive_avg_pool(x, (3, 4), over=(h, w))": lambda x: F.adaptive_avg_pool2d(x, (3, 4)),
    "adaptive_avg_pool(x, 1, over=(h, w))": lambda x: F.adaptive_avg_pool2d(x, 1),
    "adaptive_max_pool(x, (2, 9), over=(h, w))": lambda x: F.adaptive_max_pool2d(x, (2, 9)),
    "resize(x, (2 * h, 3), over=(h, w))": scaled((10, 3)),
    "resize(x, (8, 4), over=(h, w), mode=linear)": scaled((8, 4), mode="bilinear"),
    "resize(x, (1, 11), over=(h, w), mode=linear, align_corners=true)": scaled(
        (1, 11), mode="bilinear", align_corners=True
    ),
    "pad(x, (1, -2), (-1, 3), over=(h, w), value=1.5)": lambda x: F.pad(x, (-2, 3, 1, -1), value=1.5),
    "pad(x, (4, 1), (2, -1), over=(h, w), mode=reflect)": lambda x: F.pad(x, (1, -1, 4, 2), "reflect"),
    "pad(x, 6, 1, over=(h, w), mode=replicate)": lambda x: F.pad(x, (6, 1, 6, 1), "replicate"),
    "pad(x, (5, 0), 2, over=(h, w), mode=circular)": lambda x: F.pad(x, (0, 2, 5, 2), "circular"),
}


@pytest.mark.long(cases=r"cuda")
def test_padding_resizing_and_adaptive_pools(backend):
    results = ", ".join(f"f64[b c ?h{i} ?w{i}]" for i in range(len(OTHERS)))
    x = normal(2, 2, 5, 7).round().requires_grad_()
    got = shapescript.compile(f"fn f(x: f64[b c h w]) -> ({results}) = {', '.join(OTHERS)}", backend=backend).f(x)
    want = [twin(x) for twin in OTHERS.values()]
    torch.testing.assert_close(dict(zip(OTHERS, got, strict=True)), dict(zip(OTHERS, want, strict=True)))
    weights = list(map(torch.randn_like, want))
    torch.testing.assert_close(*(torch.autograd.grad(ys, x, weights) for ys in (got, want)))


def test_windows_are_new_last_axes(backend):
    source = "fn f(x: f64[n d]) -> f64[?k d 3] = windows(x, 3, over=n, stride=2, padding=1, dilation=2)"
    agree(source, lambda x: F.pad(x, (0, 0, 1, 1)).unfold(0, 5, 2)[..., ::2], [normal(8, 2)], backend)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((4, 2, 1, 1), "an axis has 2 elements with its padding, but a window spans 3"),
        ((4, 5, 0, 1), "`stride` is 0, but must be at least 1"),
        ((4, 5, 1, 4), "6 channels cannot be divided into 4 groups"),
        ((5, 5, 1, 2), "the input has 5 channels, but the weight takes 8"),
    ],
)
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_options_that_do_not_fit_are_errors(backend, arguments, message):
    source = "fn f(x: [c n], k: [o i 3], s: size, g: size) -> [o ?m] = conv(x, k, over=n, stride=s, groups=g)"
    channels, length, *options = arguments
    with pytest.raises(shapescript.ShapeError, match=message):
        shapescript.compile(source, backend=backend).f(torch.ones(channels, length), torch.ones(6, 4, 3), *options)
