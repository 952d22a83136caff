"""Lists that are built, changed and returned, optional fields, the dtypes of structs, and `each`, on every backend."""

import numpy as np
import pytest
import torch

import shapescript

SOURCE = """
dim Depth = 3

struct Layer(d):
    weight: [d d]
    bias: [d] = 0.5

struct Net:
    layers: Layer(2)[Depth]
    steps: i64[]

fn run[T: float](x: T[d], layers: T Layer(d)[n]) -> T[d]:
    for layer in layers:
        x = layer.weight @ x + layer.bias
    return x

fn built(w: [2 2], at: int, stop: int) -> (Layer(2)[Depth], [2]):
    layers = [Layer(w * i) for i in Depth]
    for i in Depth:
        if i == stop:
            break
        if i > 0:
            layers[i].bias += layers[i - 1].bias
    layers[at].weight[0] = layers[at - 1].bias
    return layers, run(w[0], [layers[at], Layer(w, bias=w[1])])

fn descend(mut p: [...], gradient: [...], mut squares: [], rate: float) -> [...]:
    p -= rate * gradient
    squares += sum(gradient * gradient)
    return -gradient

fn loss(net: Net, x: [2]) -> [] = sum(run(x, net.layers))

fn step(mut net: Net, x: [2]) -> (Net, []):
    gradients, squares = grad(loss)(net, x), zeros([])
    negated = each(descend, net, gradients, squares, rate=0.5)
    net.steps += 1
    return negated, squares
"""


def test_a_list_is_built_changed_and_returned(backend):
    m, w = shapescript.compile(SOURCE, backend=backend), torch.tensor([[1.0, 2], [3, 4]])
    layers, y = m.built(w, -1, 2)
    assert isinstance(layers, list) and all(isinstance(layer, m.Layer) for layer in layers)
    assert [layer.bias.tolist() for layer in layers] == [[0.5, 0.5], [1, 1], [0.5, 0.5]]
    assert [layer.weight.tolist() for layer in layers] == [[[0, 0], [0, 0]], w.tolist(), [[1, 1], [6, 8]]]
    assert torch.equal(y, w @ (layers[2].weight @ w[0] + 0.5) + w[1])
    with pytest.raises(shapescript.DomainError, match="index 3 is out of range for an axis of size 3"):
        m.built(w, 3, 0)


def test_a_step_changes_every_tensor_in_place(backend):
    m, x = shapescript.compile(SOURCE, backend=backend), torch.randn(2)
    layers = [torch.nn.Linear(2, 2) for _ in range(3)]
    tensors = [p for layer in layers for p in layer.parameters()]
    gradients = torch.autograd.grad(torch.nn.Sequential(*layers)(x).sum(), tensors)
    want, net = [p.detach() - 0.5 * d for p, d in zip(tensors, gradients, strict=True)], m.Net(layers, torch.tensor(7))
    with torch.no_grad():
        negated, squares = m.step(net, x)
    torch.testing.assert_close(tensors, want)
    torch.testing.assert_close(negated.layers[1].bias, -gradients[3])
    torch.testing.assert_close(squares, sum(d.square().sum() for d in gradients))
    assert (net.steps, negated.steps) == (8, 7)


def test_an_absent_field_has_its_default(backend):
    m, x = shapescript.compile(SOURCE, backend=backend), torch.randn(3, dtype=torch.float64)
    layers = [torch.nn.Linear(3, 3, bias=has_bias, dtype=torch.float64) for has_bias in (False, True)]
    want = layers[1](layers[0](x) + 0.5)
    with torch.set_grad_enabled(backend == "native"):
        got = m.run(x, layers)
    torch.testing.assert_close(got, want)
    if got.requires_grad:
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), layers[0].weight) for y in (got, want)))
    with torch.no_grad():
        assert m.run(np.zeros(2), [m.Layer(np.eye(2)), {"weight": np.eye(2)}]).tolist() == [1, 1]
        with pytest.raises(shapescript.DTypeError, match=r"`layers\[0\].weight` of `run` should hold T = f64, got f32"):
            m.run(x, [{"weight": torch.eye(3)}])
        with pytest.raises(shapescript.ShapeError, match=r"`layers\[0\].weight` of `run` should be"):
            m.run(x, [{"weight": x}])


def test_a_checkpoint_may_lack_an_optional_field(tmp_path):
    m, path = shapescript.compile(SOURCE), tmp_path / "net.safetensors"

    def initial(key, shape):
        return None if key == "layers.1.bias" else torch.ones(shape, dtype=torch.int64 if key == "steps" else None)

    shapescript.save_weights(path, shapescript.init_weights(m.Net, initial), m.Net)
    net = shapescript.load_weights(path, m.Net)
    assert net.layers[1].bias is None and len(net.state_dict()) == 6
    with torch.no_grad():
        assert (
            torch.compile(m.run, backend="eager", fullgraph=True)(torch.zeros(2), net.layers).sum()
            == m.loss(net, torch.zeros(2))
            == 12
        )
