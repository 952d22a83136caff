"""Tiny versions of published architectures are written whole. `published.py` compiles and trains these and others."""

import pytest
import torch
from architectures import build
from torch.testing import assert_close

from shapescript.importer.backend import compile_graph


@pytest.mark.parametrize("name", ["bert", "llama", "resnet"])
@torch.no_grad()
@pytest.mark.sampled
def test_an_architecture_needs_nothing_of_pytorchs(name):
    torch._dynamo.reset()
    model, inputs = build(name)
    fast = torch.compile(model, backend=compile_graph, fullgraph=True, options={"strict": True, "backend": "torch"})
    assert_close(fast(**(given := inputs(3, 7)))[0], model(**given)[0])
