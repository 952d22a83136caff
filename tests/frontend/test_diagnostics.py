"""Whole diagnostics, against the files in `snapshots/`. SHAPESCRIPT_SNAPSHOTS=update rewrites those."""

import os
import re
from pathlib import Path

import pytest

from shapescript import CompileError, frontend, slow_loops, to_stablehlo
from shapescript.frontend.diagnostics import render
from shapescript.frontend.diagnostics.explain import explanations
from shapescript.frontend.program import analyse
from shapescript.frontend.source import Source

SNAPSHOTS = Path(__file__).with_name("snapshots")
PROGRAMS = sorted(SNAPSHOTS.glob("*.ss"))
CODES = sorted(
    {
        code
        for path in (*Path(frontend.__file__).parent.rglob("*.py"), Path(slow_loops.__file__))
        for code in re.findall(r"\b[EW]\d{4}\b", path.read_text(encoding="utf-8"))
    }
)


@pytest.fixture
def check_example(tmp_path, monkeypatch):
    """Checks one of the two examples on a code's page, from a file in the encoding that its fence names."""
    monkeypatch.chdir(tmp_path)

    def check(code, which):
        failing, mended = re.findall(r"^```ss ?(.*?)\n(.*?)^```$", explanations()[code], re.DOTALL | re.MULTILINE)
        encoding, text = {"failing": failing, "mended": mended}[which]
        Path("example.ss").write_text(text, encoding=encoding or "utf-8")
        program = analyse("example.ss")
        if code.startswith("E06") and not program.diagnostics:  # Only the lowering to StableHLO gives these.
            try:
                to_stablehlo.export(program.main, to_stablehlo.own_functions(program.main), True, is_portable=False)
            except CompileError as error:
                return error.diagnostics
        return slow_loops.slow_loops(program) if code == "W0403" else program.diagnostics

    return check


def assert_snapshot(name, diagnostics):
    path, text = SNAPSHOTS / f"{name}.txt", render(diagnostics) + "\n"
    if os.environ.get("SHAPESCRIPT_SNAPSHOTS") == "update":
        path.write_text(text, encoding="utf-8")
    assert text == path.read_text(encoding="utf-8")


def test_the_pages_are_the_codes_in_the_source():
    assert list(explanations()) == CODES


def test_no_snapshot_is_left_over():
    assert {path.stem for path in SNAPSHOTS.glob("*.txt")} == {*CODES, *(path.stem for path in PROGRAMS)}


@pytest.mark.parametrize("code", CODES)
def test_a_failing_example_gives_its_code(code, check_example):
    diagnostics = check_example(code, "failing")
    assert [d.code for d in diagnostics] == [code]
    assert_snapshot(code, diagnostics)


@pytest.mark.parametrize("code", CODES)
def test_a_mended_example_gives_nothing(code, check_example):
    assert check_example(code, "mended") == []


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
def test_snapshot(path):
    assert_snapshot(path.stem, analyse(Source(path.name, path.read_text(encoding="utf-8"))).diagnostics)


def test_the_layout():
    text = "dim S = 8\ndim Tiles = [b S S]\n\nfn widen(tile: Tiles) -> [b S 12]:\n    return tile as [b S 12]\n"
    assert render(analyse(Source("widen.ss", text)).diagnostics).splitlines() == [
        "error[E0410]: `[b S S]` can never be `[b S 12]`",
        " --> widen.ss:5:12",
        "  |",
        "5 |     return tile as [b S 12]",
        "  |            ----^^^^^^^^^^^^",
        "  |            |",
        "  |            this is `[b S S]`",
        "  |",
        "  = note: axis 3: `S` = 8, not 12",
        "",
        "For more information about E0410, run `shapescript explain E0410`.",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "def f(x: [n]) -> [n] = x",
        "fn f(x: [b n]) -> [b n] = x / x.shape[-1]",
        "fn f(x: [b 2*n]) -> [b 2*n] = x / x.shape[1]",
        'fn f(x: [b n]) -> [n b] = rearrange(x, "b n -> n b")',
        "fn f(x: [n]) -> [n] = sofmax(x)",
        "fn f(x: bool[n]) -> bool[n] = x and x",
        "fn f(x: float16[n]) -> f16[n] = x",
        "fn f(x: [n]) -> [n] = x * 2.",
        "fn f(x: [?n]) -> [] = sum(x)",
    ],
)
def test_a_replacement_mends_the_fault(text):
    (found,) = analyse(Source("f.ss", text)).diagnostics
    mended = text[: found.span.start] + found.replacement + text[found.span.end :]
    assert analyse(Source("f.ss", mended)).diagnostics == []


def test_json_counts_characters_from_one():
    (found,) = analyse(Source("f.ss", "fn f(größe: [n]) -> [n]:\n\treturn größe + grüße")).diagnostics
    assert found.to_json() == {
        "code": "E0201",
        "severity": "error",
        "message": "there is no `grüße` here",
        "file": "f.ss",
        "line": 2,
        "column": 17,
        "end_line": 2,
        "end_column": 22,
        "labels": [],
        "note": None,
        "help": "did you mean `größe`?",
        "replacement": "größe",
    }


@pytest.mark.parametrize(
    ("signature", "operand", "claim"),
    [
        ("x: [b n d], pos: [P d]", "pos[:n]", "(pos[:n] as [n d])"),
        ("x: [n d], pos: [P d]", "pos[:n]", "(pos[:n] as [n d])"),
        ("x: [b h w d], pos: [P P d]", "pos[:h, :w]", "(pos[:h, :w] as [h w d])"),
        ("x: [b n d], pos: [P 1]", "pos[:n]", "(pos[:n] as [n 1])"),
        ("x: [... n 8], pos: [m 8]", "pos", "(pos as [n 8])"),
    ],
)
def test_a_suggested_claim_mends_a_broadcast(signature, operand, claim):
    (found,) = analyse(Source("f.ss", f"fn f({signature}) -> [] = sum(x + {operand})")).diagnostics
    assert found.help.endswith(f"say so with `{claim}`")
    assert analyse(Source("f.ss", f"fn f({signature}) -> [] = sum(x + {claim})")).diagnostics == []


@pytest.mark.parametrize("signature", ["x: [b n], y: [m]", "x: [2 3], y: [4]"])
def test_no_claim_is_suggested_unless_one_axis_is_meant(signature):
    (found,) = analyse(Source("f.ss", f"fn f({signature}) -> [] = sum(x + y)")).diagnostics
    assert found.help.startswith("pair the axes by position")


@pytest.mark.parametrize(("type_", "kind"), [("([2], [2])", "a tuple"), ("int", "a number")])
def test_what_keeps_a_struct_from_being_mut_is_named(type_, kind):
    structs = f"struct Layer:\n    w: [2]\nstruct Inner:\n    part: {type_}\nstruct State:\n    inner: Inner\n"
    (found,) = analyse(Source("f.ss", f"{structs}fn f(mut s: State) -> int = 1")).diagnostics
    assert (found.code, found.note) == ("E0503", f"`s.inner.part` is {kind}, `{type_}`")


@pytest.mark.parametrize(
    "text",
    [
        "fn __class__() -> int = 1",
        "dim __dict__ = 1",
        "const __getattr__ = 1",
        "struct __spec__:\n    x: [1]",
        "struct S:\n    __class__: [1]",
        "struct S:\n    __weakref__: [1]",
    ],
)
def test_an_attribute_that_python_keeps_gets_a_warning(text):
    (found,) = analyse(Source("f.ss", text)).diagnostics
    assert found.code == "W0201" and found.span.text.startswith("__") and "Python" in found.note
