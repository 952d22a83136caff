"""What a call from Python accepts, converts and refuses."""

import inspect
import traceback

import numpy as np
import pytest
import torch

import shapescript
from shapescript import DeviceError, DomainError, DTypeError, ShapeError
from shapescript.dialect import types
from shapescript.runtime import _core, dtypes

SOURCE = """devices cpu
dim D = 3
const HALF = 1 / 2

## Scales each row.
fn scaled(x: [b D], gain: [b], by = HALF) -> [b D] = x * gain * by
fn total(x: i8[n]) -> i64[] = sum(x)
fn square(x: [n m]) -> [n n]:
    return x as [n n]
"""
X, GAIN = torch.arange(6.0).view(2, 3), torch.tensor([1.0, 2])


@pytest.fixture
def m(backend):
    module = shapescript.compile(SOURCE, backend=backend)
    module.scaled(X, GAIN, 1.0)  # From here on, native calls go to the core first.
    return module


def test_it_looks_like_a_python_function(m):
    assert str(inspect.signature(m.scaled)) == "(x: '[b D]', gain: '[b]', by: 'float' = 0.5)"
    assert (m.scaled.__doc__, m.scaled.__name__, m.D, m.HALF) == ("Scales each row.", "scaled", 3, 0.5)
    assert torch.equal(m.scaled(gain=GAIN, x=X), m.scaled(X, GAIN, by=1) / 2)
    for arguments, keywords, message in (
        ((X,), {}, "is missing the argument 'gain'"),
        ((X, GAIN, 1.0, 1), {}, "takes 3 arguments but 4 were given"),
        ((X, GAIN), {"x": X}, "got two values for argument 'x'"),
        ((X, GAIN), {"scale": 1}, "got an unexpected keyword argument 'scale'"),
    ):
        with pytest.raises(TypeError, match=message):
            m.scaled(*arguments, **keywords)


def shrunk(size):
    tensor = X.clone()
    tensor.untyped_storage().resize_(size)
    return tensor


@pytest.mark.parametrize(
    ("kind", "make", "message"),
    [
        (ShapeError, lambda: X.T, "should be [b D] = (?, 3), got shape (3, 2)"),
        (ShapeError, lambda: X[0], "should be [b D] = (?, 3), got shape (3,)"),
        (DTypeError, X.long, "should hold floats (f32), got integers (i64)"),
        (DTypeError, X.cfloat, "should hold floats (f32), got complex numbers (complex64)"),
        (DTypeError, X.tolist, "should be a tensor [b D], got list"),
        (DTypeError, X.to_sparse, "should be a dense tensor, not a sparse, nested or quantised one"),
        (DTypeError, lambda: np.array([["a"]]), "should be [b D], got an array of <U1"),
        (DeviceError, lambda: X.to("meta"), "should be on cpu, got meta"),
        (DeviceError, lambda: shrunk(0), "has no memory: its storage was freed or shrunk"),
        (DeviceError, lambda: shrunk(20), "has no memory: its storage was freed or shrunk"),
    ],
)
def test_a_wrong_tensor(m, kind, make, message):
    with pytest.raises(kind) as caught:
        m.scaled(make(), GAIN, 1.0)
    assert str(caught.value) == f"model.ss:6:11: argument `x` of `scaled` {message}"


def test_generic_sizes_must_agree(m):
    with pytest.raises(ShapeError) as caught:
        m.scaled(X, torch.ones(1), 1.0)
    assert str(caught.value) == "model.ss:6:21: argument `gain` of `scaled` should be [b] = (2,), got shape (1,)"


@pytest.mark.parametrize("by", [True, "1", None, torch.tensor(1.0)])
def test_a_wrong_scalar(m, by):
    with pytest.raises(DTypeError, match="`by` of `scaled` should be a Python float"):
        m.scaled(X, GAIN, by)


def test_the_traceback_ends_at_the_source_line(m):
    with pytest.raises(ShapeError, match=r"^model.ss:9:12: expected \[n n\] = \(2, 2\), got shape \(2, 3\)$") as caught:
        m.square(X)
    last = traceback.extract_tb(caught.value.__traceback__)[-1]
    assert (last.filename, last.lineno, last.line) == ("model.ss", 9, "return x as [n n]")
    assert "return x as [n n]" in "".join(traceback.format_exception(caught.value))


def test_other_widths_and_the_negative_bit_are_converted(m):
    want = m.scaled(X, GAIN)
    for x in (X.double(), X.half(), torch._neg_view(-X), torch.nn.Parameter(X, requires_grad=False)):
        torch.testing.assert_close(m.scaled(x, GAIN, 0.5), want)
    assert m.total(torch.tensor([127, 127])) == 254
    with pytest.raises(DomainError, match="do not fit in i8"):
        m.total(torch.tensor([128]))


def test_numpy_in_gives_numpy_out(m):
    frozen = X.numpy().astype(">f8")[::-1]
    frozen.flags.writeable = False
    result = m.scaled(frozen, GAIN.numpy(), np.float32(1))
    assert isinstance(result, np.ndarray) and result.tolist() == [[3, 4, 5], [0, 2, 4]]


def test_running_out_of_memory_raises():
    f = shapescript.compile("fn f(n: size) -> [] = sum(cumsum(ones([n])))").f
    with pytest.raises(MemoryError):
        f(2**55)
    assert f(3) == 6


def test_settings_are_checked():
    with pytest.raises(ValueError, match="`value_checks` must be one of"):
        shapescript.compile(SOURCE, value_checks="on")
    with pytest.raises(ValueError, match="`backend` must be one of"):
        shapescript.install(backend="gpu")
    with pytest.raises(ValueError, match="`E` is not a dim"):
        shapescript.compile(SOURCE, define={"E": 1})


def test_the_compiler_the_runtime_and_the_core_have_the_same_dtypes():
    assert [(name, dtype.torch_name, dtype.bytes) for name, dtype in types.DTYPES.items()] == [
        (name, *spec) for name, spec in dtypes.DTYPES.items()
    ]
    assert _core.dtypes() == [(name, spec.long_name) for name, spec in dtypes.DTYPES.items()]
