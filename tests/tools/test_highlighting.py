"""The Pygments lexer, and the VS Code grammar's lists of words."""

import json
import re
from pathlib import Path

import pytest
from pygments import lexers, token

from shapescript.editor.highlighting import CONSTANTS, TYPES
from shapescript.frontend.syntax.lexer import KEYWORDS, SOFT_KEYWORDS

ROOT = Path(__file__).parents[2]
EXTENSION = ROOT / "editors/vscode"


def test_each_kind_of_word():
    text = "## Doc\nfn größe(x: f16[n], k: size) = var + var(p.0.to) |> gelu |> mine(1e-3, 0..2, true)  # note"
    found = [
        f"{value} {str(kind).removeprefix('Token.')}"
        for kind, value in lexers.get_lexer_by_name("ss").get_tokens(text)
        if kind not in (token.Whitespace, token.Punctuation, token.Operator)
    ]
    assert ", ".join(found) == (
        "## Doc Literal.String.Doc, fn Keyword, größe Name.Function, x Name, f16 Keyword.Type, n Name, k Name, "
        "size Keyword.Type, var Name, var Name.Builtin, p Name, 0 Name.Attribute, to Name.Attribute, gelu Name.Builtin, "
        "mine Name, 1e-3 Literal.Number.Float, 0 Literal.Number.Integer, 2 Literal.Number.Integer, "
        "true Keyword.Constant, # note Comment.Single"
    )


def test_a_soft_keyword_is_one_only_where_its_statement_begins():
    text = "while while > 0:\n    while: [n] = while[1:]\n    if x: continue\n    y = continue\n"
    found = lexers.get_lexer_by_name("ss").get_tokens(text)
    assert [kind is token.Keyword for kind, word in found if word in SOFT_KEYWORDS] == [
        True,
        False,
        False,
        False,
        True,
        False,
    ]


@pytest.mark.parametrize(
    "path", [ROOT / "tests/properties/corpus.ss", ROOT / "examples/spotter/spotter.ss"], ids=["corpus", "spotter"]
)
def test_a_file_is_recognised_and_wholly_understood(path):
    text = path.read_text(encoding="utf-8")
    lexer = lexers.get_lexer_for_filename(path.name, text)
    kinds, values = zip(*lexer.get_tokens(text), strict=True)
    assert lexer.name == "ShapeScript" and token.Error not in kinds and "".join(values) == text


def test_the_grammar_has_the_language_s_words():
    (grammar,) = json.loads((EXTENSION / "package.json").read_text())["contributes"]["grammars"]
    rules = json.loads((EXTENSION / grammar["path"]).read_text())["patterns"]
    lists = [
        set(found[1].split("|")) for rule in rules if (found := re.fullmatch(r"\\b\(([\w|]+)\)\\b", rule["match"]))
    ]
    assert lists == [set(CONSTANTS), KEYWORDS - set(CONSTANTS), set(TYPES)]
