"""The examples in the README and in `docs/`.

A fence `ss` holds a valid program, and `ss NAME.ss` one that the page's later examples use as that file. `ss CODE` holds
one that fails with that code, and the `text` block after it is the diagnostic.
"""

import re
from pathlib import Path

import pytest

from shapescript.commands import ssc
from shapescript.frontend.program import analyse

ROOT = Path(__file__).parent.parent


def blocks(page):
    """Each fenced block's language, label and text. Python is padded, so that a traceback has the page's lines."""
    text = page.read_text(encoding="utf-8")
    for match in re.finditer(r"^```(\w*) ?(.*?)\n(.*?)^```$", text, re.DOTALL | re.MULTILINE):
        yield match[1], match[2], "\n" * text.count("\n", 0, match.start(3)) * (match[1] == "python") + match[3]


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```ss" in page.read_text("utf-8")]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(label, text):
    path = Path(label if label.endswith(".ss") else "example.ss")
    path.write_text(text, encoding="utf-8")
    return path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_programs_check(page):
    found = list(blocks(page))
    for i, (language, label, text) in enumerate(found):
        if language == "ss":
            diagnostics = analyse(save(label, text)).diagnostics
            assert [d.code for d in diagnostics] == re.findall(r"[EW]\d{4}", label), text
            if diagnostics:
                assert found[i + 1] == ("text", "", f"{diagnostics[0]}\n")


@pytest.mark.parametrize(
    "name",
    [
        "README.md",
        "docs/tutorial.md",
        "docs/language.md",
        "docs/library.md",
        "docs/training.md",
        "docs/debugging.md",
        "docs/importing.md",
    ],
)
def test_the_python_runs(name):
    page, variables = ROOT / name, {}
    for language, label, text in blocks(page):
        if language == "ss":
            save(label, text)
        elif language == "python":
            assert "assert" in text
            exec(compile(text, page, "exec"), variables)
    assert "shapescript" in variables


def test_the_stages_are_shown_as_they_print(capsys):
    found = list(blocks(ROOT / "docs/architecture.md"))
    save(*found[[language for language, *_ in found].index("ss")][1:])
    shown = [(stage, text) for language, stage, text in found if stage and language != "ss"]
    for stage, text in shown:
        assert ssc(["centre.ss", "--emit", stage, "--target", "cuda" if stage == "triton" else "cpu"]) == 0
        printed, at = capsys.readouterr().out, 0
        for piece in filter(None, map(str.strip, re.split("[…\n]", text))):
            assert (at := printed.find(piece, at)) >= 0, piece
    assert len(shown) == 5


def test_the_files_that_the_architecture_names_exist():
    names = re.findall(r"`(?:\.\./)?([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text("utf-8"))
    folders = ("frontend", "dialect", "lowering", "runtime", "shapescript", "tests")
    files = [f"/{path.relative_to(ROOT)}" for folder in folders for path in (ROOT / folder).rglob("*.py")]
    assert [name for name in names if not any(file.endswith(f"/{name}") for file in files)] == []
