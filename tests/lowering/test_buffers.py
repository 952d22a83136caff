"""Variables that start out equal keep buffers of their own, and the verifier refuses a plan in which they do not."""

import pytest
import torch
from torch_mlir import ir

import shapescript
from shapescript.dialect import mlir
from shapescript.lowering import pipeline
from shapescript.lowering.buffers import planning as buffers
from shapescript.lowering.errors import InternalError
from shapescript.lowering.linalg import intrinsics

SOURCE = """
struct State(d):
    total: [d]
    last: [d]

fn moments(x: [n]) -> ([], [], []):
    total = zeros([])
    squares = zeros([])
    count = zeros([])
    for t in n:
        total = total + x[t]
        squares = squares + x[t] * x[t]
        count = count + 1
    return total, squares, count

fn extremes(x: [n]) -> ([], []):
    lo = x[0]
    hi = x[0]
    for t in n:
        lo = minimum(lo, x[t])
        hi = maximum(hi, x[t])
    return lo, hi

fn two_updates(x: [n], v: []) -> [n]:
    x[0] = x[2] * v
    x[1] = x[3] * v
    return x

fn reset(mut cache: [n]):
    cache = zeros([n])

fn remember(mut s: State(d), x: [d]):
    s.total = s.total + x
    s.last = x
"""
X = torch.tensor([1.0, 2, 3, 10])


@pytest.fixture
def module(backend):
    return shapescript.compile(SOURCE, backend=backend)


def test_accumulators_stay_apart(module):
    assert [y.item() for y in module.moments(X)] == [16, 114, 4]


def test_a_running_minimum_and_maximum_stay_apart(module):
    assert [y.item() for y in module.extremes(X)] == [1, 10]


def test_the_gradients_of_two_updates_stay_apart(module):
    x, v = X.clone().requires_grad_(), torch.tensor(2.0, requires_grad=True)
    dx, dv = torch.autograd.grad(module.two_updates(x, v), (x, v), X)
    assert (dx.tolist(), dv.item()) == ([0, 0, 5, 14], 23)


def test_a_mut_tensor_need_not_be_read(module):
    module.reset(cache := torch.ones(3))
    assert cache.tolist() == [0, 0, 0]


def test_a_mut_field_need_not_be_read(module):
    module.remember(state := {"total": torch.ones(2), "last": torch.zeros(2)}, torch.tensor([3.0, 4.0]))
    assert (state["total"].tolist(), state["last"].tolist()) == ([4, 5], [3, 4])


def share_a_start(loop):
    loop.operands[4] = loop.operands[3]


def release_too_soon(loop):
    with ir.InsertionPoint(loop):
        intrinsics.call("release", [loop.operands[3]])


def release_at_each_step(loop):
    argument = next(op for op in loop.operation.block.operations if intrinsics.name_of(op) == "argument")
    with ir.InsertionPoint(mlir.terminator(loop.body)):
        intrinsics.call("release", [argument.result])


@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (share_a_start, "`scf.for` at .* needs a buffer that is overwritten or released"),
        (release_too_soon, "`scf.for` at .* needs a buffer that is overwritten or released"),
        (release_at_each_step, "uses up a buffer that the next one needs"),
    ],
)
def test_a_bad_plan_is_refused(plant, complaint, monkeypatch, tmp_path):
    def plan_buffers(module):
        buffers.plan_buffers(module)
        plant(next(op for op in mlir.walk(module.operation) if op.name == "scf.for"))

    monkeypatch.setenv("SHAPESCRIPT_CACHE", str(tmp_path))
    monkeypatch.setattr(pipeline, "plan_buffers", plan_buffers)
    with pytest.raises(InternalError, match=f"`verify_buffers` failed on `moments`.*{complaint}"):
        shapescript.compile(SOURCE).moments(X)
