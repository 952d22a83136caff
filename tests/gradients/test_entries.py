"""What the two entries for training compute and keep, and how a `.ssx` file holds them."""

import pytest
import torch

import shapescript
from shapescript.commands import ssc
from shapescript.dialect import mlir, ops
from shapescript.dialect.autodiff import entries as training
from shapescript.dialect.context import session
from shapescript.dialect.types import TensorType
from shapescript.frontend import program
from shapescript.frontend.emit import to_ss
from shapescript.frontend.source import Source

SOURCE = """devices cpu
fn chain(x: [b 16], up: [16 32], down: [32 16]) -> ([b 16], []) = gelu(x @ up) @ down, sum(x)

fn scan(x: [b n 16], w: [16 16]) -> [b n 16]:
    for t in max(n - 1, 0):
        x[:, t + 1] = tanh(x[:, t] @ w)
    return x
"""


def backward(name, wanted, given):
    """The number of products in it, the shapes that it is handed, and the leaves that it has gradients for."""
    with session():
        module = to_ss.build(program.check(Source("model.ss", SOURCE)).main.functions[name], (), name)
        entry = training.backward_entry(module, wanted, given)
        assert entry.module.operation.verify()
        products = [op for op in mlir.walk(entry.module.operation) if isinstance(op, ops.ContractOp)]
        return len(products), [str(list(t.shape)) for t in entry.extras if isinstance(t, TensorType)], entry.leaves


def test_only_the_needed_gradients_are_computed_and_no_product_twice():
    assert backward("chain", (0, 1, 2), (0,)) == (4, ["[b, 32]", "[b, 16]"], [0, 1, 2])
    assert backward("chain", (1,), (0,)) == (2, ["[b, 32]", "[b, 16]"], [1])
    assert backward("chain", (2,), (0,)) == (1, ["[b, 32]", "[b, 16]"], [2])
    assert backward("chain", (0, 1, 2), (1,)) == (0, ["[b, 32]", "[]"], [0])


def test_a_loop_keeps_the_parts_that_it_reads_not_all_that_it_carries():
    products, shapes, _ = backward("scan", (0, 1), (0,))
    assert (products, shapes) == (2, ["[max(n - 1, 0), b, 1, 16]", "[max(n - 1, 0), b, 16]", "[b, n, 16]"])


def arguments(rows):
    torch.manual_seed(0)
    return torch.randn(rows, 16), torch.randn(16, 32, requires_grad=True), torch.randn(32, 16, requires_grad=True)


def gradients(function, rows):
    _, *weights = values = arguments(rows)
    return torch.autograd.grad(function(*values)[0].sum(), weights)


def test_threads_change_no_bit():
    chain, before, found = shapescript.compile(SOURCE).chain, torch.get_num_threads(), []
    try:
        for threads in (1, 2, 3, 2):
            torch.set_num_threads(threads)
            found.append(gradients(chain, 70_001))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(found, found[:1] * 4, rtol=0, atol=0)


def test_a_built_file_trains_only_with_grad(tmp_path, capsys):
    (source := tmp_path / "model.ss").write_text(SOURCE.partition("fn scan")[0])
    oracle = shapescript.load(source, backend="torch").chain
    assert ssc([str(source), "--arch", "native"]) == 0
    chain = shapescript.load(source.with_suffix(".ssx")).chain
    torch.testing.assert_close(chain(*arguments(3)), oracle(*arguments(3)), rtol=1e-4, atol=1e-4)
    with pytest.raises(shapescript.ArtifactError, match=r"model.ss:2:4: .* build it with `ssc --grad`"):
        gradients(chain, 3)
    assert ssc([str(source), "--arch", "native", "--grad"]) == 0
    assert "backward)" in capsys.readouterr().out
    chain = shapescript.load(source.with_suffix(".ssx")).chain
    torch.testing.assert_close(gradients(chain, 3), gradients(oracle, 3), rtol=1e-4, atol=1e-4)
