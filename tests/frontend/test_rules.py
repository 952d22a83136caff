"""Whole programs in `rules/`, where each line that must be reported ends in a comment with its code."""

import re
from pathlib import Path

import pytest

from shapescript.frontend.program import analyse
from shapescript.frontend.source import Source
from shapescript.frontend.typed import tree


@pytest.mark.parametrize("path", sorted(Path(__file__).with_name("rules").glob("*.ss")), ids=lambda path: path.stem)
def test_the_marked_lines_are_reported_and_no_others(path):
    lines = path.read_text(encoding="utf-8").splitlines()
    marked = [(i, code) for i, line in enumerate(lines, 1) for code in re.findall(r"# ([EW]\d{4})$", line)]
    assert [(d.span.position[0], d.code) for d in analyse(path).diagnostics] == marked


def run_time_checks(statements):
    for statement in statements:
        if isinstance(statement, tree.For):
            yield from run_time_checks(statement.body)
        elif isinstance(statement, tree.Require | tree.CheckValues) and statement.site.error == "DomainError":
            yield statement


@pytest.mark.parametrize(
    ("expression", "checks"),
    [
        ("[u[i] for i in n]", 0),
        ("[u[n - 1 - i] for i in n]", 0),
        ("[u[2*i + 1] for i in n // 2]", 0),
        ("[u[i + k] for i in (n - K + 1), k in K]", 0),
        ("[u[i // 2] for i in 2*n]", 0),
        ("[u[i] - u[i - 1] for i in range(1, n)]", 0),
        ("[u[i] for i in range(n - 1, -1, -2)]", 0),
        ("u[arange(n)]", 0),
        ("u[ids]", 0),
        ("u[argmax(u)]", 0),
        ("[u[i] for i in K]", 1),
        ("u[0]", 1),
        ("u[ids + 1]", 1),
        ("u[1:][ids]", 1),
        ("ids as NonNeg", 0),
        ("u as Pos", 1),
    ],
)
def test_only_what_is_not_proved_is_checked(expression, checks):
    program = analyse(Source("f.ss", f"fn f(u: [n], ids: Index(n)[m], K: size):\n    unused = {expression}"))
    assert program.diagnostics == []
    assert len(list(run_time_checks(program.main.functions["f"].instance(()).body))) == checks
