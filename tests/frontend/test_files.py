"""Encodings, imports and overrides."""

import codecs
from pathlib import Path

import pytest

import shapescript
from shapescript.dialect.types import DType
from shapescript.frontend.diagnostics import CompileError
from shapescript.frontend.program import DefineError, analyse, check
from shapescript.frontend.source import Source


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Writes a `.ss` file for each keyword, and checks `main.ss`."""
    monkeypatch.chdir(tmp_path)

    def write(**contents):
        for name, content in contents.items():
            Path(f"{name}.ss").write_bytes(content.encode() if isinstance(content, str) else content)
        return analyse("main.ss")

    return write


def reports(program):
    return [f"{d.span} {d.code}" for d in program.diagnostics]


TEXT = "## Größe,\n## twice.\nfn größe(θ: [n]) -> [n]:\n    y = θ * 2  # ✓\n\n    return θ + z\n"
FORMS = {
    "plain": TEXT.encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "trailing blanks": TEXT.replace("\n", " \t\n").encode(),
    "no last newline": TEXT.rstrip().encode(),
    "utf-16-le": codecs.BOM_UTF16_LE + TEXT.encode("utf-16-le"),
    "utf-16-be": codecs.BOM_UTF16_BE + TEXT.replace("\n", "\r\n").encode("utf-16-be"),
    "a tab beside spaces": TEXT.replace("    y", "\ty").encode(),
    "non-breaking spaces": TEXT.replace("    ", "\u00a0" * 4).replace(" = ", "\u00a0=\u202f").encode(),
    "combining accents": TEXT.replace("fn größe", "fn gro\u0308ße").encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_file_reads_the_same(form, files):
    program = files(main=FORMS[form])
    assert reports(program) == ["main.ss:6:16 E0201"]
    assert program.main.functions["größe"].syntax.doc == "Größe,\ntwice."


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"dim D = 1\n# caf\xe9", "main.ss:2:6 E0001"),
        ("dim D = 1".encode("utf-16")[:-1], "main.ss:1:1 E0001"),
        ("dim D = 1\ndim E = 2\n".encode("utf-16-le"), "main.ss:1:2 E0001"),
        ("dim D = 1\ndim E = 2\n".encode("utf-32"), "main.ss:1:1 E0001"),
    ],
    ids=["latin-1", "cut short", "utf-16 with no mark", "utf-32"],
)
def test_other_bytes_give_one_error(data, expected, files):
    assert reports(files(main=data)) == [expected]


def test_a_comment_in_a_body_does_not_document_the_next_item(files):
    program = files(main="fn f() -> int:\n    return 1\n    ## stray\n## Own.\nfn g() -> int = 2")
    assert program.main.functions["g"].syntax.doc == "Own."


@pytest.mark.parametrize("text", ["", "\n\n", "# nothing"])
def test_a_file_may_have_no_items(text, files):
    assert files(main=text).main.own() == {}


@pytest.mark.parametrize(
    ("line", "devices"), [("", ("cpu", "cuda")), ("devices cpu", ("cpu",)), ("devices cuda, cpu", ("cpu", "cuda"))]
)
def test_devices(line, devices):
    assert check(Source("f.ss", line)).main.devices == devices


LAYERS = "dim D = 8\ndim Rows = [b D]\nstruct Gain:\n    g: [D]\nfn norm(x: Rows, p: Gain) -> Rows = x * p.g\n"


@pytest.mark.parametrize(
    ("main", "others", "expected"),
    [
        ("from layers import norm, D, Gain\nfn f(x: [n D], p: Gain) -> [n D] = norm(x, p)", {}, []),
        ("from layers import (Rows,\n    Gain)\nfn f(x: Rows) -> [b 8] = x", {}, []),
        ("from layers import Rows\nfn f(y: [D], x: Rows) -> [b 8] = x", {}, []),
        ("from layers import Rows\ndim D = 4\nfn f(x: Rows) -> [b D] = x", {}, ["main.ss:3:26 E0401"]),
        (
            "from layers import Gain\nfrom both import norm\nfn f(x: [1 8], p: Gain) -> [1 8] = norm(x, p)",
            {"both": "from layers import norm"},
            [],
        ),
        (
            "from layers import norm\nstruct Gain:\n    g: [8]\nfn f(x: [1 8], p: Gain) -> [1 8] = norm(x, p)",
            {},
            ["main.ss:4:44 E0302"],
        ),
        ("from layers import norm\nfn f(x: [n]) -> [D] = x", {}, ["main.ss:2:18 E0201"]),
        ("from layers import nrom\nfn f(x: [n]) -> [n] = nrom(x)", {}, ["main.ss:1:20 E0204"]),
        ("from nowhere import g\nfn f(x: [n]) -> [n] = g(x)", {}, ["main.ss:1:6 E0204"]),
        ("from layers import D\ndim D = 8", {}, ["main.ss:2:5 E0202"]),
        ("from layers.inner import D", {}, ["main.ss:1:6 E0204"]),
        ("from layers. import D", {}, ["main.ss:1:14 E0205"]),
        ("from std import D", {"std": "dim D = 1"}, []),
        ("import layers", {}, ["main.ss:1:1 E0104"]),
        ("from main import D", {}, ["main.ss:1:6 E0203"]),
        ("from back import E\ndim D = E", {"back": "from main import D\ndim E = 1"}, ["back.ss:1:6 E0203"]),
        ("from bad import E\ndim D = E", {"bad": "dim E = 1 +"}, ["bad.ss:1:12 E0102"]),
        ("from bad import E\ndim D = E", {"bad": b"\xff"}, ["bad.ss:1:1 E0001"]),
    ],
)
def test_imports(main, others, expected, files):
    assert reports(files(main=main, layers=LAYERS, **others)) == expected


def test_an_import_is_beside_the_importing_file(tmp_path):
    (tmp_path / "layers.ss").write_text(LAYERS)
    (tmp_path / "main.ss").write_text("from layers import D\ndim E = 2 * D")
    assert check(tmp_path / "main.ss", {"D": 5}).main.own()["E"].constant == 10


def test_a_linked_file_finds_its_own_imports(files, tmp_path):
    (library := tmp_path / "library").mkdir()
    (library / "layers.ss").write_text(LAYERS)
    (library / "inner.ss").write_text("from layers import norm")
    (library / "outer.ss").write_text("from inner import norm")
    for name in ("outer.ss", "layers.ss"):
        Path(name).symlink_to(Path("library", name))
    # `layers.ss` is reached both ways, and has one `Gain`.
    main = "from outer import norm\nfrom layers import Gain\nfn f(x: [1 8], p: Gain) -> [1 8] = norm(x, p)"
    assert reports(files(main=main)) == []
    (library / "inner.ss").unlink()
    (found,) = files(main=main).diagnostics
    assert "`inner.ss`" in found.message and f"`{library / 'inner.ss'}`" in found.message


def save(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def test_the_order_of_the_places_that_an_import_is_looked_for(tmp_path, monkeypatch):
    """The cache of interfaces must notice each new file too."""
    main = save(tmp_path / "app/main.ss", "from blocks.inner import D")
    save(tmp_path / "app/blocks/inner.ss", "from acme.sizes import D")
    save(tmp_path / "site/acme/__init__.py", "raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("SHAPESCRIPT_PATH", f"{tmp_path / 'first'}::{tmp_path / 'second'}")
    for number, folder in enumerate(["site", "second", "first", "app", "app/blocks"]):
        save(tmp_path / folder / "acme/sizes.ss", f"dim D = {number}")
        assert [shapescript.load(main, backend=backend).D for backend in ("native", "torch")] == [number] * 2


def test_a_file_that_is_reached_by_two_names_is_one_module(files):
    save(Path("blocks/layers.ss"), LAYERS)
    save(Path("blocks/outer.ss"), "from layers import norm")
    main = (
        "from blocks.outer import norm\nfrom blocks.layers import Gain\nfn f(x: [1 8], p: Gain) -> [1 8] = norm(x, p)"
    )
    assert reports(files(main=main)) == []


SETTINGS = Source("f.ss", "dim D = 8\ndim H = 2\ndim Dh = D / H\ndtype W = f32\nconst EPS = 0.1")


def test_overrides_reach_what_is_derived():
    own = check(SETTINGS, {"D": "12", "H": 3, "W": "bf16"}).main.own()
    assert (own["Dh"].constant, own["W"]) == (4, DType.BF16)


def test_an_override_is_checked_like_the_text():
    with pytest.raises(CompileError, match="`D` is not a multiple of `H`"):
        check(SETTINGS, {"H": 3})


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("Dh", 2, "`Dh` is not a dim with a literal value, nor a dtype; this file lets you define D, H, W"),
        ("EPS", 1, "`EPS` is not a dim"),
        ("D", -2, "whole number"),
        ("D", 2.0, "whole number"),
        ("D", True, "whole number"),
        ("D", None, "whole number"),
        ("W", "float", "must be one of"),
    ],
)
def test_a_wrong_override(name, value, message):
    with pytest.raises(DefineError, match=message):
        check(SETTINGS, {name: value})
