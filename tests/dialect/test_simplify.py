"""The rewrites on the `ss` dialect leave the arithmetic that a program spells out."""

import pytest
import torch

import shapescript

SOURCE = "fn unit[T: float](x: T[n d]) -> T[n d] = x / sqrt(sum(x * x, over=d))"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("backend", ["native", "cuda-interpreter"])
def test_a_vector_along_an_axis_is_normalised_to_exactly_one(backend, dtype):
    x = torch.zeros(2000, 3, dtype=dtype)
    x[:, 0] = torch.linspace(0.1, 10, 2000)
    assert (shapescript.compile(SOURCE, backend=backend).unit(x)[:, 0] == 1).all()
