"""A fault of the compiler's names the function and the pass, and says what to do."""

import pytest
import torch

import shapescript
from shapescript.dialect import mlir
from shapescript.dialect.autodiff import entries as training
from shapescript.frontend.emit import to_ss
from shapescript.lowering import pipeline
from shapescript.lowering.errors import InternalError

SOURCE = "fn halved(x: [n]) -> [n] = x / 2"


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("SHAPESCRIPT_CACHE", str(tmp_path))


@pytest.mark.parametrize(
    ("owner", "name", "step"),
    [
        (to_ss, "build", "to_ss"),
        (training, "forward_entry", "forward_entry"),
        (pipeline, "simplify", "broken"),
        (pipeline, "HostProgram", "generate_cpu"),
    ],
)
def test_a_pass_that_raises(owner, name, step, monkeypatch):
    def broken(*_, **__):
        raise KeyError("lost")

    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(InternalError, match=rf"pass `{step}` failed on `halved\w*`, with KeyError: 'lost'") as caught:
        shapescript.compile(SOURCE).halved(torch.ones(2, requires_grad=True))
    assert isinstance(caught.value.__cause__, KeyError)
    assert all(words in str(caught.value) for words in ("report", "`shapescript doctor`", 'backend="torch"'))


def test_a_pass_that_leaves_invalid_ir(monkeypatch):
    def simplify(module):
        body = mlir.body(mlir.functions(module)[0])
        mlir.terminator(body).operands[0].owner.move_before(body.operations[0])

    monkeypatch.setattr(pipeline, "simplify", simplify)
    with pytest.raises(InternalError, match=r"(?s)pass `simplify` failed on `halved`.*does not dominate"):
        shapescript.compile(SOURCE).halved(torch.ones(2))
