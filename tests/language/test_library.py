"""The standard library against `torch.nn` and `torch.optim`. The examples' tests compile more of it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shapescript
from shapescript.frontend.program import analyse
from shapescript.frontend.search import LIBRARY
from shapescript.frontend.source import Source

X = torch.randn(2, 6, 5, 7, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
H, C = X[:, 0, 1, :3], X[:, 0, 2, :3]
# Each has the struct, the module, an expression over `x: [2 6 5 7]`, `h, c: [2 3]` and `p`, and what it must equal.
LAYERS = {
    "linear": ("Linear(7, 3)", nn.Linear(7, 3, bias=False), "linear(x, p)", lambda m: m(X)),
    "project": ("Projection(7, 3)", nn.Linear(7, 3, bias=False), "project(x, p)", lambda m: m(X)),
    "embed unembed": (
        "Embedding(7, 3)",
        nn.Embedding(7, 3),
        "unembed(embed(argmax(x, over=w), p), p)",
        lambda m: m(X.argmax(3)) @ m.weight.T,
    ),
    "layernorm": ("LayerNorm(7)", nn.LayerNorm(7), "layernorm(x, p)", lambda m: m(X)),
    "rmsnorm": ("RMSNorm(7)", nn.RMSNorm(7, eps=0.1), "rmsnorm(x, p, eps=0.1)", lambda m: m(X)),
    "groupnorm": ("GroupNorm(6)", nn.GroupNorm(2, 6), "groupnorm(x, p, 2)", lambda m: m(X)),
    "batchnorm batchnorm_training": (
        "BatchNorm(6)",
        nn.BatchNorm2d(6),
        "batchnorm_training(x, p)[0] + batchnorm(x, batchnorm_training(x, p)[1])",
        lambda m: m(X) + m.eval()(X),
    ),
    "conv1d": (
        "Conv1d(2, 3, 2)",
        nn.Conv1d(6, 3, 2, 2, 1, 2, 3),
        "conv1d(x[:, :, 0], p, 2, 1, 2, 3)",
        lambda m: m(X[:, :, 0]),
    ),
    "conv2d": ("Conv2d(3, 4, 3)", nn.Conv2d(6, 4, 3, 2, 1, groups=2), "conv2d(x, p, 2, 1, groups=2)", lambda m: m(X)),
    "conv3d": ("Conv3d(2, 3, 2)", nn.Conv3d(2, 3, 2, 2, 1), "conv3d(x[None], p, 2, 1)", lambda m: m(X[None])),
    "conv_transpose2d": (
        "ConvTranspose2d(6, 2, 3)",
        nn.ConvTranspose2d(6, 2, 3, 2, 1, 1),
        "conv_transpose2d(x, p, 2, 1, 1)",
        lambda m: m(X),
    ),
    "lstm_cell": (
        "LSTMCell(7, 3)",
        nn.LSTMCell(7, 3),
        "lstm_cell(x[:, 0, 0], h, c, p)[1]",
        lambda m: m(X[:, 0, 0], (H, C))[1],
    ),
    "gru_cell": ("GRUCell(7, 3)", nn.GRUCell(7, 3), "gru_cell(x[:, 0, 0], h, p)", lambda m: m(X[:, 0, 0], H)),
    "lstm": (
        "LSTM(7, 3)",
        nn.LSTM(7, 3, batch_first=True),
        "lstm(x[:, 0], h, c, p)[0]",
        lambda m: m(X[:, 0], (H[None], C[None]))[0],
    ),
    "gru": (
        "GRU(7, 3)",
        nn.GRU(7, 3, batch_first=True, bias=False),
        "gru(x[:, 0], h, p)[0]",
        lambda m: m(X[:, 0], H[None])[0],
    ),
    "masked_attention": (
        "Linear(7, 7)",
        nn.Linear(7, 7),
        "masked_attention(x, x, x, x[:, 0, :, 0] > -1)",
        lambda m: F.scaled_dot_product_attention(X, X, X, (X[:, 0, :, 0] > -1)[:, None, None]),
    ),
}


@pytest.mark.parametrize("name", ["nn", "optim", "q4", "q8", "sample"])
def test_the_library_is_right_for_every_dtype(name):
    """A program checks only what it uses of it."""
    assert analyse(LIBRARY / f"std/{name}.ss").diagnostics == []


def test_an_unknown_part_is_answered_with_the_known_ones():
    (found,) = analyse(Source("f.ss", "from std.layers import linear")).diagnostics
    assert found.help == "the standard library has `std.nn`, `std.optim`, `std.q4`, `std.q8`, `std.sample`"


@pytest.mark.parametrize(
    ("names", "backend"),
    [*((names, "torch") for names in LAYERS), *((names, "native") for names in ("groupnorm", "conv2d", "gru"))],
)
@torch.no_grad()
def test_a_layer_is_pytorchs(names, backend):
    struct, module, expression, reference = LAYERS[names]
    module = copy.deepcopy(module).double()
    for parameter in module.parameters():
        parameter.normal_()
    want = reference(copy.deepcopy(module))
    source = f"""
from std.nn import {struct.partition("(")[0]}, {", ".join(names.split())}
fn f(x: f64[2 6 5 w=7], h: f64[2 3], c: f64[2 3], p: f64 {struct}) -> f64{list(want.shape)} = {expression}
"""
    torch.testing.assert_close(shapescript.compile(source, backend=backend).f(X, H, C, module), want)


def test_the_optimisers_are_pytorchs():
    source = """
from std.nn import Linear
from std.optim import adamw, add_squares, clip, sgd, sgd_momentum, zeros_like

fn train(p: Linear(i, o), raw: Linear(i, o)) -> Linear(i, o)[3]:
    m, v, velocity, squares = each(zeros_like, p), each(zeros_like, p), each(zeros_like, p), zeros([])
    each(add_squares, raw, squares)
    gradients, trained = each(clip, raw, squares, 0.5), [p, p, p]
    for step in range(1, 4):
        each(sgd, trained[0], gradients, 0.1, 0.2)
        each(sgd_momentum, trained[1], gradients, velocity, 0.1, weight_decay=0.2, nesterov=true)
        each(adamw, trained[2], gradients, m, v, step, lr=0.1)
    return trained
"""
    start, raw = (nn.Linear(4, 3).requires_grad_(False) for _ in range(2))
    optimisers = [
        lambda p: torch.optim.SGD(p, 0.1, weight_decay=0.2),
        lambda p: torch.optim.SGD(p, 0.1, 0.9, weight_decay=0.2, nesterov=True),
        lambda p: torch.optim.AdamW(p, 0.1),
    ]
    for got, make in zip(shapescript.compile(source).train(start, raw), optimisers, strict=True):
        layer = copy.deepcopy(start)
        layer.weight.grad, layer.bias.grad, optimiser = raw.weight.clone(), raw.bias.clone(), make(layer.parameters())
        nn.utils.clip_grad_norm_(layer.parameters(), 0.5)
        for _ in range(3):
            optimiser.step()
        torch.testing.assert_close((got.weight, got.bias), (layer.weight, layer.bias))


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_sampling(backend):
    source = """
from std.sample import sample
fn f(logits: [b v], temperature: float, k: size, p: float) -> i64[b] = sample(logits, temperature, k, p)
"""
    f = shapescript.compile(source, backend=backend).f
    logits = torch.tensor([0.1, 0.4, 0.05, 0.3, 0.15]).log().expand(4000, 5)
    torch.manual_seed(0)
    for options, weights in {
        (0.0, 0, 1.0): [0, 1, 0, 0, 0],
        (0.5, 9, 1.0): [4, 64, 1, 36, 9],
        (1.0, 3, 1.0): [0, 8, 0, 6, 3],
        (1.0, 0, 0.5): [0, 4, 0, 3, 0],
        (1.0, 0, 0.0): [0, 1, 0, 0, 0],
    }.items():
        shares, want = f(logits, *options).bincount(minlength=5) / 4000, torch.tensor(weights) / sum(weights)
        assert (shares - want).abs().max() < 0.03 and torch.equal(shares > 0, want > 0)
