"""On generated chains, every CUDA plan and the CPU's code are about as close to f64 as PyTorch is, gradients too."""

import os
import warnings
from random import Random

import pytest
import torch
from chains import Chain
from guarded import guarded

import shapescript

LONG = os.environ.get("SHAPESCRIPT_FUZZ") == "long"
SEEDS = range(60 if LONG else 8)
pytestmark = [pytest.mark.usefixtures("compiling_interpreter")] * LONG


def outcome(chain, dtype, backend, trains):
    with warnings.catch_warnings(action="ignore"):
        function = shapescript.compile(chain.source(dtype), backend=backend).f

    def run(*arguments):
        arguments = [x.detach().requires_grad_(trains) for x in arguments]
        results = function(*arguments)
        results = results if isinstance(results, tuple) else (results,)
        loss = sum(y.float().square().sum() for y in results) / 8
        return [*results, *(torch.autograd.grad(loss, arguments) if trains else ())]

    return run


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.long(cases=r"^[37]\]")
@pytest.mark.sampled
def test_chain(seed, each_plan):
    chain, trains = Chain(Random(seed)), seed % 4 == 3
    arguments = list(map(guarded, chain.arguments()))
    exact = outcome(chain, "f64", "torch", trains)(*(x.double() for x in arguments))
    eager, native, cuda = (
        outcome(chain, chain.dtype, name, trains) for name in ("torch", "native", "cuda-interpreter")
    )
    slack = 8 * torch.finfo(arguments[0].dtype).eps
    allowed = [slack * x.norm() + 4 * (y - x).norm() + 1e-5 for x, y in zip(exact, eager(*arguments), strict=True)]
    for got in (native(*arguments), *(got for got, _ in each_plan(cuda, arguments))):
        for ours, want, most in zip(got, exact, allowed, strict=True):
            assert (ours - want).norm() <= most, chain.source(chain.dtype)
