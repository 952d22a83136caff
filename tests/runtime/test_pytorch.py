"""A compiled function goes where a PyTorch function goes."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import shapescript

SOURCE = """
struct Layer:
    weight: [3 3]

struct Net:
    layers: Layer[2]

struct Summary:
    total: []
    count: int

fn layer(x: [... 3], w: [3 3], gain = 2.0) -> [... 3] = tanh(x @ w) * gain

fn net(x: [b 3], p: Net) -> [b 3]:
    for each in p.layers:
        x = layer(x, each.weight)
    return x

fn positive(x: [n]) -> ([?k], [?k 2]):
    kept = x[x > 0]
    return kept * kept, repeat(kept, k -> k 2)

fn blocks(x: [n m], more: size) -> [cdiv(n, 8) (m + more)] = zeros([cdiv(n, 8) (m + more)])
fn summary(x: [n], twice: bool) -> Summary = Summary(total=sum(x) * (1 + twice), count=n)
fn mixed[T: float](a: T[n], b: T[n]) -> (T[n], f64[]) = a * b, sum(a to f64)
fn both(x: [n]) -> ([], [n]) = sum(x), sqrt(x)
fn checked(x: Pos[n]) -> [n] = log(x)

fn push(mut cache: [n 3], row: [3], at: int) -> []:
    cache[at] = row
    return sum(cache)
"""


@pytest.fixture(scope="module")
def m():
    return shapescript.compile(SOURCE)


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def layer(x, w, gain=2.0):
    return torch.tanh(x @ w) * gain


def with_gradients(function, *arguments):
    result = function(*arguments)
    return result, torch.autograd.grad(result.square().sum(), [x for x in arguments if x.requires_grad])


class Model(torch.nn.Module):
    def __init__(self, m):
        super().__init__()
        self.net, self.positive = m.net, m.positive
        self.weights = shapescript.init_weights(m.Net, lambda key, shape: torch.randn(shape))

    def forward(self, x):
        return self.positive(self.net(x.sin(), self.weights).flatten())[1] + 1


def test_gradients_have_the_arguments_own_shapes_and_dtypes(m):
    x, w = torch.randn(3, 4, 2, dtype=torch.float64).permute(2, 1, 0).requires_grad_(), leaf(3, 3)
    want = with_gradients(lambda x, w: layer(x.float(), w).add_(1), x, w)
    torch.testing.assert_close(with_gradients(lambda x, w: m.layer(x, w).add_(1), x, w), want, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(with_gradients(lambda w: m.layer(w, w), w), with_gradients(lambda w: layer(w, w), w))


def test_a_result_that_is_not_used_adds_nothing(m):
    x = torch.zeros(2, requires_grad=True)  # The root's slope is infinite here.
    m.both(x)[0].backward()
    assert x.grad.tolist() == [1, 1]


def test_modes_without_gradients(m):
    x, w = leaf(2, 3), leaf(3, 3)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            for _ in range(2):
                assert not m.layer(x, w).requires_grad
                assert m.push(torch.zeros(2, 3), torch.ones(3), 1) == 3


def test_what_cannot_be_differentiated_is_never_a_silent_zero(m):
    x, w = leaf(2, 3), leaf(3, 3)
    with pytest.raises(NotImplementedError, match="it has a `mut` parameter"):
        torch.vmap(lambda row: m.push(torch.zeros(2, 3), row, 1))(x.detach())
    with pytest.raises(shapescript.DeviceError, match="is batched"):
        torch.autograd.functional.jacobian(lambda x: m.layer(x, w), x, vectorize=True)


def test_a_call_on_constants_works_inside_a_transform(m):
    x, w = torch.rand(2, 3, 3)
    want = m.layer(x, w)
    torch.testing.assert_close(torch.func.grad(lambda y: (m.layer(x, w) * y).sum())(x), want)
    torch.testing.assert_close(torch.func.functionalize(lambda y: m.layer(x, w) + y)(x), want + x)


def test_an_input_that_changes_before_backward_is_caught(m):
    w = leaf(3, 3)
    for change in (lambda x: x.add_(1), lambda x: m.push(x, torch.ones(3), 0), lambda x: m.push(x, torch.ones(3), 1)):
        y = m.layer(x := torch.rand(2, 3), w)
        change(x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()
    y = m.layer(x, w)
    x.untyped_storage().resize_(0)
    with pytest.raises(shapescript.DeviceError, match="has no memory"):
        y.sum().backward()


def test_checkpointing_and_a_second_backward(m):
    x, w = leaf(2, 3), leaf(3, 3)
    want = with_gradients(layer, x, w)
    torch.testing.assert_close(with_gradients(lambda *a: checkpoint(m.layer, *a, use_reentrant=False), x, w), want)
    loss = m.layer(x, w).square().sum()
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(loss, [x, w], retain_graph=True), want[1])


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_autocast_changes_no_declared_dtype(backend):
    m, x, w = shapescript.compile(SOURCE, backend=backend), leaf(2, 3), leaf(3, 3)
    with torch.autocast("cpu", torch.bfloat16):
        narrow = x @ w
        y, (product, _) = m.layer(narrow, w), m.mixed(narrow[0], w[0])
    torch.testing.assert_close((y, product), (layer(narrow.float(), w), narrow[0] * w[0]))
    assert torch.autograd.grad(y.sum(), narrow)[0].dtype == torch.bfloat16


@pytest.mark.long
def test_compile_with_inductor(m):
    model = Model(m)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for rows in (4, 7):
        x, weights = leaf(rows, 3), list(model.parameters())
        got, want = (with_gradients(lambda x, *_, f=f: f(x), x, *weights) for f in (compiled, model))
        torch.testing.assert_close(got, want)


def test_compile_takes_every_kind_of_argument_and_result(m):
    def run(x, cache, at):
        summary = m.summary(x[0], twice=True)
        pushed = m.push(cache, x[1], at)
        product, total = m.mixed(x[0].half(), x[1].half())
        blocks = m.blocks(x, x.shape[0] + 1)
        return m.layer(x[None], cache, gain=at / 2), summary.total, summary.count, pushed, product, total, blocks, cache

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    for rows, at in ((2, 0), (9, 1), (20, 2)):
        x = torch.randn(rows, 3)
        torch.testing.assert_close(compiled(x, torch.ones(3, 3), at), run(x, torch.ones(3, 3), at))


def test_checks_stay_in_a_compiled_graph(m):
    with pytest.raises(shapescript.DomainError, match=r"model.ss:\d+:12: argument `x` of `checked`"):
        torch.compile(m.checked, backend="aot_eager", fullgraph=True)(torch.zeros(2))


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_sizes_symbolic_and_trains(m, strict):
    model = Model(m)
    exported = torch.export.export(
        model, (torch.rand(4, 3),), dynamic_shapes=({0: torch.export.Dim("b")},), strict=strict
    )
    (result,) = exported.graph.output_node().args[0]
    assert str(tuple(result.meta["val"].shape)).startswith("(u")
    torch.export.save(exported, stored := io.BytesIO())
    x = leaf(9, 3)
    for program in (torch.export.load(stored), exported.run_decompositions()):
        torch.testing.assert_close(program.module()(x), model(x))
    torch.testing.assert_close(with_gradients(exported.module(), x), with_gradients(model, x))


def test_opcheck(m):
    calls = [
        (m.layer, leaf(2, 2, 3), leaf(3, 3)),
        (lambda x, *w: m.net(x, {"layers": [{"weight": each} for each in w]}), leaf(2, 3), leaf(3, 3), leaf(3, 3)),
        (m.positive, leaf(6)),
        (lambda cache, row: m.push(cache, row, 1), torch.zeros(2, 3), torch.ones(3)),
    ]
    for function, *arguments in calls:
        graph = make_fx(lambda *a, f=function: f(*a), pre_dispatch=True)(*arguments).graph
        (node,) = (node for node in graph.nodes if getattr(node.target, "namespace", "") == "shapescript")
        given = dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
        report = torch.library.opcheck(node.target, torch.fx.map_arg(node.args, given.get))
        assert set(report.values()) == {"SUCCESS"}


def test_fake_tensors_and_subclasses(m):
    with FakeTensorMode():
        assert m.blocks(torch.empty(17, 2), 3).shape == (3, 5)
        with pytest.raises(shapescript.ShapeError, match=r"should be \[3 3\] = \(3, 3\), got shape \(3, 4\)"):
            m.layer(torch.empty(2, 3), torch.empty(3, 4))
    a, b, w = (torch.rand(3, 3) for _ in range(3))
    pair = m.layer(TwoTensor(a, b), w)
    torch.testing.assert_close((pair.a, pair.b), (layer(a, w), layer(b, w)))


@pytest.mark.filterwarnings("ignore")
def test_the_older_tracer_is_refused(m):
    x, w = torch.rand(2, 3, 3)
    m.layer(x, w)
    with pytest.raises(NotImplementedError, match=r"cannot record `layer`; use `torch.export`"):
        torch.jit.trace(lambda x, w: m.layer(x, w), (x, w))


@pytest.mark.long
def test_pickling_to_another_process(m, tmp_path):
    (tmp_path / "small.ss").write_text("dim K = 2\nfn times(x: [n]) -> [n] = x * K\n")
    times = shapescript.load(tmp_path / "small.ss", define={"K": 5}, backend="torch").times
    model, x = Model(m), torch.rand(2, 3)
    work = (
        "import pickle, sys; f, g, x, w = pickle.load(sys.stdin.buffer); pickle.dump(g(f(x, w)[0]), sys.stdout.buffer)"
    )
    sent = pickle.dumps((m.net, times, x, model.weights))
    done = subprocess.run([sys.executable, "-c", work], input=sent, capture_output=True)
    assert done.returncode == 0, done.stderr
    torch.testing.assert_close(pickle.loads(done.stdout), m.net(x, model.weights)[0] * 5)
    assert copy.deepcopy(model).net is m.net
    assert pickle.loads(pickle.dumps(m.summary(x[0], False))) == m.Summary(x[0].sum(), 3)
    stored = pickle.dumps(times)
    (tmp_path / "small.ss").write_text("dim K = 2\nfn times(x: [n]) -> [n] = x + K\n")
    with pytest.raises(shapescript.ArtifactError, match="has changed since its function `times` was pickled"):
        pickle.loads(stored)
