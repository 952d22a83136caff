"""Running totals, `scan` with a function of the program's own, and `searchsorted`, on every backend."""

import math

import pytest
import torch

import shapescript

RECURRENCE = """
fn chain(a: f64[...], x: f64[...], next_a: f64[...], next_x: f64[...], gain = 1.0) -> (f64[...], f64[...]):
    return a * next_a, x * next_a * gain + next_x

fn states(a: f64[b t d], x: f64[b t d]) -> f64[b t d] = scan(chain, a, x, over=t, gain=1.0)[1]
"""


def stepwise(a, x):
    states = [torch.zeros(len(x), x.shape[2], dtype=x.dtype)]
    for t in range(x.shape[1]):
        states.append(states[-1] * a[:, t] + x[:, t])
    return torch.stack(states, 1)[:, 1:]


# These kernels are only interpreted, as compiling them is slow and other tests here do so.
@pytest.mark.parametrize("backend", ["native", "torch", "cuda-interpreter"])
def test_a_linear_recurrence(backend):
    states = shapescript.compile(RECURRENCE, backend=backend).states
    for length in (0, 1, 16, 35):
        a, x = torch.randn(2, 2, length, 3, dtype=torch.float64)
        torch.testing.assert_close(states(a, x), stepwise(a, x))


def test_the_gradient_of_a_scan():
    a, x = (torch.randn(2, 53, 3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    weights, states = torch.randn_like(x), shapescript.compile(RECURRENCE).states
    torch.testing.assert_close(*(torch.autograd.grad(f(a, x), [a, x], weights) for f in (states, stepwise)))


def test_a_scan_keeps_the_order_of_its_operands():
    source = "fn times(a: i64[k k], b: i64[k k]) -> i64[k k] = a @ b\nfn f(x: i64[40 2 2]) -> i64[40 2 2] = scan(times, x as [t=40 2 2], over=t)"
    x = torch.randint(1, 4, (40, 2, 2))
    products = [x[0]]
    for matrix in x[1:]:
        products.append(products[-1] @ matrix)
    assert torch.equal(shapescript.compile(source).f(x), torch.stack(products))


def test_running_products_and_maxima(backend):
    source = """
fn f(x: [n m], ids: i8[n m]) -> ([2 n m], i64[n m], i8[n m]):
    return stack(cumprod(x, over=m), cummax(x, over=n)), cumprod(ids, over=n), cummax(ids, over=m)
"""
    x, ids = -torch.rand(11, 19) - 0.5, torch.randint(-9, 3, (11, 19), dtype=torch.int8)
    x[3, 4], x[5, 9] = math.nan, 0
    want = torch.stack([x.cumprod(1), x.cummax(0).values]), ids.cumprod(0), ids.cummax(1).values
    torch.testing.assert_close(shapescript.compile(source, backend=backend).f(x, ids), want, equal_nan=True)


def test_searchsorted(backend):
    source = """
fn f(x: [b n], v: [b m], right: bool) -> (Index(n + 1)[b m], i64[b m], i64[]):
    return searchsorted(x, v, right=right), searchsorted(arange(5), v), searchsorted(x[0], 2)
"""
    f, v = shapescript.compile(source, backend=backend).f, torch.randint(-1, 7, (2, 9)).float()
    v[0, 0] = math.nan
    for length, right in ((0, False), (1, True), (8, False), (13, True)):
        x = torch.randint(6, (2, length)).float().sort().values
        want = torch.searchsorted(x, v, right=right), torch.searchsorted(torch.arange(5.0), v), (x[0] < 2).sum()
        torch.testing.assert_close(f(x, v, right), want)
