"""The language server, through a real client. `‸` marks the cursor."""

from pathlib import Path

import pytest
from editor_client import Editor
from lsprotocol import types as lsp

X = "\U0001d465"  # a letter that takes two UTF-16 units
LAYERS = """## Die Größe.
dim D = 8
dim Twice = 2 * D

struct Norm(d):
    gain: [d]
    bias: [d]

struct Model:
    norms: Norm(D)[3]

## Scales, then shifts.
fn norm(x: [... D], p: Norm(D), eps = 1e-5) -> [... D] = layer_norm(x, over=D, eps=eps) * p.gain + p.bias
"""
MAIN = f"""from layers import D, Model, Twice, norm

fn größe({X}: [b n D], model: Model, n2: [n]) -> [b D]:  # 🙂\u2028
    {X}2 = {X} |> norm(model.norms[0], eps=0.1) |> mean(over=n)
    for layer in model.norms:
        {X}2 = {X}2 * layer.gain
    n, half = split({X}, b n (2 h) -> b n h)
    return {X}2 + sum(n, over=(n, h))
"""


@pytest.fixture(scope="module", params=["utf-16", "utf-8"])
def running(request):
    with Editor(request.param) as editor:
        yield editor


@pytest.fixture
def editor(running):
    yield running
    for uri in list(running.texts):
        running.close(uri)


@pytest.fixture
def uri(tmp_path):
    folder = tmp_path / "my modèles #1"
    folder.mkdir()
    (folder / "layers.ss").write_text(LAYERS, encoding="utf-8")
    (folder / "shared/blocks").mkdir(parents=True)
    (folder / "shared/blocks/sizes.ss").write_text("dim Width = 4")
    return (folder / "main.ss").as_uri()


def at_cursor(editor, uri, text, feature, parameters):
    before, after = text.split("‸")
    editor.write(uri, before + after)
    return editor.ask(feature, parameters, uri, position=editor.position(before))


def marked(place):
    assert MAIN.count(place.replace("‸", "")) == 1
    return MAIN.replace(place.replace("‸", ""), place)


def edited(editor, text, edit):
    return text[: editor.offset(text, edit.range.start)] + edit.new_text + text[editor.offset(text, edit.range.end) :]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_diagnostic_and_its_fix(editor, uri, newline):
    right = MAIN.replace("\n", newline)
    assert editor.write(uri, right) == []
    wrong = right.replace("|> mean", "|> maen")
    (found,) = editor.write(uri, wrong)
    assert (found.code, found.message) == ("E0201", "there is no function `maen`\nhelp: did you mean `mean`?")
    assert found.range.start == editor.position(wrong.partition("maen")[0])
    context = lsp.CodeActionContext([found])
    (fix,) = editor.ask("code_action", lsp.CodeActionParams, uri, range=found.range, context=context)
    assert edited(editor, wrong, *fix.edit.changes[uri]) == right
    elsewhere = lsp.Range(lsp.Position(0, 0), lsp.Position(0, 3))
    assert not editor.ask("code_action", lsp.CodeActionParams, uri, range=elsewhere, context=context)
    assert editor.close(uri) == []


def test_an_import_sees_the_unsaved_buffer(editor, uri):
    layers = uri.replace("main.ss", "layers.ss")
    assert editor.write(layers, LAYERS) == editor.write(uri, MAIN) == []
    assert len(editor.write(layers, LAYERS.replace("p.bias", "p.shift"))) == 1
    (found,) = editor.diagnostics(uri)
    assert (found.message, found.range.start.character) == ("`layers.ss` has errors", 5)
    assert found.related_information[0].location.uri == layers
    editor.close(layers)
    assert editor.diagnostics(uri) == []


def with_hints(editor, uri, text):
    editor.write(uri, text)
    for offset, label in sorted(((editor.offset(text, h.position), h.label) for h in editor.hints(uri)), reverse=True):
        text = f"{text[:offset]}«{label}»{text[offset:]}"
    return text.split("\n")


def test_hints(editor, uri):
    assert with_hints(editor, uri, MAIN)[3:7] == [
        f"    {X}2«: [b D]» = {X} |> norm(model.norms[0], eps=0.1)«: [b n D]» |> mean(over=n)«: [b D]»",
        "    for layer in model.norms:",
        f"        {X}2«: [b D]» = {X}2 * layer.gain",
        f"    n«: [b n h=(D / 2)]», half«: [b n h=(D / 2)]» = split({X}, b n (2 h) -> b n h)",
    ]


def test_hints_around_errors_and_for_any_dtype(editor):
    text = (
        "fn f[T](x: T[n], y: [m]) -> [oops]:\n    a = x[:2] |> abs |> nothing\n    b = y +\n    c = x > 0\n    d = (y"
    )
    lines = with_hints(editor, "untitled:Untitled-1", text)
    assert lines[1:4] == ["    a = x[:2] |> abs«: T[min(n, 2)]» |> nothing", "    b = y +", "    c«: bool[n]» = x > 0"]


@pytest.mark.parametrize(
    ("place", "shown", "target"),
    [
        (f"= ‸{X} |>", f"{X}: [b n D]", f"main.ss {X}: [b n D], "),
        (f"= {X}‸2 *", f"{X}2: [b D]", f"main.ss {X}2 = {X} |>"),
        (
            "|> no‸rm(",
            "fn norm(x: [... D], p: Norm(D), eps = 1e-5) -> [... D]\n```\nScales, then shifts.",
            "layers.ss norm(x",
        ),
        ("-> [b ‸D]", "dim D = 8\n```\nDie Größe.", "layers.ss D = 8"),
        ("Tw‸ice", "dim Twice = 2 * D  # 16", "layers.ss Twice ="),
        (": Mo‸del", "struct Model:\n    norms: Norm(D)[3]", "layers.ss Model:"),
        ("layer.ga‸in", "gain: [d=D]", "layers.ss gain: [d]"),
        ("* la‸yer", "layer: Norm(D)", "main.ss layer in"),
        ("ep‸s=", "eps = 1e-5", "layers.ss eps = 1e-5"),
        ("sum(‸n,", "n: [b n h=(D / 2)]", "main.ss n, half"),
        ("over=(‸n,", "n  # an axis", "main.ss n D], model"),
        ("(n, ‸h)", "h=(D / 2)  # an axis", "main.ss h) -> b n h"),
        ("from la‸yers", "layers.ss", "layers.ss ## Die"),
        ("me‸an", "mean(x, over=)", None),
        (" ‸* layer", "[b D]", None),
    ],
)
def test_hover_and_definition(editor, uri, place, shown, target):
    assert shown in at_cursor(editor, uri, marked(place), "hover", lsp.HoverParams).contents.value
    found = at_cursor(editor, uri, marked(place), "definition", lsp.DefinitionParams)
    if target is None:
        assert found is None
    else:
        name, _, start = target.partition(" ")
        text = MAIN if name == "main.ss" else LAYERS
        assert found.uri == uri.replace("main.ss", name) and found.range.start == editor.position(
            text.partition(start)[0]
        )


HEAD = MAIN.partition("    n, half")[0]


@pytest.mark.parametrize(
    ("text", "offered", "withheld"),
    [
        (HEAD + "    y = model.‸", {"norms"}, {"model", "relu"}),
        (HEAD + "    y = add(n2, model.norms[1].g‸\n    return y\n", {"gain", "bias"}, {"norms"}),
        (HEAD + "        y = layer.‸\n", {"gain", "bias"}, {"norms"}),
        (HEAD + "    y = sum(n2, over=‸", {"b", "n", "D"}, {"n2", "relu"}),
        (HEAD + "    y = n2 |> ‸", {"norm", "relu", "größe"}, {"n2", "D"}),
        (
            HEAD + "    ‸\n    later = 1\n",
            {X, f"{X}2", "model", "n", "Model", "softmax", "return", "f16"},
            {"later", "fn"},
        ),
        (HEAD + "‸", {"fn", "struct"}, {"model"}),
        ("from ‸", {"layers"}, {"main"}),
        ("from shared.‸", {"blocks"}, {"layers"}),
        ("from shared.blocks.sizes import ‸", {"Width"}, {"norm"}),
        ("from layers import D, ‸", {"Norm", "norm"}, {"relu"}),
        (HEAD + "    # model.‸", set(), {"norms", "model"}),
    ],
)
def test_completion(editor, uri, text, offered, withheld):
    labels = {item.label for item in at_cursor(editor, uri, text, "completion", lsp.CompletionParams)}
    assert offered <= labels and not withheld & labels


def test_formatting(editor, uri):
    def edits(text):
        editor.write(uri, text)
        return editor.ask("formatting", lsp.DocumentFormattingParams, uri, options=lsp.FormattingOptions(4, True))

    tidy = MAIN.replace("\u2028", "")
    messy = tidy.replace(" = ", "=").replace("    ", "\t") + f"dim {X}=1"
    assert edited(editor, messy, *edits(messy)) == f"{tidy}\ndim {X} = 1\n"
    assert not edits(tidy) and not edits(tidy + "fn broken(")


def test_every_request_is_answered_while_a_file_is_typed(editor, uri):
    text = (Path(__file__).parents[2] / "examples/lstm.ss").read_text(encoding="utf-8")
    for source, stride in ((MAIN, 7), (text, 71)):
        for end in range(editor.encoding == "utf-8", len(source), stride):
            typed = source[:end] + "‸"
            at_cursor(editor, uri, typed, "hover", lsp.HoverParams)
            assert editor.ask("completion", lsp.CompletionParams, uri, position=editor.position(typed[:-1])) is not None
            assert editor.hints(uri) is not None
    assert editor.complaints == []
