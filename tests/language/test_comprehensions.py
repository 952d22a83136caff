"""Comprehensions with checks on scalars: they are still one kernel, and fail as a loop would."""

import pytest
import torch

import shapescript
from shapescript import DomainError, ShapeError
from shapescript.commands import ssc
from shapescript.dialect import sizes
from shapescript.dialect.sizes import Size, Symbol
from shapescript.runtime.cuda import interpreter

CALLEES = """
fn at(x: [n], place: int) -> [] = x[place]
fn peak(x: [d]) -> [] = max(x)
fn share(total: size, parts: size) -> int = total // parts
fn twice_if(x: [], wanted: bool) -> []:
    if wanted:
        return x * 2
    return x
"""
# Each is an expression of `x: [n]`, `y: [m d]`, `k: int` and `s: size`, with the shape of its result.
CASES = {
    "rotation": ("[n]", "[x[(i + 1) % n] for i in n]"),
    "stencil": ("[n]", "[x[(i - 1) % n] - 2 * x[i] + x[(i + 1) % n] for i in n]"),
    "rotation by an int": ("[n]", "[x[(i + k) % n] for i in n]"),
    "another bound": ("[m]", "[x[i] for i in m]"),
    "offset": ("[m]", "[x[i + s] for i in m]"),
    "offset that may count from the end": ("[m d]", "[x[i + k] * y[i] for i in m]"),
    "fixed place": ("[m d]", "[x[k] * y[i] for i in m]"),
    "two checks": ("[m]", "[x[2 * i] + x[i + s] for i in m]"),
    "division by the counter": ("[m d]", "[y[i] * (12 // (i + k)) for i in m]"),
    "nested": ("[m d]", "[x[i + j + k] * y[i, j] for i in m, j in d]"),
    "nested, with a fixed place": ("[m d]", "[x[k] * y[i, j] for i in m, j in d]"),
    "nested, with a place for each row": ("[m d]", "[x[i + k] * y[i, j] for i in m, j in d]"),
    "check in a call": ("[m]", "[at(x, i - k) for i in m]"),
    "fixed check in a call": ("[m]", "[peak(y[i]) for i in m]"),
    "fixed divisor in a call": ("[m d]", "[y[i] * share(n, s) for i in m]"),
    "branch in a call": ("[m]", "[twice_if(x[i], k > 0) for i in m]"),
}
# n, m, d, k, s
CALLS = [(9, 4, 3, 2, 1), (9, 4, 3, -7, 5), (5, 7, 2, -2, 0), (4, 4, 0, 9, 3), (0, 0, 2, 5, 0), (1, 0, 0, -9, 9)]


def compiled(name, backend):
    shape, expression = CASES[name]
    source = f"{CALLEES}fn f(x: [n], y: [m d], k: int, s: size) -> {shape} = {expression}"
    return shapescript.compile(source, backend=backend).f


def arguments(n, m, d, k, s, trains=False):
    torch.manual_seed(0)
    return torch.randn(n, requires_grad=trains), torch.randn(m, d, requires_grad=trains), k, s


def outcome(function, call):
    try:
        return function(*arguments(*call))
    except (DomainError, ShapeError) as error:
        return f"{type(error).__name__}: {error}"


@pytest.mark.parametrize("name", CASES)
def test_values_and_errors_are_those_of_a_loop(name):
    """The PyTorch backend runs a comprehension step by step."""
    function, loop = compiled(name, "native"), compiled(name, "torch")
    for call in CALLS:
        got, want = outcome(function, call), outcome(loop, call)
        if isinstance(want, str):
            assert got == want
        else:
            torch.testing.assert_close(got, want)


@pytest.mark.parametrize("name", CASES)
def test_one_kernel_is_launched(name, monkeypatch):
    launched = []

    def interpret(*launch, run=interpreter.interpret):
        launched.append(launch)
        run(*launch)

    monkeypatch.setattr(interpreter, "interpret", interpret)
    given = arguments(90, 40, 3, 2, 1)
    torch.testing.assert_close(compiled(name, "cuda-interpreter")(*given), compiled(name, "torch")(*given))
    assert len(launched) == 1


@pytest.mark.parametrize("name", ["stencil", "offset that may count from the end", "nested, with a fixed place"])
def test_gradients(name):
    def gradients(function, call):
        x, y, k, s = arguments(*call, trains=True)
        return torch.autograd.grad(function(x, y, k, s).sin().sum(), [x, y], materialize_grads=True)

    function, loop = compiled(name, "native"), compiled(name, "torch")
    for call in CALLS[:2]:
        torch.testing.assert_close(gradients(function, call), gradients(loop, call))


def test_the_first_step_that_fails_is_reported(backend):
    with pytest.raises(DomainError, match="index 5 is out of range for an axis of size 5"):
        compiled("two checks", backend)(*arguments(5, 9, 1, 0, 3))


@pytest.mark.parametrize("name", ["fixed place", "nested, with a fixed place", "fixed divisor in a call"])
def test_an_empty_comprehension_makes_no_check_and_reads_nothing(name):
    x, y, k, s = arguments(0, 0, 2, 1 << 40, 0, trains=True)
    result = compiled(name, "native")(x, y, k, s)
    result.sum().backward()
    assert result.shape == y.grad.shape == (0, 2)


def test_a_remainder_is_proved_to_be_below_its_divisor():
    a, n = (Size.of(Symbol(name)) for name in "an")
    for dividend, divisor in ((a + 1, n), (a - 3, n + 1), (a * a, 2 * n)):
        rest = dividend % divisor
        assert sizes.at_least(rest, 0) and sizes.at_least(divisor, rest + 1)
        assert not sizes.at_least(rest, 1) and not sizes.at_least(divisor, rest + 2)
    assert not sizes.at_least(a % (n - 1), 0)


LOOKUPS = """
fn bags(x: [n d], ids: i64[k m]) -> [k d] = [sum([x[ids[i, j]] for j in m], over=m) for i in k]
fn both(x: [n], a: i64[k], b: i64[k]) -> [k] = [x[a[i]] + x[b[i]] for i in k]
"""


@pytest.mark.parametrize("backend", ["native", "cuda-interpreter"])
def test_checks_on_values_are_made_at_once_and_fail_as_the_loop_would(backend):
    module, x = shapescript.compile(LOOKUPS, backend=backend), torch.arange(12.0).view(4, 3)
    for ids in (
        torch.tensor([[0, 3], [-1, 1]]),
        torch.zeros(0, 2, dtype=torch.int64),
        torch.zeros(2, 0, dtype=torch.int64),
    ):
        assert torch.equal(module.bags(x, ids), x[ids].sum(1))
    with pytest.raises(shapescript.DomainError, match=r"\[7, 7\]"):
        module.bags(x, torch.tensor([[0, 1], [2, 7], [10**12, 0]]))
    with pytest.raises(shapescript.DomainError, match=r":3:61: .*\[5, 5\]"):
        module.both(x[0], torch.tensor([0, 0, 9]), torch.tensor([0, 5, 0]))


CHECKED = """
fn look(x: [n], ids: i64[k]) -> [k] = x[ids]
fn asserted(row: [m]) -> [m]:
    assert row < 2, "too large"
    return row
"""
# The result of each is `[k m]`. The last column says whether one kernel does it all on a GPU.
VALUE_CHECKS = {
    "two indices": ("[x[a[i, j]] * x[b[i, j]] for i in k, j in m]", True),
    "rows of indices": ("[x[a[i]] * x[b[i]] for i in k]", True),
    "domain": ("[sqrt(y[i] as Unit[m]) for i in k]", True),
    "index and domain": ("[x[a[i, j]] * (y[i, j] as Unit[]) * x[b[i, j]] for i in k, j in m]", True),
    "index of an index": ("[x[a[i, b[i, j]]] for i in k, j in m]", False),
    "strided indices": ("[x[a[i]] * sum(x[b[i, ::2]]) * sum(x[b[i, 1::2]]) for i in k]", False),
    "two depths": ("[x[b[i]] * [x[a[i, j]] for j in m] for i in k]", False),
    "fixed index": ("[x[a[i]] * sum(look(x, rearrange(b, k m -> (k m)))) for i in k]", False),
    "assert": ("[asserted(y[i]) * x[a[i]] for i in k]", False),
}


def with_value_checks(name):
    return f"{CHECKED}fn f(x: [n], y: [k m], a: i32[k m], b: i64[k m]) -> [k m] = {VALUE_CHECKS[name][0]}"


@pytest.mark.parametrize("backend", ["native", "cuda-interpreter"])
@pytest.mark.parametrize("name", VALUE_CHECKS)
@pytest.mark.long(cases="two depths|index of|rows of")
def test_the_value_check_that_fails_is_the_one_that_a_loop_meets_first(name, backend):
    ours, loop = (shapescript.compile(with_value_checks(name), backend=x).f for x in (backend, "torch"))
    torch.manual_seed(0)
    errors = set()
    for k, m, faults in [(0, 3, 0), (3, 0, 0), (5, 4, 0), *[(5, 4, 3)] * 8, (1, 1, 2)]:
        x, y, (a, b) = torch.randn(4), torch.rand(k, m), torch.randint(max(m, 1), (2, k, m))
        for fault in range(faults):
            (a, b, y)[torch.randint(3, ())][torch.randint(k, ()), torch.randint(m, ())] = 10 + fault
        try:
            want = loop(x, y, a.int(), b)
        except DomainError as error:
            errors.add(str(error))
            with pytest.raises(DomainError) as raised:
                ours(x, y, a.int(), b)
            assert str(raised.value) == str(error)
        else:
            torch.testing.assert_close(ours(x, y, a.int(), b), want)
    assert len(errors) > 1


@pytest.mark.parametrize("backend", ["native", "cuda-interpreter"])
def test_without_value_checks_only_the_indices_are_checked(backend):
    f = shapescript.compile(with_value_checks("index and domain"), backend=backend, value_checks="off").f
    x, y, a = torch.arange(4.0), torch.full((2, 2), 5.0), torch.ones(2, 2, dtype=torch.int32)
    assert torch.equal(f(x, y, a, a.long()), y)
    with pytest.raises(DomainError, match=r"\[9, 9\]"):
        f(x, y, a, a.long() * 9)
    source = "fn f(x: [n], y: [2 m], ids: i64[m]) -> [2 m] = [asserted(y[i]) * look(x, ids) for i in 2]"
    f = shapescript.compile(CHECKED + source, backend=backend, value_checks="off").f
    assert torch.equal(f(x, y, a[0].long()), y)


@pytest.mark.parametrize("name", [name for name, (_, is_one) in VALUE_CHECKS.items() if is_one])
def test_a_gpu_checks_values_in_the_comprehensions_own_kernel(name, each_plan):
    ids = torch.zeros(5, 4, dtype=torch.int64)
    f = shapescript.compile(with_value_checks(name), backend="cuda-interpreter").f
    _, launched = next(each_plan(f, [torch.randn(4), torch.rand(5, 4), ids.int(), ids]))
    assert ["with a check" in kernel.plan for kernel in launched] == [True]


@pytest.mark.parametrize("source", [LOOKUPS, *map(with_value_checks, VALUE_CHECKS)], ids=["bags", *VALUE_CHECKS])
def test_checks_on_values_leave_no_loop(source, tmp_path, capsys):
    (path := tmp_path / "a.ss").write_text(source)
    assert ssc([str(path), "--emit", "ss"]) == 0
    assert "scf.for" not in capsys.readouterr().out
