"""Random numbers: their distributions, their seeds, and their sameness on every backend."""

import functools

import numpy as np
import pytest
import torch

import shapescript

SOURCE = """
fn draws(n: size) -> ([n], f64[n], bf16[n], [2 n]) = uniform([n]), uniform(f64[n]), uniform(bf16[n]), normal([2 n])
fn noise(n: size) -> [n] = uniform([n])

fn places(n: size) -> [7 n]:
    rows = zeros([7 n])
    for t in 2:
        rows[2 * t] = noise(n)
        rows[2 * t + 1] = noise(n)
    rows[4:6] = [uniform([n]) for i in 2]
    rows[6] = uniform([n])
    return rows

fn dropped(x: [b n], p: float) -> [b n] = dropout(x * x, p)
fn total(x: [b n]) -> [] = sum(dropout(x, 0.5) * x)
fn inside(x: [b n]) -> ([], [b n]) = value_and_grad(total)(x)
fn pick(logits: [b v]) -> Index(v)[b] = categorical(logits, over=v)
"""


@functools.cache
def compiled(backend):
    return shapescript.compile(SOURCE, backend=backend)


def seeded(seed, function, *arguments):
    torch.manual_seed(seed)
    return function(*arguments)


@pytest.mark.parametrize("backend", ["native", "cuda-interpreter"])
def test_every_backend_draws_the_same_bits(backend):
    ours, oracle = compiled(backend), compiled("torch")
    (*got, normal), (*want, expected) = (seeded(1, module.draws, 100) for module in (ours, oracle))
    assert all(map(torch.equal, got, want))
    torch.testing.assert_close(normal, expected)
    assert torch.equal(seeded(2, ours.places, 9), seeded(2, oracle.places, 9))


def test_the_distributions():
    n = 200_000
    single, double, narrow, normal = (x.double() for x in seeded(0, compiled("native").draws, n))
    steps = (torch.arange(n) + 0.5) / n
    for uniform in (single, double, narrow + 2**-9, *torch.special.ndtr(normal)):
        assert uniform.min() >= 0 and uniform.max() < 1
        assert (uniform.sort().values - steps).abs().max() < 2 / n**0.5 + 2**-9  # Kolmogorov and Smirnov's test
    rows = torch.stack([single[1:], single[:-1], double[1:], *normal[:, 1:], *compiled("native").places(n - 1)])
    assert (rows.corrcoef() - torch.eye(len(rows))).abs().max() < 5 / n**0.5


def test_seeds():
    noise = compiled("native").noise
    first, second = seeded(3, noise, 8), noise(8)
    assert torch.equal(first, seeded(3, noise, 8)) and not torch.equal(first, second)
    dropped, x = compiled("native").dropped, np.ones((2, 50), np.float32)
    shapescript.manual_seed(4)
    first, second = dropped(x, 0.5), dropped(x, 0.5)
    shapescript.manual_seed(4)
    assert (dropped(x, 0.5) == first).all() and (first != second).any()


def test_dropout_draws_its_mask_again_for_the_gradient(backend):
    x, saved = torch.ones(20, 100, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (saved.append(t), t)[1], lambda t: t):
        y = seeded(0, compiled(backend).dropped, x, 0.75)
    assert set(y.unique().tolist()) == {0, 4} and abs(y.mean() - 1) < 0.15
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], 2 * y)
    assert backend == "torch" or all(t.data_ptr() == x.data_ptr() or t.numel() == 1 for t in saved)
    value, gradient = compiled(backend).inside(x.detach())
    assert value == gradient.sum() / 2 and set(gradient.unique().tolist()) == {0, 4}


def test_the_ends_of_dropout():
    dropped, x = compiled("native").dropped, torch.ones(3, 5)
    assert dropped(x, 0.0).eq(1).all() and dropped(x, 1.0).eq(0).all()
    with pytest.raises(shapescript.DomainError, match="from 0 to 1"):
        dropped(x, 1.5)


def test_categorical_follows_the_softmax():
    chances = torch.tensor([0.1, 0, 0.6, 0.3])
    picks = seeded(0, compiled("native").pick, chances.log().expand(40_000, 4))
    assert (picks.bincount() / len(picks) - chances).abs().max() < 0.01 and not (picks == 1).any()


def test_a_program_may_have_its_own_uniform():
    source = "fn f(x: [n]) -> [n] = uniform([x[i] for i in n])\nfn uniform(x: [n]) -> [n] = x + 1"
    assert shapescript.compile(source, backend="torch").f(torch.ones(1)) == 2
