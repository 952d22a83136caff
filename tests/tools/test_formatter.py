"""`shapescript fmt` gives one layout, keeps comments and meaning, and is stable."""

import io
import os
import random
import re
import sys
from pathlib import Path

import pytest
from generator import generate

from shapescript import CompileError, commands
from shapescript.frontend.emit import to_torch
from shapescript.frontend.formatter import format_source, wrapping
from shapescript.frontend.program import analyse
from shapescript.frontend.source import Source
from shapescript.frontend.syntax.lexer import lex

ROOT = Path(__file__).parents[2]
FILES = [path for folder in ("examples", "bench", "tests") for path in sorted(ROOT.glob(f"{folder}/**/*.ss"))]
WITH_SYNTAX_ERRORS = {"items", "signatures", "statements", "habits", "independent"}  # on purpose, in tests/frontend
CORPUS = (ROOT / "tests/properties/corpus.ss").read_text(encoding="utf-8").split("# ---\n")
ROUNDS = 30 if os.environ.get("SHAPESCRIPT_FUZZ") == "long" else 1


def formatted(text):
    return format_source(Source("f.ss", text))


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(ROOT)))
def test_our_files_are_formatted(path, capsys):
    status, errors = commands.shapescript(["fmt", "--check", str(path)]), capsys.readouterr().err
    if "frontend" in path.parts and path.stem in WITH_SYNTAX_ERRORS:
        assert status == 1 and "error[E010" in errors
    else:
        assert (status, errors) == (0, "")


LONG = "a_long_name_for_a_tensor"
LAYOUTS = {
    "spaces": (
        "fn  f [ T : int ] ( mut x :T [ b , 2 * n , ( m+1 ) ] , k=2)->[ h = 3 ? j ]=g( - x**2 , over = b )[ : , 1 : - 1 ]",
        "fn f[T: int](mut x: T[b 2*n (m + 1)], k = 2) -> [h=3 ?j] = g(-x ** 2, over=b)[:, 1:-1]\n",
    ),
    "patterns": (
        "fn f()=einsum(x,y:b(h w),...->(b h)w)|>rearrange((a b)1->())as[max(n,1),min,(2)]",
        "fn f() = einsum(x, y: b (h w), ... -> (b h) w) |> rearrange((a b) 1 -> ()) as [max(n, 1) min, (2)]\n",
    ),
    "slices": ("fn f()=x[i:i+3,:n-1,::2,a+1::2,...]", "fn f() = x[i : i + 3, : n - 1, ::2, a + 1 :: 2, ...]\n"),
    "loops": (
        "from a . b import c\nfn f():\n  while(a<<1)^~b:x[i]-=1\n  while -a:continue\n  while (1)\n  y=[p,q]",
        "from a.b import c\n\nfn f():\n    while (a << 1) ^ ~b:\n        x[i] -= 1\n    while -a:\n        continue\n"
        "    while(1)\n    y = [p, q]\n",
    ),
    "fields": ("struct S:\n  a:bf16 T(2)[3]\n  b:[2*n]=-1", "struct S:\n    a: bf16 T(2)[3]\n    b: [2*n] = -1\n"),
    "dots": ("domain D=0 .. .5\nfn f()=p . 0 . to [ 1 ]", "domain D = 0.. .5\nfn f() = p.0.to[1]\n"),
    "blocks": (
        "\n\ndim A=1\n@ schedule( tile = ( m = 4 ) )\n\nfn f():\n\n\tif a: return\n\n\n\telse:\n\t   b=1\ndim B=2\n\n\n",
        "dim A = 1\n\n@schedule(tile=(m=4))\nfn f():\n    if a:\n        return\n\n    else:\n        b = 1\n\ndim B = 2\n",
    ),
    "short lines are joined": ("fn f(a: [n],\n  b: [n]) = g(\na)", "fn f(a: [n], b: [n]) = g(a)\n"),
    "a broken pipeline stays so": ("fn f() = x |> a\n |> b", "fn f() = x\n    |> a\n    |> b\n"),
    "a last comma keeps a list open": ("fn f() = g(a, b,)", "fn f() = g(\n    a,\n    b,\n)\n"),
    "a long pipeline": ("fn f() = x" + f" |> {LONG}" * 5, "fn f() = x\n" + f"    |> {LONG}\n" * 5),
    "a long call": (f"fn f() = g({', '.join([LONG] * 5)})", "fn f() = g(\n" + f"    {LONG},\n" * 5 + ")\n"),
    "a long sum": (
        f"fn f() = ({' + '.join([f'{LONG} * 2'] * 5)})",
        f"fn f() = (\n    {LONG} * 2\n" + f"    + {LONG} * 2\n" * 4 + ")\n",
    ),
    "comments": (
        "#one\nfn f(a: [n], # two\n b: [n]): # three\n # four\n  return a#five\n  # six\n  |> g\n  ## seven\n## eight\ndim D=1\n#nine",
        "#one\nfn f(\n    a: [n],  # two\n    b: [n],\n):  # three\n    # four\n    return a  #five\n        # six\n        |> g\n"
        "    ## seven\n\n## eight\ndim D = 1\n#nine\n",
    ),
    "a stray `##` documents nothing": ("dim A = 1\n  ## stray\ndim B = 2", "dim A = 1\n    ## stray\ndim B = 2\n"),
    "nothing": (" \n\n", ""),
    "only comments": ("\n  # a\n\n\n# b", "# a\n\n# b\n"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout(name):
    before, after = LAYOUTS[name]
    assert formatted(before) == after == formatted(after)


def scrambled(text, chance, with_comments):
    """The same tokens, with other spaces, indents and line breaks."""
    source, step, pieces = Source("f.ss", text), chance.choice([" ", "  ", "\t", " " * 8]), []

    def comment():
        return f"# {len(pieces)} é ( ' |>" * (with_comments and chance.random() < 0.3)

    def write(lines, level):
        for line in lines:
            pieces.append("".join(f"## {part}\n" for part in (line.doc or "").splitlines()) + step * level)
            depth, end = 0, line.span.start
            for token in line.tokens:
                gap, is_stage = text[end : token.span.start], token.kind == "|>"
                may_break = with_comments if is_stage else depth  # Whether a pipeline is broken is the author's choice.
                if token is not line.tokens[0] and token.kind != ".":
                    if (may_break and chance.random() < 0.15) or (is_stage and "\n" in gap):
                        pieces.append(f"{comment()}\n {comment()}\n" + " " * chance.randrange(1, 9))
                    pieces.append(" " * chance.randrange(bool(gap), 3))
                pieces.append(token.span.text)
                depth, end = depth + (token.kind in "([") - (token.kind in ")]"), token.span.end
            pieces.append(f" {comment()}\n" + f"{step * chance.randrange(3)}{comment()}\n" * with_comments)
            write(line.block, level + 1)

    write(lex(source), 0)
    return "".join(pieces)


def meaning(text):
    """The PyTorch code of a program, without the positions and the quoted source in its messages."""
    code = to_torch.write(analyse(Source("f.ss", text)).main).partition("_module = ")[0]
    return re.sub(r"'where': .*?\}(?=[,)])|loop at f\.ss:\d+", "", code)


def comments(text):
    return [found.rstrip() for found in re.findall("#.*", text)]


def check_properties(text, chance, monkeypatch):
    monkeypatch.setattr(wrapping, "WIDTH", chance.choice([120, 120, 60, 25]))
    assert formatted(scrambled(text, chance, False)) == formatted(scrambled(text, chance, False))
    messy = scrambled(text, chance, True)
    tidy = formatted(messy)
    assert formatted(tidy) == tidy and comments(tidy) == comments(messy)
    assert not re.search(r"[ \t]$|\t|\n\n\n", tidy, re.MULTILINE)
    return tidy


@pytest.mark.parametrize("seed", range(40 * ROUNDS))
def test_generated_programs(seed, monkeypatch):
    chance = random.Random(seed)
    text = generate(chance).source()
    assert meaning(check_properties(text, chance, monkeypatch)) == meaning(text)


@pytest.mark.parametrize("index", range(len(CORPUS)))
def test_every_form_of_the_language(index, monkeypatch):
    for seed in range(5 * ROUNDS):
        check_properties(CORPUS[index], random.Random(seed), monkeypatch)


def test_a_syntax_error_is_refused_and_a_wrong_shape_is_not():
    with pytest.raises(CompileError, match="never closed"):
        formatted("fn f() = (1")
    assert formatted("fn f(x:[n])->[m]=y") == "fn f(x: [n]) -> [m] = y\n"


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("wrong.ss").write_text("dim A=(")
    Path("latin.ss").write_bytes(b"dim  \xe9=1")
    Path("real.ss").write_text("dim  É=1\r\n", encoding="utf-16")
    Path("real.ss").chmod(0o640)
    Path("link.ss").symlink_to("real.ss")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert commands.shapescript(["fmt", "--check", "link.ss"]) == 1 and "link.ss is not" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
    assert commands.shapescript(["fmt", "wrong.ss", "latin.ss", "link.ss"]) == 1
    assert re.findall(r"error\[(\w+)", capsys.readouterr().err) == ["E0102", "E0001"]
    after = before | dict.fromkeys([Path("real.ss"), Path("link.ss")], "dim É = 1\n".encode())
    assert {path: path.read_bytes() for path in Path().iterdir()} == after
    assert Path("link.ss").is_symlink() and Path("real.ss").stat().st_mode & 0o777 == 0o640
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"dim A=1")))
    assert commands.shapescript(["fmt", "-"]) == 0 and capsys.readouterr().out == "dim A = 1\n"
