"""The Pygments lexer. Its words come from the language's own tables."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, ClassVar

from pygments.lexer import RegexLexer, bygroups, words
from pygments.token import Comment, Keyword, Name, Number, Operator, Punctuation, String, Whitespace

from shapescript.dialect.types import DTYPES, RANGES
from shapescript.frontend.builtins import BUILTINS
from shapescript.frontend.check.higher_order import USAGES
from shapescript.frontend.syntax.lexer import KEYWORDS

CONSTANTS = ("None", "false", "inf", "nan", "pi", "true")
TYPES = (*DTYPES, *RANGES, "Index", "int", "float")
FUNCTIONS = ("cdiv", "print", "range", *USAGES, *(name for name in BUILTINS if name.isidentifier()))
_NAME = r"[^\W\d][\w\u0300-\u036f]*"


def _soft_keyword(lexer: object, match: re.Match[str]) -> Iterator[tuple[int, object, str]]:
    before = match.string[match.string.rfind("\n", 0, match.start()) + 1 : match.start()].strip()
    yield match.start(), Keyword if before[-1:] in ("", ":") else Name, match.group()


class ShapeScriptLexer(RegexLexer):
    name = "ShapeScript"
    aliases: ClassVar[list[str]] = ["shapescript", "ss"]
    filenames: ClassVar[list[str]] = ["*.ss"]
    mimetypes: ClassVar[list[str]] = ["text/x-shapescript"]

    tokens: ClassVar[dict[str, list[Any]]] = {
        "root": [
            (r"\s+", Whitespace),
            (r"##.*", String.Doc),
            (r"#.*", Comment.Single),
            (r"\"[^\"\n]*\"|'[^'\n]*'", String),
            (r"^@schedule\b", Name.Decorator),
            (rf"(fn)( +)({_NAME})", bygroups(Keyword, Whitespace, Name.Function)),
            (rf"(struct)( +)({_NAME})", bygroups(Keyword, Whitespace, Name.Class)),
            (r"\.\.\.?", Operator),
            (r"(?<=[\w)\]])(\.)(\w+)", bygroups(Punctuation, Name.Attribute)),
            (r"(\d[\d_]*)?\.\d+([eE][-+]?\d+)?|\d[\d_]*[eE][-+]?\d+", Number.Float),
            (r"\d[\d_]*", Number.Integer),
            (words(CONSTANTS, suffix=r"\b"), Keyword.Constant),
            (words(sorted(KEYWORDS), suffix=r"\b"), Keyword),
            # These are names unless they stand as their statements do.
            (r"while\b(?! *[:=])(?=[^#\n]*:)|continue(?= *(#|$))", _soft_keyword),
            (r"assert(?= +[\w(!~-])(?! +as\b| +-=)", _soft_keyword),
            (words(TYPES, suffix=r"\b"), Keyword.Type),
            (r"(?<=: )size\b", Keyword.Type),
            # A builtin's name is free for a variable, so it is one only where it is called.
            (words(FUNCTIONS, suffix=r"(?=\()"), Name.Builtin),
            (words(FUNCTIONS, prefix=r"(?<=\|> )", suffix=r"\b"), Name.Builtin),
            (r"causal\b", Name.Builtin),
            (_NAME, Name),
            (r"\|>|->|\*\*|//|[<>=!]=|[-+*/%@<>=!&|^~?]", Operator),
            (r"[()\[\],:.]", Punctuation),
        ]
    }

    def analyse_text(text: str) -> float:
        """Tells our files from Scheme's, which have the suffix `.ss` too. Pygments calls this without an instance."""
        return 0.9 * any(line.startswith(("fn ", "dim ", "devices ")) for line in text.splitlines())
