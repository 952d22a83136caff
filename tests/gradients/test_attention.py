"""Attention, however it is spelt, trains in memory that is linear in its length."""

import functools
import math

import pytest
import torch

import shapescript
from shapescript.dialect import mlir, sizes
from shapescript.dialect.autodiff import entries as training
from shapescript.dialect.context import session
from shapescript.frontend import program
from shapescript.frontend.emit import to_ss
from shapescript.frontend.source import Source
from shapescript.lowering import pipeline
from shapescript.lowering.kernel.reading import read_kernel
from shapescript.lowering.linalg.shapes import Shapes

QKV = "(q: T[b n d], k: T[b m d], v: T[b m d]) -> T[b n d]"
SOURCE = f"""
dtype T = f32

fn scores(q: T[b n d], k: T[b m d]) -> T[b n m] = einsum(q, k: b n d, b m d -> b n m) |> scale(0.25)

fn hidden(s: T[b n m]) -> T[b n m] = masked_fill(s, !causal[n m], -inf)

fn builtin{QKV} = softmax(hidden(scores(q, k)), over=m) @ v

fn by_hand{QKV}:
    s = hidden(scores(q, k))
    e = exp(s - max(s, over=m))
    return (e / sum(e, over=m)) @ v

fn divided_last{QKV}:
    s = hidden(q @ rearrange(k, b m d -> b d m))
    e = exp(s - max(s, over=m))
    return (e @ v) / sum(e, over=m)

fn by_logarithms{QKV}:
    s = hidden(tanh(scores(q, k) / 5) * 5)
    return exp(s - logsumexp(s, over=m)) @ v

fn keys_first{QKV}:
    weights = softmax(einsum(k, q: b m d, b n d -> m b n), over=m)
    return einsum(v, weights: b m d, m b n -> b n d)

fn squared{QKV} = square(softmax(hidden(scores(q, k)), over=m)) @ v

fn gated{QKV} = sigmoid(hidden(scores(q, k))) @ v

fn two_parts{QKV}:
    s, t = scores(q, k), scores(q, v)
    peak = maximum(max(s, over=m), max(t, over=m))
    e, f = exp(s - peak), exp(t - peak)
    total = sum(e, over=m) + sum(f, over=m)
    return (e / total) @ v + (f / total) @ k

fn in_a_branch{QKV}:
    if b > 1:
        q = tanh(builtin(q, k, v))
    return q

fn padded(q: T[b n d], k: T[b m d], v: T[b m d], pad: T[b m]) -> T[b n d]:
    return softmax(masked_fill(scores(q, k), pad[:, None, :] > 1, -inf), over=m) @ v

fn biased(q: T[b H n d], k: T[b H m d], v: T[b H m d], slopes: T[H], keys: T[b m], heat: T[]) -> T[b H n d]:
    distance = (arange(n)[:, None] - arange(m)[None, :]) to T
    s = einsum(q, k: b H n d, b H m d -> b H n m) * heat - slopes[None, :, None, None] * abs(distance)[None, None] / 16
    return softmax(s + keys[:, None, None, :], over=m) @ v

fn with_sinks(q: T[b n d], k: T[b m d], v: T[b m d], sinks: T[b]) -> T[b n d]:
    s = hidden(scores(q, k))
    peak = maximum(max(s, over=m), sinks[:, None]) as T[b n]
    e = exp(s - peak)
    return (e / (sum(e, over=m) + exp(sinks[:, None] - peak))) @ v

fn grouped(q: T[b G n d], k: T[b m d], v: T[b m d]) -> T[b n G d]:
    s = einsum(q, k: b G n d, b m d -> b G n m) |> masked_fill(!causal[n m], -inf)
    return einsum(softmax(s, over=m), v: b G n m, b m d -> b n G d)

fn regrouped(q: T[b 2 n d], k: T[b m d], v: T[b m d]) -> T[b 2 n d]:
    s = einsum(q, k: b G n d, b m d -> (b G) n m)
    return einsum(rearrange(softmax(s, over=m), (b G) n m -> b G n m, G=2), v: b G n m, b m d -> b G n d)

fn one_head(q: T[n d], k: T[n d], v: T[n d]) -> T[n d] = softmax(einsum(q, k: n d, m d -> n m), over=m) @ v

fn layers(x: T[b n 16], w: T[2 16 48]) -> T[b n 16]:
    for i in 2:
        q, k, v = split(x @ w[i] * 0.25, b n (3 H d) -> b H n d, H=2)
        s = einsum(q, k: b H n d, b H m d -> b H n m) |> masked_fill(!causal[n m], -inf)
        x = x + einsum(softmax(s, over=m), v: b H n m, b H m d -> b n (H d))
    return x

fn twice(x: T[b n d], k: T[b n d]) -> T[b n d]:
    y = tanh(x)
    z = builtin(y, k, y)
    return builtin(z, k, z)

fn fixed(q: T[2 8192 16], k: T[2 8192 16], v: T[2 8192 16]) -> T[2 8192 16] = builtin(q, k, v)

fn best_match(q: T[b n d], k: T[b m d]) -> T[b n] = max(scores(q, k), over=m)

fn mlp(x: T[n d], up: T[d m], down: T[m d]) -> T[n d] = gelu(x @ up) @ down
"""
SIZES = {"b": 2, "H": 3, "G": 3, "n": 83, "m": 101, "d": 8}
# The functions whose masks let both kernels of the backward entry skip work, and the others.
CAUSAL = ["builtin", "by_hand", "divided_last", "by_logarithms", "gated", "with_sinks", "grouped", "layers"]
OTHERS = ["keys_first", "squared", "two_parts", "in_a_branch", "padded", "biased", "regrouped", "one_head", "twice"]


@functools.cache
def compiled(backend, dtype=torch.float32):
    name = {torch.float64: "f64", torch.float32: "f32", torch.bfloat16: "bf16"}[dtype]
    return shapescript.compile(SOURCE.replace("f32", name), backend=backend)


@functools.cache
def definitions():
    return program.check(Source("attention.ss", SOURCE)).main.functions


def parameters(name):
    """The axes of each."""
    signature = SOURCE.partition(f"fn {name}(")[2].partition(")")[0]
    return [part.partition("]")[0].split() for part in signature.split("[")[1:]]


def arguments(name, dtype=torch.float32, **changed):
    torch.manual_seed(0)
    shapes = [[int((SIZES | changed).get(axis, axis)) for axis in axes] for axes in parameters(name)]
    return [torch.randn(shape).to(dtype) for shape in shapes]


def trained(name, backend, values):
    values = [x.clone().requires_grad_() for x in values]
    result = getattr(compiled(backend, values[0].dtype), name)(*values)
    seed = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(result.dtype)
    return [result, *torch.autograd.grad(result, values, seed, materialize_grads=True)]


def check(name, backend, values, tolerance=2e-5):
    exact = trained(name, "torch", [x.double() for x in values])
    for found, wanted in zip(trained(name, backend, values), exact, strict=True):
        scale = wanted.nan_to_num(0, 0, 0).abs().max().item() if wanted.numel() else 0
        torch.testing.assert_close(found.double(), wanted, rtol=0, atol=tolerance * scale, equal_nan=True)


@pytest.mark.parametrize("name", ["by_logarithms", "layers", "keys_first", "squared", "two_parts", "biased", "grouped"])
@pytest.mark.sampled
def test_gradients_on_a_cpu(name):
    check(name, "native", arguments(name))


@pytest.mark.parametrize("name", ["by_hand", "gated"])
def test_gradients_of_the_cuda_kernels(name):
    check(name, "cuda-interpreter", arguments(name, b=1, n=70, m=90))


def test_gradients_on_tensor_cores():
    check("builtin", "cuda-interpreter", arguments("builtin", torch.bfloat16, b=1, n=150, m=170, d=16), tolerance=2e-2)


@pytest.mark.parametrize("backend", ["native", "cuda-interpreter"])
@pytest.mark.parametrize("changed", [{}, {"n": 150, "m": 90}, {"n": 0}, {"m": 0}, {"d": 0}, {"n": 1}], ids=str)
def test_more_keys_than_queries_rows_that_are_all_hidden_and_empty_axes(backend, changed):
    check("builtin", backend, arguments("builtin", b=1, **changed))


def test_a_row_that_a_tensor_hides_and_a_nan_spread_as_in_pytorch():
    q, k, v, pad = arguments("padded", b=3)
    pad[0], q[1, 5, 0] = 2, math.nan
    check("padded", "native", [q, k, v, pad])


def test_threads_change_no_bit():
    values, before, found = arguments("builtin", b=1, n=700, m=700), torch.get_num_threads(), []
    try:
        for threads in (1, 3, 7):
            torch.set_num_threads(threads)
            found.append(trained("builtin", "native", values))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(found, found[:1] * 3, rtol=0, atol=0)


def test_the_bytes_that_are_kept_grow_with_the_length():
    def kept(length):
        saved, values = [], [x.requires_grad_() for x in arguments("builtin", n=length, m=length)]
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.nbytes), lambda x: x):
            compiled("native").builtin(*values)
        return sum(saved)

    # The arguments, the output, and a maximum and a sum for each row.
    assert [kept(n) for n in (100, 400)] == [2 * n * (4 * 8 + 2) * 4 for n in (100, 400)]


def entries(name, device):
    """Of forward and of backward: how much faster than the length the largest tensor grows, and each kernel's limits."""
    wanted, found = range(len(parameters(name))), []
    with session():
        for make in (
            training.forward_entry,
            lambda module, wanted: training.backward_entry(module, wanted, [0]).module,
        ):
            module = make(to_ss.build(definitions()[name], (), name), wanted)
            symbols = [op for op in mlir.walk(module.operation) if op.name == "ss.symbol"]
            names = [mlir.text(op, "symbol") for op in symbols]
            module = pipeline.lower(module, device)
            (function,), shapes = mlir.functions(module), Shapes()
            for symbol, value in zip(names, list(function.arguments)[1:], strict=False):
                shapes.symbol(value, symbol)
            kernels = [op for op in mlir.walk(function) if op.name == "kernel.fused"]
            volumes = [sizes.product(shapes.of(result)) for op in kernels for result in op.results]
            powers = [
                sum(n for atom, n in term if str(atom.as_size) in ("n", "m")) for v in volumes for term, _ in v.terms
            ]
            found.append((max(powers), [int(read_kernel(op).masked is not None) for op in kernels]))
    return found


@pytest.mark.parametrize(
    ("name", "device"),
    [*((name, "cuda") for name in CAUSAL + OTHERS), *((name, "cpu") for name in ("builtin", "biased", "one_head"))],
)
@pytest.mark.sampled
def test_no_tensor_grows_with_the_square_of_the_length(name, device):
    (forward, early), (backward, both) = entries(name, device)
    assert forward == backward == 1
    if name in CAUSAL:
        assert (sum(early), sum(both)) == (1, 2)
    if name == "builtin":
        assert (early, both) == ([1], [1, 1])


def test_long_rows_of_a_known_size_stay_in_their_kernels():
    assert entries("fixed", "cpu") == [(0, [1]), (0, [1, 1])]


@pytest.mark.parametrize("name", ["mlp", "best_match"])
def test_a_layer_and_a_maximum_that_has_a_gradient_keep_their_products(name):
    with session():
        entry = training.backward_entry(to_ss.build(definitions()[name], (), name), [0, 1], [0])
    assert any(str(list(getattr(extra, "shape", ()))).endswith("n, m]") for extra in entry.extras)
