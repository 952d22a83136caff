"""The seed that a random function takes as its hidden last argument.

The functions here declare it as a parameter called `seed`, which is taken out of their description. So they can give
it back, and a test can see just what compiled code was given.
"""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import shapescript
from shapescript import commands
from shapescript.frontend.emit import interface

SOURCE = """
fn drawn(x: [n], by: float, seed: i64[]) -> i64[] = seed + 0
fn alone(n: size, seed: i64[]) -> i64[] = seed + 0
fn noisy(x: [... n], seed: i64[]) -> [... n] = x * ((seed % 65521) to f32)
"""
X = torch.ones(2)


@pytest.fixture(autouse=True)
def hidden_seeds(monkeypatch):
    def describe(*arguments, real=interface.describe_function):
        described = real(*arguments)
        return described | {"parameters": described["parameters"][:-1], "random": True}

    monkeypatch.setattr(interface, "describe_function", describe)


@pytest.fixture
def m():
    return shapescript.compile(SOURCE)


def test_each_call_draws_one_seed_from_pytorch(backend):
    m = shapescript.compile(SOURCE, backend=backend)
    torch.manual_seed(1)
    got = [m.drawn(X, 1.0), m.drawn(X.double(), by=1), m.drawn(X, 1.0), m.alone(np.int64(1))]
    torch.manual_seed(1)
    assert got == [torch.randint(2**63 - 1, ()) for _ in range(4)] and len(set(map(int, got))) == 4
    with pytest.raises(TypeError, match="takes 2 arguments but 3 were given"):
        m.drawn(X, 1.0, torch.tensor(0))


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_calls_on_arrays_have_a_generator_of_their_own(backend):
    m, state = shapescript.compile(SOURCE, backend=backend), torch.get_rng_state()
    for seed in (0, np.int8(0), 2**64):
        shapescript.manual_seed(seed)
        got = [m.drawn(X.numpy(), 1.0) for _ in range(2)]
        # SplitMix64's first outputs from the state 0, less their lowest bit.
        assert isinstance(got[0], np.ndarray) and got == [0xE220A8397B1DCDAF >> 1, 0x6E789E6AA1B965F4 >> 1]
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(TypeError, match="takes an int, not float"):
        shapescript.manual_seed(1.0)


def test_backward_gets_the_seed_of_forward(m):
    x = torch.ones(2, 2, 3, requires_grad=True)
    calls = [
        m.noisy,
        m.noisy,
        lambda x: checkpoint(m.noisy, x, use_reentrant=False),
        torch.compile(m.noisy, backend="aot_eager", fullgraph=True),
    ]
    results = [call(x) for call in calls]
    for y in results:
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert not torch.equal(*results[:2])


def test_a_graph_draws_anew_each_time_that_it_runs(m):
    class Twice(torch.nn.Module):
        def forward(self, x):
            return torch.stack([m.drawn(x, 1.0), m.drawn(x, 1.0)])

    seen = []
    for run in (
        Twice(),
        torch.compile(Twice(), backend="aot_eager", fullgraph=True),
        torch.export.export(Twice(), (X,)).module(),
    ):
        torch.manual_seed(2)
        seen.append(run(X).tolist() + run(X).tolist())
    assert seen[0] == seen[1] == seen[2] and len(set(seen[0])) == 4


def test_a_compiled_file_trains(tmp_path):
    (source := tmp_path / "noisy.ss").write_text(SOURCE.splitlines()[-1])
    assert commands.ssc([str(source), "--grad", "--target", "cpu", "--arch", "native"]) == 0
    x = torch.ones(3, requires_grad=True)
    y = shapescript.load(source.with_suffix(".ssx")).noisy(x)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
