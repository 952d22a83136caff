"""Damaged source text gives diagnostics or a program, never an exception."""

import json
import os
import re
from pathlib import Path

import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

from shapescript.dialect.types import DTYPES
from shapescript.editor.analysis import Analysis
from shapescript.editor.completion import completions
from shapescript.editor.names import Cursor
from shapescript.frontend.builtins import BUILTINS
from shapescript.frontend.check.higher_order import USAGES
from shapescript.frontend.diagnostics import CompileError, render
from shapescript.frontend.emit import to_torch
from shapescript.frontend.formatter import format_source
from shapescript.frontend.program import analyse
from shapescript.frontend.source import Source
from shapescript.frontend.syntax.lexer import KEYWORDS, SOFT_KEYWORDS
from shapescript.frontend.syntax.reading import read_source

CORPUS = Path(__file__).with_name("corpus.ss").read_text(encoding="utf-8").split("# ---\n")
LAYERS = "dim D = 4\ndim Rows = [b D]\nstruct Gain:\n    g: [D]\nfn norm(x: Rows, p: Gain) -> Rows = x * p.g\n"
SOURCES = 20_000 if os.environ.get("SHAPESCRIPT_FUZZ") == "long" else 1000


def tokens(text):
    return re.findall(r"\s+|\w+|\.\.\.|\.\.|\|>|->|\*\*|//|[<>=!]=|.", text)


WORDS = sorted(
    {
        *KEYWORDS,
        *SOFT_KEYWORDS,
        *USAGES,
        "range",
        *DTYPES,
        *BUILTINS,
        "_",
        "size",
        "int",
        "float",
        "Index",
        "lambda",
        "torch",
        "min",
        "\u2113",
    }
)
NUMBERS = ["0", "1", "-1", "2", "0.5", "1e999", str(2**31), str(2**62), str(2**63 - 1), str(2**63), "true", "nan"]
OPERATORS = ["+", "-", "*", "/", "//", "%", "@", "**", "<", "==", "&", "|", "^", "<<", ">>"]
CALLEES = [name for name in BUILTINS if name.isidentifier()]
# `$v` is a value, `$a` an axis, `$n` a number, `$o` an operator, `$f` a builtin and `$d` a dtype.
FORMS = """$f($v); $f($v, $v); $f($v, $v, $v); $f($v, over=$a); $f($v, $a); $f($v, $v, over=$a); $v |> $f($a, $a)
$v $o $v; $v $o $n; $a $o $a; -$v; $v > 0; $v, $v; $v to $d; $v as [$a ?z]; $v as [($a $o $a) ...]; $v as Index($a)
$v[$n]; $v[$v]; $v[$v, $v]; $v[..., $v]; $v[$a:$a, None]; $v[:, -$n::$n]; $v[$v > 0]; zeros($d[$a $a]); arange($a)
[$v for z in $a]; [$v[z $o $a] for z in $a]; einsum($v, $v: ... $a, $a ... -> ...); rearrange($v, z ... -> (... z))
reduce($v, ... ($a z) -> z, $f); repeat($v, ... -> z ..., z=$a); split($v, ... (2 z) -> z ...)"""
FORMS = re.split(r"; |\n", FORMS)
STATEMENTS = [*["new = %%"] * 4, "$v = %%", "$v[$a] = %%", "for step in $a: $v = %%", "if $v: $v = %%", "$v, new = %%"]
STATEMENTS += ["$v[$v] = %%", "$v[$v > 0] += %%", "while $v: $v -= %%", "for step in range($a, $n, $n): return %%"]
VOCABULARY = sorted({token for text in CORPUS for token in tokens(text)})
CHARACTERS = [*" \t\n\r\f\0\\\"'#.,:=?@_-*/()[]{}<>|!0e", "\u0301", "\u00a0", "\u2028", "\ufeff", "\u6f22", "\u0663"]


def is_operand(token):
    return re.fullmatch(r"\w+", token) and token not in KEYWORDS


def edit(random, pieces, replacements):
    """Deletes, swaps, doubles, replaces or inserts one piece."""
    i, j, new = random.randrange(len(pieces)), random.randrange(len(pieces)), random.choice(replacements)
    kind = random.choice(["delete", "swap", "double", "replace", "insert"])
    if kind == "swap":
        pieces[i], pieces[j] = pieces[j], pieces[i]
    else:
        pieces[i] = {"delete": "", "double": pieces[i] * 2, "replace": new, "insert": new + pieces[i]}[kind]
    return "".join(pieces)


def edit_character(random, text):
    return edit(random, list(text), CHARACTERS)


def edit_token(random, text):
    return edit(random, tokens(text), VOCABULARY)


def edit_line(random, text):
    return edit(random, text.splitlines(keepends=True), random.choice(CORPUS).splitlines(keepends=True))


def replace_by_its_like(random, text):
    """This mostly keeps the syntax right, so the mutant reaches the checker."""
    pieces = tokens(text)
    i = random.choice([i for i, piece in enumerate(pieces) if is_operand(piece) or piece in OPERATORS] or [0])
    own = [piece for piece in pieces if is_operand(piece)] or WORDS
    pieces[i] = random.choice(OPERATORS if pieces[i] in OPERATORS else random.choice([own, own, WORDS, NUMBERS]))
    return "".join(pieces)


def add_statement(random, text):
    """Starts a function with a statement made of its own names, which is unused and so may have any type."""
    headers = list(re.finditer(r"^(fn .*?\(.*\).*?)(:\n    | = (?!\d|true|false|EPS))", text, re.MULTILINE))
    if not headers:
        return text
    header = random.choice(headers)
    values = re.findall(r"(\w+):", header[1]) or NUMBERS
    axes = re.findall(r"\w+", " ".join(re.findall(r"\[.*?\]", header[1]))) or NUMBERS

    def fill(form, depth):
        def hole(match):
            if match[0] == "$v" and depth and random.random() < 0.4:
                return f"({fill(random.choice(FORMS), depth - 1)})"
            choices = {"$v": values, "$a": axes, "$n": NUMBERS, "$o": OPERATORS, "$f": CALLEES, "$d": list(DTYPES)}
            return random.choice(choices[match[0] if random.random() < 0.9 else random.choice(["$v", "$a", "$n"])])

        return re.sub(r"\$\w", hole, form)

    statement = fill(random.choice(STATEMENTS), 0).replace("%%", fill(random.choice(FORMS), 2))
    return f"{text[: header.end(1)]}:\n    {statement}\n    {'return ' * ('=' in header[2])}{text[header.end() :]}"


def rename(random, text):
    """Renaming throughout mostly keeps the program right, with names that clash."""
    names = re.findall(r"[^\W\d]\w*", text) or ["x"]
    old, new = random.choice(names), random.choice(random.choice([names, WORDS]))
    return "".join(new if piece == old else piece for piece in tokens(text))


def splice(random, text):
    """Puts a bracketed part of any program in place of one of this program's."""

    def part(of):
        return random.choice([*re.finditer(r"\w*\([^()]*\)|\w*\[[^][]*\]|(?<== ).*|\Z", of)])

    old = part(text)
    return text[: old.start()] + part(random.choice(CORPUS))[0] + text[old.end() :]


def cross(random, text):
    head, tail = tokens(text), tokens(random.choice(CORPUS))
    return "".join(head[: random.randrange(len(head))] + tail[random.randrange(len(tail)) :])


MUTATIONS = [
    edit_character,
    edit_token,
    edit_line,
    cross,
    *[rename, splice, replace_by_its_like, *[add_statement] * 2] * 2,
]


@st.composite
def mutants(draw):
    # Hypothesis favours the first of any choices, and a uniform spread over the text finds more.
    random = draw(st.randoms(use_true_random=True))
    text = random.choice(CORPUS)
    for _ in range(draw(st.sampled_from([1, 1, 2, 3]))):
        text = random.choice(MUTATIONS)(random, text) or "\n"
    return text


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mutants")
    (folder / "layers.ss").write_text(LAYERS)
    return str(folder / "mutant.ss")


@pytest.mark.parametrize("text", CORPUS, ids=range(len(CORPUS)))
def test_the_corpus_is_valid(text, path):
    assert analyse(Source(path, text)).diagnostics == []


def test_the_corpus_has_every_keyword():
    assert set(VOCABULARY) >= KEYWORDS


@settings(max_examples=SOURCES)
@given(text=mutants())
def test_a_mutant_gives_diagnostics_or_a_program(text, path):
    program = analyse(Source(path, text))
    rendered = render(program.diagnostics)
    for diagnostic in program.diagnostics:
        described = json.loads(json.dumps(diagnostic.to_json()))
        assert f"--> {described['file']}:{described['line']}:{described['column']}\n" in rendered
        assert 0 <= diagnostic.span.start <= diagnostic.span.end <= len(diagnostic.span.source.text)
    errors = [d.code for d in program.diagnostics if d.severity == "error"]
    event("a program" if not errors else "a syntax error" if min(errors) < "E02" else "a checker's error")
    if not errors:
        compile(to_torch.write(program.main), "mutant.py", "exec")


@settings(max_examples=SOURCES // 10)
@given(text=mutants(), random=st.randoms(use_true_random=True))
def test_the_editor_s_tools_take_a_mutant(text, random, path):
    source = Source(path, text)
    analysis = Analysis(source, read_source)
    assert all(0 <= offset <= len(source.text) for offset, _ in analysis.hints())
    for _ in range(5):
        place = Cursor(analysis, random.randrange(len(source.text) + 1))
        meanings = [place.meaning(), *completions(place)]
        assert all(
            each.span.text.lstrip("?") in (each.name, "")
            for each in meanings
            if each and each.span and each.span.text.isascii()
        )
    try:
        tidy = Source(path, format_source(source))
    except CompileError as error:
        assert error.diagnostics[0] in analysis.program.diagnostics
    else:
        assert format_source(tidy) == tidy.text
        assert [d.code for d in analyse(tidy).diagnostics] == [d.code for d in analysis.program.diagnostics]
