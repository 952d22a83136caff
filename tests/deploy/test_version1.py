"""A stored file of format 1 and ABI 1, which every release must go on opening."""

import platform
from pathlib import Path

import pytest
import torch

import shapescript

STORED = Path(__file__).with_name("version1") / "model.ssx"
pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the stored code is for x86-64")


@pytest.mark.parametrize("backend", ["native", "cuda-interpreter"])
def test_it_runs_checks_and_trains(backend):
    model = shapescript.load(STORED, backend=backend)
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
