"""`grad` and `value_and_grad` inside a program."""

import pytest
import torch

import shapescript
from shapescript.frontend.program import analyse

SOURCE = """
struct Net(d):
    w: f64[1 d]
    b: f64[d]
    v: f64[d]
    steps: i64[]

fn u(t: f64[], net: Net(d)) -> f64[] = sum(tanh(net.w[0] * t + net.b) * net.v)

fn residual(net: Net(d), ts: f64[n]) -> f64[]:
    return mean([square(grad(grad(u))(ts[i], net) + u(ts[i], net)) for i in n])

fn step(net: Net(d), ts: f64[n]) -> (f64[], Net(d)) = value_and_grad(residual)(net, ts)

fn recurrent(w: f64[d d], x: f64[n d], ids: Index(n)[k]) -> f64[]:
    h = zeros(f64[d])
    for t in n:
        h = sin(h @ w + x[t])
        if sum(h) > 0:
            h = h * h
    return sum(cumsum(x[ids] @ w * h, over=k))

fn sharpness(w: f64[d d], x: f64[n d], ids: Index(n)[k]) -> f64[] = sum(square(grad(recurrent)(w, x, ids)))

fn second(w: f64[d d], x: f64[n d], ids: Index(n)[k]) -> f64[d d] = grad(sharpness)(w, x, ids)

fn cube(x: [... d]) -> [] = sum(x * x * x)

fn slope(x: [a b d]) -> [a b d] = grad(cube)(x)
"""


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def test_a_loss_with_a_second_derivative(backend):
    torch.manual_seed(0)
    w, b, v, ts = normal(1, 5), normal(5), normal(5), normal(7)
    y = torch.tanh(ts[:, None] * w + b)
    loss = (((-2 * y * (1 - y * y) * w * w + y) * v).sum(1) ** 2).mean()
    with torch.no_grad():
        net = {"w": w, "b": b, "v": v, "steps": torch.tensor(3)}
        value, gradient = shapescript.compile(SOURCE, backend=backend).step(net, ts)
    want = (loss, *torch.autograd.grad(loss, (w, b, v)), torch.tensor(0))
    torch.testing.assert_close((value, gradient.w, gradient.b, gradient.v, gradient.steps), want)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.long
def test_gradients_nest_through_loops_branches_and_lookups(backend):
    torch.manual_seed(0)
    w, x, ids, h = normal(3, 3), normal(4, 3), torch.tensor([2, 0, 2]), torch.zeros(3, dtype=torch.float64)
    for row in x:
        h = torch.sin(h @ w + row)
        h = h * h if h.sum() > 0 else h
    (first,) = torch.autograd.grad((x[ids] @ w * h).cumsum(0).sum(), w, create_graph=True)
    want = torch.autograd.grad(first.square().sum(), (w, x))
    module = shapescript.compile(SOURCE, backend=backend)
    torch.testing.assert_close(module.second(w.detach(), x.detach(), ids), want[0])
    torch.testing.assert_close(torch.autograd.grad(module.sharpness(w, x, ids), (w, x)), want)


def test_the_gradient_has_the_axes_of_the_argument(backend):
    x = torch.randn(2, 3, 4)
    torch.testing.assert_close(shapescript.compile(SOURCE, backend=backend).slope(x), 3 * x * x)


def test_a_program_may_have_its_own_grad():
    source = "fn grad(x: [n]) -> [n] = x + 1\nfn f(value_and_grad: [n]) -> [n] = grad(value_and_grad)"
    assert shapescript.compile(source, backend="torch").f(torch.ones(1)) == 2


@pytest.mark.parametrize(
    ("use", "message"),
    [
        ("grad(sum)(x)", "takes one of the program's own functions"),
        ("grad(total)", "gives a function"),
        ("grad(total, x)(x)", "takes the name of one function"),
        ("grad(grad(total))(x)", "its gradient is `[n]`"),
        ("grad(outside)(x)", "calls the `extern` `python`"),
        ("grad(counted)(arange(n))", "holds no float tensor"),
    ],
)
def test_what_has_no_derivative_is_refused(tmp_path, use, message):
    (path := tmp_path / "a.ss").write_text(f"""
extern fn python(x: [n]) -> [] = "torch.sum"
fn total(x: [n]) -> [] = sum(x)
fn outside(x: [n]) -> [] = python(x)
fn counted(x: i64[n]) -> [] = sum(x to f32)
fn f(x: [n]) -> [n] = {use}
""")
    (found,) = analyse(path).diagnostics
    assert found.code == "E0416" and message in found.message
