"""`assert`, `print`, and the steps that a failed check names."""

import numpy as np
import pytest
import torch

import shapescript
from shapescript import commands
from shapescript.frontend.formatter import format_source
from shapescript.frontend.source import Source

ASSERTS = """\
fn positive(x: [b d], k: int) -> [b d]:
    assert k < 3
    assert x > 0, "x must be {positive}"
    return log(x)

fn pick(x: [n], i: i64[]) -> [] = x[i]

fn walk(x: [n], ids: i64[m k]) -> []:
    total, row = zeros([]), 0
    while row < m:
        for j in k:
            total += pick(x, ids[row, j])
        row += 1
        assert total < 100, "too much"
    return total
"""
PRINTS = """\
fn square(x: []) -> []:
    print("inside", x)
    return x * x

fn noisy(x: [b d], scale: float) -> []:
    print("x", x)
    for t in 2:
        x = x * scale
        print("step", t, sum(x) to bf16, x[0] > 2)
    print(scale)
    return sum(tanh(x))

fn slopes(x: [n]) -> [n] = [grad(square)(x[i]) for i in n]
"""
PRINTED = """\
x: f32[b=2 d=2]
[[1. 2.]
 [3. 4.]]
step: 0, bf16[] 20., bool[d=2] [false true]
step: 1, bf16[] 40., bool[d=2] [true true]
scale: 2.0
"""


def message(function, *arguments):
    with pytest.raises(shapescript.DomainError) as caught:
        function(*arguments)
    return str(caught.value)


def test_an_assert_names_its_position_its_message_and_the_first_element(backend):
    positive, x = shapescript.compile(ASSERTS, backend=backend).positive, torch.ones(3, 4)
    assert positive(x, 0).tolist() == [[0] * 4] * 3 and positive(x[:0], 0).shape == (0, 4)
    assert message(positive, x, 3) == "model.ss:2:5: `k < 3` is false"
    x[1, 2] = x[2, 0] = -1
    assert message(positive, x, 0) == "model.ss:3:5: x must be {positive}, at [b=1, d=2]"


@pytest.mark.parametrize("kind", ["native", "torch"])
def test_an_assert_follows_value_checks(kind):
    assert shapescript.compile(ASSERTS, value_checks="off", backend=kind).positive(-torch.ones(1, 1), 3).isnan()


def test_a_failed_check_names_the_step_of_each_loop(backend):
    walk, ids = shapescript.compile(ASSERTS, backend=backend).walk, torch.zeros(3, 2, dtype=torch.int64)
    assert message(walk, torch.full([4], 30.0), ids) == "model.ss:14:9: too much, in step 1 of the loop at model.ss:10"
    ids[2, 1] = 9
    found = message(walk, torch.ones(4), ids)
    assert found.startswith("model.ss:6:")
    assert found.endswith(", in step 1 of the loop at model.ss:11, in step 2 of the loop at model.ss:10")


def test_print_shows_values_in_order_and_not_again_in_the_backward_pass(backend, capsys):
    x = torch.tensor([[1.0, 2], [3, 4]], requires_grad=True)
    shapescript.compile(PRINTS, backend=backend).noisy(x, 2.0).backward()
    assert capsys.readouterr().out == PRINTED
    torch.testing.assert_close(x.grad, 4 / torch.cosh(4 * x.detach()) ** 2)


@pytest.mark.parametrize("kind", ["native", "torch"])
def test_print_under_grad_in_a_comprehension_runs_once_for_each_element(kind, capsys):
    assert shapescript.compile(PRINTS, backend=kind).slopes(np.array([1, 2], "float32")).tolist() == [2, 4]
    assert capsys.readouterr().out == "inside: f32[] 1.\ninside: f32[] 2.\n"


def test_a_second_derivative_does_not_print_again(capsys):
    square = shapescript.compile(PRINTS).square
    assert torch.func.grad(torch.func.grad(square))(torch.tensor(3.0)) == 2
    assert capsys.readouterr().out == "inside: f32[] 3.\n"


def test_both_words_are_still_names(capsys):
    text = """
fn print(mut x: [n], assert: float):
    assert += 1
    x *= assert

fn assert(mut x: [n]):
    print(x, 1.0)

fn f(x: [n]) -> [n]:
    assert(x)
    assert = x
    assert[0] = 0
    assert (x > 0), "still an assertion"
    print("still printed", assert)
    return assert
"""
    assert shapescript.compile(text, backend="torch").f(torch.ones(2)).tolist() == [0, 2]
    assert capsys.readouterr().out == "still printed: f32[n=2] [0. 2.]\n"


@pytest.mark.parametrize(
    ("statement", "problem"),
    [
        ('assert x, "no"', "`assert` needs bools"),
        ("assert x > 0, 3", "expected a message in quotes"),
        ('print("pair", (x, x))', "`print` needs a tensor or a number"),
        ('print(x, "late")', "expected a value"),
        (f"print({'x, ' * 33})", "at most 32 values"),
    ],
)
def test_misuse_is_a_compile_error(statement, problem):
    with pytest.raises(shapescript.CompileError, match=problem):
        shapescript.compile(f"fn f(x: [n]):\n    {statement}")


def test_the_formatter_lays_both_out():
    text = 'fn f(x: [n]):\n    assert(x>0),"a  b"\n    if n > 1: print( "x" ,x )\n'
    assert format_source(Source("f.ss", text)) == (
        'fn f(x: [n]):\n    assert (x > 0), "a  b"\n    if n > 1:\n        print("x", x)\n'
    )


def test_stablehlo_refuses_print(tmp_path, capsys):
    (path := tmp_path / "f.ss").write_text('fn f(x: [n]) -> [n]:\n    print("x", x)\n    return x')
    assert commands.ssc([str(path), "--emit", "stablehlo"]) == 1
    assert "E0602" in capsys.readouterr().err
