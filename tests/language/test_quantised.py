"""`std.q8`, `std.q4` and `shapescript.quantize`."""

import pytest
import torch
from torch import nn

import shapescript
from shapescript.commands import ssc

SOURCE = """
from std.q{bits} import Embedding, Linear, Projection, embed, linear, project, unembed

struct Block(d):
    up: Linear(d, 96)
    down: Projection(96, d)

struct Model(d):
    table: Embedding(11, d)
    blocks: Block(d)[2]
    scale: [d]

fn f(ids: Index(11)[b n], p: Model(64)) -> [b n 11]:
    x = embed(ids, p.table) * p.scale
    for block in p.blocks:
        x += project(tanh(linear(x, block.up)), block.down)
    return unembed(x, p.table)
"""
LAYER = """
from std.q{bits} import Linear, linear

fn one(x: [m 64], p: Linear(64, o)) -> [m o] = linear(x, p)
"""


def program(bits, **options):
    return shapescript.compile(SOURCE.format(bits=bits), **options)


def network():
    torch.manual_seed(0)
    blocks = [nn.ModuleDict({"up": nn.Linear(64, 96, bias=bool(i)), "down": nn.Linear(96, 64, False)}) for i in (0, 1)]
    model = nn.ModuleDict({"table": nn.Embedding(11, 64), "blocks": nn.ModuleList(blocks)})
    model.scale = nn.Parameter(torch.rand(64))
    return model


def widened(layer):
    """The weight that the layer stands for, as the manual describes its format, and each element's scale."""
    scale = layer.scale[..., None]
    codes = layer.weight if layer.scale.ndim == 1 else torch.cat([layer.weight % 16, layer.weight // 16], 2).int() - 8
    return (codes * scale).flatten(1), scale.expand(codes.shape).flatten(1).abs()


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("backend", ["native", "torch", "cuda-interpreter"])
@torch.no_grad()
def test_a_model_is_the_one_with_rounded_weights(bits, backend):
    m, model, ids = program(bits, backend=backend), network(), torch.arange(10).view(2, 5)
    quantised = shapescript.quantize(model, m.Model)
    for name, layer in model.named_modules():
        if hasattr(layer, "weight"):
            layer.weight.copy_(widened(quantised.get_submodule(name))[0])
    x = model.table(ids) * model.scale
    for block in model.blocks:
        x = x + block.down(block.up(x).tanh())
    torch.testing.assert_close(m.f(ids, quantised), x @ model.table.weight.T)


@pytest.mark.parametrize("bits", [8, 4])
def test_each_weight_is_rounded_to_the_nearest_code(bits):
    weight = torch.randn(5, 64, generator=torch.manual_seed(0)) * torch.tensor([1, 1e-20, 0, 1e20, -3])[:, None]
    given = weight.clone()
    rounded, step = widened(shapescript.quantize({"weight": given}, program(bits).Linear))
    assert torch.equal(given, weight)
    largest = weight.abs().view(5, 1 if bits == 8 else 2, -1).amax(2)
    torch.testing.assert_close(
        step[:, :: 64 if bits == 8 else 32], largest / (127 if bits == 8 else 8), atol=0, rtol=1e-6
    )
    is_clamped = (
        weight.abs() > 7.5 * step if bits == 4 else torch.tensor(False)
    )  # There is a code for -8, and none for 8.
    assert ((rounded - weight).abs() <= step * torch.where(is_clamped, 1, 0.5001)).all()


@pytest.mark.parametrize("bits", [8, 4])
def test_gradients_and_a_round_trip_through_files(bits, tmp_path):
    (path := tmp_path / "m.ss").write_text(LAYER.format(bits=bits))
    assert ssc([str(path), "--target", "cpu", "--arch", "native", "--grad"]) == 0
    m = shapescript.load(path.with_suffix(".ssx"))
    shapescript.save_weights(tmp_path / "w", shapescript.quantize(nn.Linear(64, 7), m.Linear), m.Linear)
    p, x = shapescript.load_weights(tmp_path / "w", m.Linear), torch.randn(3, 64, requires_grad=True)
    results = m.one(x, p), x @ widened(p)[0].T + p.bias
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), [x, p.scale, p.bias]) for y in results), rtol=1e-5, atol=1e-4
    )


@pytest.mark.parametrize("bits", [8, 4])
def test_a_layer_is_one_kernel(bits, tmp_path, capsys):
    (path := tmp_path / "m.ss").write_text(LAYER.format(bits=bits))
    assert ssc([str(path), "--target", "cpu", "--emit", "kernels"]) == 0
    assert capsys.readouterr().out.splitlines()[0].endswith(": 1 kernel")


@pytest.mark.parametrize(
    ("weight", "kind", "message"),
    [
        (torch.ones(2, 40), shapescript.ShapeError, "`Linear.weight` has rows of 40, .* groups of 32"),
        (torch.ones(64), shapescript.ShapeError, "should be a matrix"),
        (torch.ones(2, 2, 16).byte(), shapescript.DTypeError, "should be a tensor of floats, got torch.uint8"),
        (torch.full((2, 32), torch.nan), shapescript.DomainError, "holds a NaN"),
    ],
)
def test_a_weight_that_cannot_be_quantised(weight, kind, message):
    with pytest.raises(kind, match=message):
        shapescript.quantize({"weight": weight}, program(4).Linear)


def test_a_struct_with_nothing_to_quantise():
    with pytest.raises(shapescript.DTypeError, match="`Linear` has no quantised layer"):
        shapescript.quantize(nn.Linear(2, 2), shapescript.compile("from std.nn import Linear").Linear)
