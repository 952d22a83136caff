"""What users stored with an earlier release still opens. `stored/make.py` made each example.

| Stored thing | The names that it holds, under `shapescript` |
|---|---|
| A pickled function | `modules._unpickle`, `_reopen`, `fill_from_source` and `fill_from_artifact`, `runtime.settings.Checks`, `frontend.source.Source` |
| A pickled struct, or its value | `runtime.values.StructType` and `as_object` |
| Pickled weights | `runtime.weights.Weights` and `WeightList` |
| A pickled error | Its public name. A `CompileError` also holds `frontend.diagnostics.Diagnostic`, `frontend.source.Span` and `Source`. |
| A built Python file | Anything public in `runtime.eager` |
| An exported program | `torch.ops.shapescript.call` and `call_in_place_N` |

Pickled functions and exported programs also hold a digest of the source, the options and the types' JSON.
"""

import importlib.util
import pickle
import platform
import sys
from pathlib import Path

import pytest
import torch

import shapescript

STORED = Path(__file__).parent / "stored"
needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the stored code is for x86-64")


def unpickled(name):
    return pickle.loads((STORED / f"{name}.pickle").read_bytes())


@pytest.fixture
def built(monkeypatch):
    spec = importlib.util.spec_from_file_location("built", STORED / "built.py")
    monkeypatch.setitem(sys.modules, "built", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


def test_a_built_file(built):
    net = {"layers": [{"gain": torch.zeros(2)}, {"gain": torch.tensor([2.0, 3])}], "steps": torch.tensor(0)}
    assert built.scaled(torch.ones(1, 1, 2), net).tolist() == [[[2, 3]]]
    assert built.doubled(torch.ones(1, dtype=built.Wide)).dtype == torch.float64
    assert built.summary(torch.ones(3)) == built.Summary(3, -3)
    with pytest.raises(shapescript.DomainError, match=r"^model.ss:23:12: .*values in \[2, 2\]"):
        built.summary(torch.full([1], 2.0))
    others = "along at coordinate device divide einsum fits floor_divide full joined normalise number pad remainder"
    assert {*others.split(), "scatter_add", "updated", "variance", "wrapped"} <= vars(built._ss).keys()


@needs_x86
def test_pickled_functions(built, monkeypatch):
    monkeypatch.chdir(STORED)
    functions, x, calls = unpickled("functions"), torch.ones(2), torch.tensor(0)
    assert [functions[name](x, calls).tolist() for name in ("file", "built")] == [[2, 2]] * 2 and calls == 2
    assert functions["text"](x).tolist() == [5, 5]
    assert functions["ssx"](torch.ones(2, 2), [{"gain": x}, {"gain": 3 * x}])[0].tolist() == [[4, 4]] * 2


def test_pickled_structs_and_weights(built):
    structs = unpickled("structs")
    assert structs["value"] == built.Summary(1.5, 2) and isinstance(structs["value"], built.Summary)
    assert repr(structs["type"]) == repr(pickle.loads(pickle.dumps(built.Net))) == "<shapescript struct Net>"
    for weights in (
        shapescript.load_weights(STORED / "net.safetensors", structs["type"]),
        torch.load(STORED / "net.pt", weights_only=False),
    ):
        assert built.scaled(torch.ones(2), weights).tolist() == [3, 3]
        assert (weights.steps, len(weights.layers)) == (7, 2)
    assert shapescript.load_metadata(STORED / "net.safetensors") == {"epoch": 4}


def test_pickled_errors():
    names = ["ShapeError", "DTypeError", "DeviceError", "DomainError", "ArtifactError"]
    assert [(type(e), str(e)) for e in unpickled("errors")] == [(getattr(shapescript, n), n) for n in names]
    error = unpickled("compile_error")
    assert type(error) is shapescript.CompileError and str(error).startswith("model.ss:1:") and "x + y" in str(error)


@needs_x86
def test_an_exported_program():
    modules = [shapescript.load(path) for path in (STORED / "model.ss", STORED.with_name("version1") / "model.ssx")]
    program, calls = torch.export.load(STORED / "program.pt2"), torch.tensor(0)
    assert program.module()(torch.tensor([[1.0, 2], [3, 4]]), calls).tolist() == [8, 18, 20, 34] and calls == 1
    del modules  # The program finds its functions among those that are loaded.
