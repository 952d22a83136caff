"""Loops that run as one kernel give what PyTorch's loops do, and a loop whose lanes meet is left as it is."""

import pytest
import torch
from guarded import guard_new_tensors, guarded

import shapescript
from shapescript import compiler, modules
from shapescript.frontend import program
from shapescript.frontend.source import Source
from shapescript.lowering.host import program as host
from shapescript.lowering.kernel.recurrences import WHOLE_LOOP
from shapescript.runtime.call.entries import supported_cpus

# Each takes `x` and `y`, of the same shape.
RECURRENCES = {
    "a running product": """
    out, run = zeros([b n]) to T, ones([b]) to T
    for t in n:
        run = run * x[:, t]
        out[:, t] = run
    return out""",
    "all but the last column": """
    out, run = ones([b n]) to T, zeros([b]) to T
    for t in max(n - 1, 0):
        run = run / 2 + x[:, t]
        out[:, t] = run
    return out""",
    "steps along the first axis": """
    h = zeros([n]) to T
    for t in b:
        h = tanh(h * y[t] + x[t])
        x[t] = h
    return x""",
    "an update that reads its last column": """
    for t in range(1, n):
        x[:, t] = x[:, t] - x[:, t - 1] * y[:, t] / 4
    return x""",
    "backwards, by a reach of three": """
    for r in max(n - 3, 0):
        t = n - 4 - r
        x[:, t] = where(y[:, t] > 0, x[:, t + 3] / 2, x[:, t + 1] / 2 + 1)
    return x""",
    "every other column": """
    h = zeros([b]) to T
    for t in n // 2:
        h = h / 2 + y[:, 2 * t]
        x[:, 2 * t + 1] = h
    return x""",
    "states that swap, and the step's number": """
    for t in 5:
        x, y = y, x / 2 + y * (t / 8)
    return x - y""",
    "an operand that all lanes share": """
    h = zeros([b]) to T
    if b > 0:
        for t in n:
            h = h * sigmoid(y[0, t]) + x[:, t]
            x[:, t] = h
    return x""",
    "bools and integers": """
    seen, count = zeros([b]) > 1, zeros([b n]) to i32
    for t in n:
        seen = (x[:, t] > y[:, t]) != seen
        count[:, t] = (seen to i32) + t
    return count to T""",
    "lanes along two axes": """
    z, h = x[:, :, None] + (arange(3) to T)[None, None], zeros([b 3]) to T
    for t in n:
        h = h * sigmoid(y[:, t])[:, None] + z[:, t]
        z[:, t] = h
    return z[:, :, 0] + z[:, :, 2]""",
}
OTHERS = {
    "a lane reads its neighbour": """
    for t in range(1, n):
        x[1:, t] = x[:-1, t - 1] + y[1:, t]
    return x""",
    "a row feeds a column": """
    for t in min(b, n):
        x[: min(b, n), t] = x[t, : min(b, n)] + 1
    return x""",
    "a sum over the lanes": """
    for t in range(1, n):
        x[:, t] = x[:, t] + sum(x[:, t - 1]) / 64
    return x""",
}
SHAPES = [(70, 150), (33, 64), (1, 7), (3, 1), (0, 5), (4, 0)]


def source(name):
    return f"fn f[T: float](x: T[b n], y: T[b n]) -> T[b n]:{(RECURRENCES | OTHERS)[name]}"


def check(name, backend, shapes, dtype=torch.float32):
    torch.manual_seed(0)
    ours, theirs = (shapescript.compile(source(name), backend=each).f for each in (backend, "torch"))
    for shape in shapes:
        x, y = (1 + torch.randn(shape) / 8).to(dtype), torch.randn(shape).to(dtype)
        for at_end in (True, False)[: 1 + (backend == "native")]:
            torch.testing.assert_close(ours(guarded(x, at_end), guarded(y, at_end)), theirs(x, y))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", RECURRENCES | OTHERS)
def test_which_loops_are_one_kernel(name, device):
    function = program.check(Source("f.ss", source(name))).main.functions["f"]
    listed = compiler.show_stage("kernels", [(function, ("f32",), None)], device, "x86-64-v4", "")
    assert (WHOLE_LOOP in listed) == (name in RECURRENCES)


@pytest.mark.parametrize("name", RECURRENCES | OTHERS)
def test_values(name, monkeypatch):
    guard_new_tensors(monkeypatch)
    check(name, "native", SHAPES if name in RECURRENCES else [(9, 12)])


@pytest.mark.parametrize("name", RECURRENCES)
@pytest.mark.usefixtures("compiling_interpreter")
@pytest.mark.sampled
def test_values_on_a_gpu(name, monkeypatch):
    guard_new_tensors(monkeypatch)
    check(name, "cuda-interpreter", [(70, 19), (4, 0)])


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("cpu", supported_cpus())
@pytest.mark.sampled
def test_other_dtypes_and_cpus(cpu, dtype, monkeypatch):
    monkeypatch.setattr(modules, "supported_cpus", lambda: [cpu])
    check("an update that reads its last column", "native", SHAPES[:3], dtype)


def test_a_long_one_takes_several_launches(monkeypatch):
    monkeypatch.setattr(host, "_MOST_WORK", 1)
    function = shapescript.compile(source("a running product"), "in_pieces").f
    x = 1 + torch.randn(5, 200) / 8
    torch.testing.assert_close(function(x, x), x.cumprod(1))


def test_gradients():
    x, y = (torch.randn(9, 20, dtype=torch.float64, requires_grad=True) for _ in range(2))
    functions = (shapescript.compile(source("steps along the first axis"), backend=b).f for b in ("native", "torch"))
    torch.testing.assert_close(*(torch.autograd.grad(f(x, y).square().sum(), (x, y)) for f in functions))
