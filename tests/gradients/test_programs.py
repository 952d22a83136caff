"""Gradients through loops, branches, structs, lists and externs are those of the PyTorch backend."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import shapescript

SOURCE = """
struct Layer:
    weight: [12 12]
    shift: [12]

struct Net(depth):
    layers: Layer[depth]
    gain: [12]

struct Tower(depth):
    nets: Net(depth)[2]

extern fn noisy(x: [n], gain: float) -> ([n], [?k]) = "gradients_externs.noisy"

fn recurrent(x: [b n 12], w: [12 12]) -> [b n 12]:
    h, states, fade = zeros([b 12]), zeros([b n 12]), 1.0
    for t in n:
        gate, news = x[:, t] + h @ w |> split(b (2 u) -> b u)
        h = concat(sigmoid(gate), tanh(news), over=u) * fade as [b 12]
        states[:, t] = h
        fade = fade * 0.9
    return states

fn in_place(x: [b n 12], w: [12 12]) -> [b n 12]:
    for t in max(n - 1, 0):
        x[:, t + 1] = tanh(x[:, t] @ w + x[:, t + 1])
    return x

fn until(x: [b n 12], w: [12 12]) -> [b n 12]:
    for t in 50:
        x = x @ w * 0.3
        if sum(x * x) < 1:
            break
        x = sin(x)
    return x

fn nested(x: [b n 12], w: [12 12]) -> [12]:
    total = w[0]
    for i in n:
        for j in i + 1:
            if j > 1:
                break
            total = tanh(total @ w + sum(x[:, j : i + 1], over=b)[0])
        if i % 2 == 0:
            row = x[:, i]
            total = total * sum(row[row > 0])
    return total

fn branching(x: [b n 12], w: [12 12]) -> ([b n 12], [?k]):
    picked = x[x > 0.5]
    if b > 1:
        x = exp(x @ w) * sum(picked)
    return x, picked * picked

fn listed(x: [b 12], tower: Tower(depth)) -> [b 12]:
    for net in tower.nets:
        for layer in net.layers:
            x = tanh(x @ layer.weight + layer.shift) * net.gain
    return x * tower.nets[1].gain

fn external(x: [b n 12], w: [12 12]) -> [12]:
    h, few = noisy(w[0], 1.5)
    for t in n:
        y, more = noisy(h @ w + sum(x[:, t], over=b), 0.5)
        h = sin(y) * cos(sum(more)) + sum(few)
    return h

fn running(x: [b n 12], w: [12 12], mut average: [12]) -> [b n 12]:
    y = x @ w * average
    average = average * 0.5 + reduce(y, b n d -> d, sum)
    return y
"""
EXTERNS = """
import torch
scale = torch.nn.Parameter(torch.tensor(2.0))
def noisy(x, gain):
    return torch.dropout(x.mul_(gain), 0.3, True) * scale, x[x > 0]
"""


@pytest.fixture(scope="module")
def modules():
    return {name: shapescript.compile(SOURCE, backend=name) for name in ("native", "torch", "cuda-interpreter")}


def outcome(function, arguments):
    """The results, and then the gradient of each tensor."""
    arguments = tree_map(lambda x: x.clone().requires_grad_(), arguments)
    torch.manual_seed(1)
    results = tree_leaves(function(*arguments))
    sum(((y * torch.randn_like(y)).sum() for y in results), torch.zeros((), requires_grad=True)).backward()
    return results, [torch.zeros_like(x) if x.grad is None else x.grad for x in tree_leaves(arguments)]


def sequence(b, n):
    torch.manual_seed(0)
    return [torch.randn(b, n, 12), torch.randn(12, 12) / 3]


def close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "backend"),
    [(name, "native") for name in ("recurrent", "in_place", "until", "nested", "branching")]
    + [("until", "cuda-interpreter")],
)
@pytest.mark.sampled
def test_control_flow(modules, name, backend):
    for arguments in (sequence(2, 4), sequence(1, 1), sequence(0, 2), sequence(2, 0)):
        close(*(outcome(getattr(modules[b], name), arguments) for b in (backend, "torch")))


@pytest.mark.parametrize("backend", ["native", "cuda-interpreter"])
def test_structs_and_lists(modules, backend):
    def net(depth):
        layers = [{"weight": torch.randn(12, 12) / 3, "shift": torch.randn(12)} for _ in range(depth)]
        return {"layers": layers, "gain": torch.randn(12)}

    for depth in (3, 1):
        arguments = [torch.randn(2, 12), {"nets": [net(depth), net(depth)]}]
        close(*(outcome(modules[b].listed, arguments) for b in (backend, "torch")))


def test_an_extern_runs_once_and_its_own_parameters_learn(modules, tmp_path, monkeypatch):
    (tmp_path / "gradients_externs.py").write_text(EXTERNS)
    monkeypatch.syspath_prepend(tmp_path)
    from gradients_externs import scale

    def with_scale(function):
        scale.grad = None
        return outcome(function, sequence(2, 3)), scale.grad

    want = with_scale(modules["torch"].external)
    close(with_scale(modules["native"].external), want)
    close(with_scale(torch.compile(modules["native"].external, backend="aot_eager", fullgraph=True)), want)


def test_a_mut_argument_is_read_as_it_was(modules):
    def with_average(function):
        average = torch.linspace(1, 2, 12)
        return outcome(lambda x, w: function(x, w, average), sequence(2, 3)), average

    want = with_average(modules["torch"].running)
    close(with_average(modules["native"].running), want)
    close(with_average(torch.compile(modules["native"].running, backend="aot_eager", fullgraph=True)), want)
