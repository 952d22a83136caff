"""`while`, `range`, `continue`, `return` inside a loop and the augmented assignments, on every backend."""

import itertools
from unittest import mock

import pytest
import torch

import shapescript
from shapescript.frontend.emit import exits

SEARCH = """
fn search(x: [n m], mut seen: i64[n], limit: float) -> ([m], int):
    row = zeros([m])
    for i in n:
        if x[i, 0] < 0:
            continue
        j = 0
        while true:
            if j == m:
                break
            seen[i] += 1
            row += x[i, j]
            if x[i, j] > limit:
                row = row[None]
                return row[0], i
            j += 1
    return -row, -1
"""


@pytest.mark.parametrize("most_paths", [8, 1])
def test_exits_from_nested_loops(backend, most_paths):
    x = torch.tensor([[1.0, 2], [-1, 9], [3, 0], [8, 8]])
    with mock.patch.object(exits, "MOST_PATHS", most_paths):
        search = shapescript.compile(SEARCH, f"paths{most_paths}", backend=backend).search
        for limit, total, at, counts in ((2.5, 6, 2, [2, 0, 1, 0]), (9.0, -22, -1, [2, 0, 2, 2])):
            seen = torch.zeros(4, dtype=torch.int64)
            row, i = search(x, seen, limit)
            assert (row.tolist(), i, seen.tolist()) == ([total] * 2, at, counts)


def test_ranges_are_pythons(backend):
    source = """
fn f(a: int, b: int, step: int, n: size, k: size) -> (i64[?p], i64[?q], i64[?r], int, int):
    i, digits = 7, 0
    listed = [i for i in range(a, b, step)]
    for j in range(a, b, step):
        digits = digits * 10 + j
        a += 1
    return listed, [j for j in range(1, n, k)], [j for j in range(n, 1, -2)], digits, i
"""
    f = shapescript.compile(source, backend=backend).f
    for a, b, step in itertools.product((0, 5), (-2, 4), (-3, 2)):
        n, k, digits = a + 1, abs(step), 0
        for j in range(a, b, step):
            digits = digits * 10 + j
        *lists, found, outer = f(a, b, step, n, k)
        assert [x.tolist() for x in lists] == [list(range(a, b, step)), list(range(1, n, k)), list(range(n, 1, -2))]
        assert (found, outer) == (digits, 7)
    with pytest.raises(shapescript.DomainError, match="the step of a `range` cannot be 0"):
        f(0, 1, 0, 1, 1)
    with pytest.raises(shapescript.ShapeError, match="is too long"):
        f(-(2**63), 2**63 - 1, 1, 1, 1)


def test_an_index_of_an_augmented_assignment_is_evaluated_once(backend):
    source = """
fn next(mut calls: i64[]) -> int:
    calls += 1
    return 1

fn f(x: [2 2], mut calls: i64[]) -> [2 2]:
    x[next(calls)][0] *= 3
    x[0] /= 2
    return x
"""
    calls = torch.tensor(0)
    assert shapescript.compile(source, backend=backend).f(torch.ones(2, 2), calls).tolist() == [[0.5, 0.5], [3, 1]]
    assert calls == 1


def test_gradients_pass_through_every_exit():
    source = """
fn f(x: f64[n]) -> f64[n]:
    y = x
    while sum(y) > 1:
        y *= sigmoid(x)
    while true:
        for i in range(n - 1, 0, -1):
            if i % 2 == 0:
                continue
            y[i - 1] += x[i] * y[i]
            if y[0] > 1:
                return y * x
"""
    x = torch.tensor([0.5, 1.5, 0.7, 0.9], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(shapescript.compile(source).f, [x])
