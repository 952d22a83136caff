"""A stored file of each version of the format and the ABI, which every release must go on opening."""

import platform
from pathlib import Path

import pytest
import torch

import shapescript

HERE = Path(__file__).parent
pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the stored code is for x86-64")


@pytest.mark.parametrize("backend", ["native", "cuda-interpreter"])
def test_version_1_runs_checks_and_trains(backend):
    model = shapescript.load(HERE / "version1/model.ssx", backend=backend)
    x, gain = torch.tensor([[1.0, 2], [3, 4]], requires_grad=True), torch.tensor([10.0, 100], requires_grad=True)
    layers = [{"gain": torch.zeros(2)}, {"gain": gain}]
    with torch.no_grad():
        assert model.scaled(x, layers)[0].tolist() == [[11, 201], [31, 401]]
    result, rows = model.scaled(x, layers, shift=0.5)
    result.sum().backward()
    assert (result.tolist(), rows) == ([[10.5, 200.5], [30.5, 400.5]], 2)
    assert (x.grad.tolist(), gain.grad.tolist()) == ([[10, 100], [10, 100]], [4, 6])
    assert (model.Width, model.negated(3), model.scaled.__doc__) == (2, -3, "Scales each row by the gain of one layer.")
    with pytest.raises(shapescript.ShapeError, match=r"^model.ss:15:5: "):
        model.scaled(torch.ones(3, 2), layers)


@pytest.mark.parametrize("backend", ["native", "cuda-interpreter"])
def test_version_2_runs_checks_and_trains(backend):
    model, x = shapescript.load(HERE / "version2/model.ssx", backend=backend), torch.ones(4, requires_grad=True)
    assert model.total(torch.ones(20_000)) == 20_000 and model.repeated(x.detach()).tolist() == [8] * 4
    assert torch.autograd.grad(model.repeated(x), x, x)[0].tolist() == [8] * 4
    with pytest.raises(shapescript.DomainError, match=r"^model.ss:8:.*values in \[2, 2\]"):
        model.total(torch.full([3], 2.0))
    tunings = [tuning for entry in model.repeated._executable.entries.loaded() for tuning in entry.code.tunings]
    assert [tuning["sizes"] for tuning in tunings] == [[4]] * (backend == "native")


@pytest.mark.parametrize("backend", ["native", "cuda-interpreter"])
def test_version_3_draws_and_fills_optional_fields(backend):
    model, x = shapescript.load(HERE / "version3/model.ssx", backend=backend), torch.ones(64, requires_grad=True)
    y = model.noisy(x, {"gain": torch.full([64], 3.0)})
    assert set(y.tolist()) == {0, 6} and torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
