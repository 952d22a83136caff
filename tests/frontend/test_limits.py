"""A program at a limit works, and one past it is refused with one coded error."""

import sys
from pathlib import Path

import pytest
import torch

import shapescript
from shapescript.frontend.diagnostics import limits
from shapescript.frontend.program import analyse
from shapescript.frontend.source import Source

HEADER = "fn f(x: [n]) -> [n]"


def lines(form, count, start=1):
    return "".join(form.format(i=i, before=i - 1, indent=" " * i) + "\n" for i in range(start, start + count))


def calls(count, body):
    return (
        "fn g0(x: [n]) -> [n] = x + 1\n" + lines("fn g{i}(x: [n]) -> [n] = " + body, count) + f"{HEADER} = g{count}(x)"
    )


def structs(count, fields):
    return "struct S0:\n a: [2]\n" + lines(
        "struct S{i}:" + "".join(f"\n {name}: S{{before}}" for name in fields), count
    )


# Each gives a program from a number, then the greatest number that is allowed and the limit that the next one meets.
PROGRAMS = {
    "brackets": (lambda k: f"{HEADER} = {'abs(' * k}x{')' * k}", 64, limits.NESTING),
    "signs": (lambda k: f"{HEADER} = {'-' * k}x", 64, limits.NESTING),
    "blocks": (
        lambda k: f"{HEADER}:\n{lines('{indent}if n > {i}:', k)}{' ' * 99}x = x + 1\n return x",
        63,
        limits.NESTING,
    ),
    "elif": (
        lambda k: f"{HEADER}:\n if n > 99: x = -x\n{lines(' elif n == {i}: x = x + {i}', k)} return x",
        63,
        limits.NESTING,
    ),
    "loops": (
        lambda k: f"{HEADER}:\n{lines('{indent}for t{i} in 1:', k)}{' ' * 99}x = x + 1\n return x",
        20,
        limits.LOOPS,
    ),
    "sum": (lambda k: f"{HEADER} = x{' + x' * k}", 2040, limits.TOKENS),
    "pipeline": (lambda k: f"{HEADER} = x{' |> abs' * k}", 2040, limits.TOKENS),
    "rank": (lambda k: f"{HEADER} = x{'[None]' * k}{'[0]' * k}", 23, limits.RANK),
    "call depth": (lambda k: calls(k, "g{before}(x)"), 255, limits.INLINED_NESTING),
    "early exits": (
        lambda k: f"{HEADER}:\n{lines(' if n == {i}: return x + {i}', k)} return x",
        256,
        limits.INLINED_NESTING,
    ),
    "doubling calls": (lambda k: calls(k, "g{before}(g{before}(x))"), 12, limits.INLINED),
    "doubling exits": (
        lambda k: f"{HEADER}:\n" + lines(" if n > {i}:\n  if n == 99: return x", k) + " return x",
        12,
        limits.INLINED,
    ),
    "struct depth": (lambda k: structs(k, "a"), 15, limits.TYPE_NESTING),
    "doubling structs": (lambda k: structs(k, "ab"), 10, limits.TYPE_PARTS),
    "doubling tuples": (lambda k: f"{HEADER}:\n t = x\n{lines(' t = t, t', k)} return x", 11, limits.TYPE_PARTS),
    "doubling sizes": (
        lambda k: f"fn f(x: [n], m: size) -> [(n{' % m' * k})] = x[:0] as [(n{' % m' * k})]",
        5,
        limits.SIZE_PARTS,
    ),
    "characters": (lambda k: "#" * k, 1_000_000, limits.CHARACTERS),
}


def messages(text):
    return [f"{d.code} {d.message}" for d in analyse(Source("f.ss", text)).diagnostics]


@pytest.mark.parametrize("name", PROGRAMS)
def test_at_a_limit_and_past_it(name):
    program, most, limit = PROGRAMS[name]
    assert messages(program(most)) == []
    assert set(messages(program(most + 1))) == {f"E0105 {limit}"}


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name.startswith("doubling")])
def test_what_doubles_is_refused_before_it_is_built(name):
    program, _, limit = PROGRAMS[name]
    assert f"E0105 {limit}" in messages(program(100))


@pytest.mark.parametrize("name", ["brackets", "blocks", "loops", "pipeline", "rank", "call depth"])
def test_the_deepest_programs_run(name):
    program, most, _ = PROGRAMS[name]
    most = min(most, 400)  # deeper than Python's own limit allows, and quicker than the whole
    x, before = torch.arange(70.0) - 9, sys.getrecursionlimit()
    ours, oracle = (shapescript.compile(program(most), backend=backend).f for backend in ("native", "torch"))
    assert torch.equal(ours(x), oracle(x))
    assert sys.getrecursionlimit() == before


def test_dims_that_share_their_parts():
    text = "dim A0 = 1\ndim A1 = 1\n" + "".join(f"dim A{i + 2} = A{i + 1} + A{i}\n" for i in range(80))
    assert messages(text + "fn f(x: [A81]) -> [(A80 + A79)] = x") == []


def test_checking_stops_after_very_many_errors():
    found = messages(lines("dim D{i} = 0.5", 1100))
    assert len(found) == limits.ERRORS.most + 1 and found[-1] == f"E0105 {limits.ERRORS}"


def test_a_huge_file_is_not_read(tmp_path):
    with (tmp_path / "huge.ss").open("wb") as file:
        file.truncate(2**36)
    assert [d.message for d in analyse(tmp_path / "huge.ss").diagnostics] == [str(limits.CHARACTERS)]


def test_imports(tmp_path):
    (tmp_path / "m0.ss").write_text("dim D = 3")
    for i in range(1, limits.FILES.most + 1):
        (tmp_path / f"m{i}.ss").write_text(f"from m{i - 1} import D")
    assert analyse(tmp_path / f"m{i - 1}.ss").main.own()["D"].constant == 3
    assert [d.message for d in analyse(tmp_path / f"m{i}.ss").diagnostics] == [str(limits.FILES)]


def test_the_reference_states_every_limit():
    page = (Path(__file__).parents[2] / "docs/language.md").read_text(encoding="utf-8").partition("## Limits")[2]
    stated = {f"| {limit.most:,} |" for limit in vars(limits).values() if isinstance(limit, limits.Limit)}
    assert {cell for cell in stated if cell not in page} == set()
