"""Kinds of input that tensor compilers have been known to get wrong."""

import math
import os
import signal

import pytest
import torch

import shapescript
from shapescript import DomainError, ShapeError, compiler

NAN = math.nan


@pytest.fixture
def f(backend):
    return lambda text: shapescript.compile(f"fn f{text}", backend=backend).f


@pytest.mark.parametrize("position", [0, 1, 17, 99])
def test_nan_wins_every_comparison(f, position):
    x = torch.full((100,), 4.6)
    x[position] = NAN
    extremes = f(
        "(x: [n]) -> (i64[], i64[], [], [], [n], [n]) = argmax(x), argmin(x), max(x), min(x), relu(x), clamp(x, 0, 1)"
    )
    first, second, high, low, rectified, clamped = extremes(x)
    assert first == second == position
    assert high.isnan() and low.isnan() and rectified[position].isnan() and clamped[position].isnan()


def test_ties_go_to_the_first(f):
    assert f("(x: [n]) -> i64[] = argmax(x)")(torch.tensor([1.0, 3, 3] * 30)) == 1


def test_a_softmax_with_everything_masked_is_nan(f):
    assert f("(x: [n]) -> [n] = softmax(masked_fill(x, x > -9, -inf))")(torch.zeros(3)).isnan().all()


@pytest.mark.parametrize(
    "x",
    [
        torch.arange(12.0).as_strided((1, 3, 4), (12, 1, 3)),
        torch.arange(40.0)[3::3][:12].view(1, 3, 4),
        torch.ones(1).expand(1, 3, 4),
    ],
)
def test_strides(f, x):
    assert torch.equal(f("(x: [a b c]) -> [a b c] = x * 2")(x), x.contiguous() * 2)


def test_aliased_rows(f):
    zeros = torch.zeros(8).expand(4, 8)
    added = f("(x: [n d], ids: i64[k]) -> [n d] = scatter_add(x, ids, ones([k d]))")(zeros, torch.tensor([0, 1, 0]))
    assert added[:, 5].tolist() == [2, 1, 0, 0] and not zeros.any()


def test_empty_axes(f):
    assert f("(x: [n m]) -> i64[n] = argmin(x, over=m)")(torch.empty(0, 3)).shape == (0,)
    assert torch.equal(
        f("(a: [m k], b: [k n]) -> [m n] = a @ b")(torch.empty(3, 0), torch.empty(0, 4)), torch.zeros(3, 4)
    )
    total, mean = f("(x: [n]) -> ([], []) = sum(x), mean(x)")(torch.empty(0))
    assert total == 0 and mean.isnan()
    with pytest.raises(ShapeError, match=r"model.ss:1:22: `max` over an empty axis has no value"):
        f("(x: [n]) -> [] = max(x)")(torch.empty(0))


def test_size_one_is_not_special(backend, monkeypatch):
    source = "fn f(x: [b n], y: [b n]) -> [b] = sum(x * y, over=n)"
    dot = shapescript.compile(source, backend=backend).f
    assert dot(torch.ones(1, 3), torch.ones(1, 3)).tolist() == [3]
    monkeypatch.delattr(compiler, "compile_function")
    assert dot(torch.ones(2, 1), torch.ones(2, 1)).tolist() == [1, 1]
    with pytest.raises(ShapeError):
        dot(torch.ones(2, 3), torch.ones(1, 3))


def test_cancellation(f):
    assert float(f("(x: [n]) -> [n] = layer_norm(x)")(100 + torch.arange(16) / 1000)[0]) == pytest.approx(
        -1.34, abs=0.01
    )


def test_no_overflow_inside_a_function(f):
    x = torch.tensor([-13.24, -1e4, -1e30])
    for result in f("(x: [n]) -> ([n], [n], [n], [n], [n]) = gelu(x), gelu_tanh(x), silu(x), softplus(x), sigmoid(x)")(
        x
    ):
        assert result.abs().max() < 1e-4


def test_signs(f):
    a, b = torch.tensor([-7, -7, 7, -(2**63)]), torch.tensor([2, 3, -2, -1])
    quotient, rest = f("(a: i64[n], b: i64[n]) -> (i64[n], i64[n]) = a // b, a % b")(a, b)
    assert quotient.tolist() == [-4, -3, -4, -(2**63)] and rest.tolist() == [1, 2, -1, 0]
    assert f("(a: int, x: float) -> (int, int, float) = a // 2, a % 3, x ** 3.0")(-7, -2.0) == (-4, 2, -8)
    assert f("(x: [], y: []) -> [] = x ** y")(torch.tensor(-2.0), torch.tensor(3.0)) == pytest.approx(-8)


def test_dividing_an_integer_by_zero(f):
    with pytest.raises(DomainError, match="integer division by zero"):
        f("(a: i32[n], b: i32[n]) -> i32[n] = a % b")(torch.tensor([1, 2]), torch.tensor([1, 0]))
    with pytest.raises(DomainError, match="integer division by zero"):
        f("(x: [n], k: int) -> int = n // k")(torch.ones(2), 0)


def test_narrow_integers_wrap_at_every_step(f):
    six = torch.tensor([6], dtype=torch.uint8)
    below, halved, total = f("(x: u8[n]) -> (bool[n], u8[n], i64[]) = -x < 4, x * 50 // 2, sum(-x)")(six)
    assert not below and halved == 22 and total == 250


def test_scalar_integers_wrap_too(f):
    assert f("(a: int) -> int = a * a * a + 1")(2**21) == 1 - 2**63


def test_a_scalar_that_does_not_fit(f):
    with pytest.raises(DomainError, match="300 does not fit in u8"):
        f("(x: u8[n], k: int) -> u8[n] = x + k")(torch.tensor([6], dtype=torch.uint8), 300)


@pytest.mark.parametrize(("value", "found"), [(NAN, "NaN"), (128.0, "128"), (-129.0, "-129"), (math.inf, "inf")])
def test_a_float_that_does_not_fit(f, value, found):
    convert = f("(x: [n]) -> i8[n] = x to i8")
    assert convert(torch.tensor([127.9, -128.9])).tolist() == [127, -128]
    with pytest.raises(DomainError, match=f"expected values that fit in i8, got .*{found}"):
        convert(torch.tensor([1.0, value]))


def test_repeated_einsum_names(f):
    diagonal = f("(x: [2 2 4]) -> [2 4] = einsum(x: i i j -> i j)")(torch.arange(16.0).view(2, 2, 4))
    assert diagonal.tolist() == [[0, 1, 2, 3], [12, 13, 14, 15]]


@pytest.mark.parametrize("bad", [2, -3, 2**40])
def test_index_out_of_range(f, backend, bad):
    gather, table = f("(x: [n d], ids: i64[k]) -> [k d] = x[ids]"), torch.randn(2, 8)
    ids = torch.zeros(50 if backend == "cuda-interpreter" else 200_000, dtype=torch.int64)
    ids[-7] = bad
    with pytest.raises(DomainError, match=f"model.ss:1:42: index out of range for an axis of size 2: .*{bad}"):
        gather(table, ids)
    assert torch.equal(gather(table, ids % 2 - 2), table[ids % 2])
    with pytest.raises(DomainError, match=f"index {bad} is out of range for an axis of size 2"):
        f("(x: [n d], i: int) -> [d] = x[i]")(table, bad)


def test_a_check_is_never_dead_code(f):
    with pytest.raises(DomainError, match=r"expected Pos \(values in \(0, inf\]\), got values in \[-2, 1\]"):
        f("(x: [n]) -> [n]:\n    y = x as Pos\n    return x")(torch.tensor([1.0, -2]))
    with pytest.raises(ShapeError):
        f("(x: [n]) -> [n]:\n    y = x as [3]\n    return x")(torch.ones(2))


def test_impossible_sizes(f):
    make = f("(n: size) -> [] = sum(zeros([(n - 2) n n]))")
    with pytest.raises(ShapeError, match="the size `n - 2` came out as -1"):
        make(1)
    with pytest.raises(ShapeError, match="too large"):
        make(2**32)
    with pytest.raises(ShapeError, match="divides by zero"):
        f("(n: size) -> [] = sum(zeros([(6 // n)]))")(0)


def test_a_changed_import_is_seen(backend, tmp_path):
    (tmp_path / "main.ss").write_text("from part import g\nfn f(x: [n]) -> [n] = g(x)\n")
    part = tmp_path / "part.ss"
    for factor in (2, 3):
        part.write_text(f"fn g(x: [n]) -> [n] = x * {factor}\n")
        os.utime(part, (0, 0))
        assert shapescript.load(tmp_path / "main.ss", backend=backend).f(torch.ones(1)) == factor


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_fork(backend):
    # PyTorch's own threaded ops hang in a child, so only native code gets a size that it would thread.
    x = torch.ones(1 << 22 if backend == "native" else 8)
    double = shapescript.compile("fn f(x: [n]) -> [n] = x * 2", backend=backend).f
    double(x)
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(int(double(x)[-1]))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
