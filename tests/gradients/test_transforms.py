"""Higher derivatives, forward mode and `torch.func`, against the same model in PyTorch."""

import functools

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

import shapescript
from shapescript.commands import ssc

SOURCE = """
struct Layer:
    weight: f64[3 3]

fn net(x: f64[... 3], layers: Layer[l], unused: f64[], gain: float) -> f64[... 3]:
    for layer in layers:
        x = gelu(x @ layer.weight)
    return x * gain

fn wave[T: float](x: T[n]) -> (T[], i64[]) = sum(sin(x) * cumsum(x)), argmax(x)
fn noisy(x: [n]) -> [n] = x + uniform([n])
fn positive(x: [n]) -> [?k] = x[x > 0] ** 3
"""


@functools.cache
def compiled(backend="native"):
    return shapescript.compile(SOURCE, backend=backend)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def net(x, first, second, unused):
    return compiled().net(x, [{"weight": first}, {"weight": second}], unused, 2.0)


def twin(x, first, second, unused):
    return torch.nn.functional.gelu(torch.nn.functional.gelu(x @ first) @ second) * 2


def penalty(f, *arguments):
    inputs = [x.clone().requires_grad_() for x in arguments]
    gradients = torch.autograd.grad(f(*inputs).square().sum(), inputs[:2], create_graph=True)
    return torch.autograd.grad(sum(d.square().sum() for d in gradients), inputs[:3])


def dual(f, x, first, *rest):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x + 1), forward_ad.make_dual(first, first), *rest))[1]


USES = {
    "create_graph": penalty,
    "dual": dual,
    "jvp": lambda f, *a: func.jvp(f, a, a),
    "grad": lambda f, *a: func.grad(lambda *b: f(*b).sum(), (0, 2, 3))(*a),
    "vmap": lambda f, x, w, *a: func.vmap(f, (1, 0, None, None))(x, torch.stack([w, -w, w * 2, w]), *a),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.sampled
def test_a_model_with_a_list(use):
    torch.manual_seed(0)
    arguments = normal(2, 4, 3), normal(3, 3), normal(3, 3), normal()
    torch.testing.assert_close(USES[use](net, *arguments), USES[use](twin, *arguments))


@pytest.mark.parametrize(
    ("backend", "use"),
    [
        ("native", func.hessian),
        ("native", lambda f: func.jacrev(func.jacrev(f))),
        ("native", lambda f: lambda x: func.vmap(func.vmap(func.grad(f)))(x * normal(2, 3, 1))),
        ("cuda-interpreter", func.hessian),
    ],
)
@pytest.mark.sampled
def test_transforms_nest(backend, use):
    found = []
    for f in (lambda x: compiled(backend).wave(x)[0], lambda x: (x.sin() * x.cumsum(0)).sum()):
        torch.manual_seed(0)
        found.append(use(f)(normal(5)))
    torch.testing.assert_close(*found)


def test_vmap_decides_whether_rows_share_their_random_numbers():
    same, different = (func.vmap(compiled().noisy, randomness=x)(torch.zeros(2, 4)) for x in ("same", "different"))
    assert torch.equal(*same) and not torch.equal(*different)


def test_what_cannot_be_transformed_says_why(tmp_path):
    x = torch.ones(3, requires_grad=True)
    (gradient,) = torch.autograd.grad(compiled().positive(x).sum(), x, create_graph=True)
    assert gradient.tolist() == [3, 3, 3]
    with pytest.raises(NotImplementedError, match="the shape of its result depends on values"):
        gradient.sum().backward()
    (path := tmp_path / "a.ss").write_text("fn f(x: [n]) -> [n] = x * x")
    assert ssc([str(path), "--target", "cpu", "--arch", "native", "--grad"]) == 0
    with pytest.raises(NotImplementedError, match=r"load the \.ss file"):
        func.vmap(shapescript.load(path.with_suffix(".ssx")).f)(torch.ones(2, 3))
