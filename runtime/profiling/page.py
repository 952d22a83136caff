"""Shows a profile's JSON as one HTML file, with no script and nothing to fetch."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import PurePath
from xml.etree.ElementTree import Element, tostring

from shapescript.runtime.errors import Json
from shapescript.runtime.profiling import table
from shapescript.runtime.profiling.markup import element
from shapescript.runtime.profiling.roofline import roofline

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_WHOLE_FILE, _CONTEXT = 40, 3  # A longer file shows only so many lines around those that take time.
_MOST_HOLDERS = 12
_DARKEST = 0.7  # the opacity of the slowest line's shade


def _listing(heads: Sequence[str], figure_count: int, rows: Sequence[Sequence[Element | str]], name: str) -> Element:
    """The first columns hold figures. Each row can be linked to, by `name` and its number."""

    def cells(tag: str, row: Sequence[Element | str]) -> list[Element]:
        return [element(tag, x, class_="figure" if i < figure_count else "words") for i, x in enumerate(row)]

    body = (element("tr", *cells("td", row), id=f"{name}{number}") for number, row in enumerate(rows, 1))
    return element(
        "div", element("table", element("tr", *cells("th", heads)), *body, class_="listing"), class_="scrolls"
    )


def _linked(words: str, lines: Sequence[str], anchors: Mapping[str, str]) -> Element | str:
    target = next((anchors[line] for line in lines if line in anchors), None)
    return element("a", words, href=f"#{target}") if target else words


def _source_rows(text: str, times: Mapping[int, Json], prefix: str, total: float, most: float) -> Iterator[Element]:
    lines, is_cut = text.rstrip("\n").split("\n"), False
    near = {line + step for line in times for step in range(-_CONTEXT, _CONTEXT + 1)}
    yield element("tr", *(element("th", x, class_="figure") for x in ("time", "share", "in calls", "")), element("th"))
    for number, line in enumerate(lines, 1):
        if len(lines) > _WHOLE_FILE and number not in near:
            if not is_cut:
                yield element("tr", element("td", colspan=3), element("td", "⋮", class_="figure"), element("td"))
            is_cut = True
            continue
        own, inside = (times.get(number, {}).get(key, 0) for key in ("seconds", "seconds_in_calls"))
        figures = [table.show_seconds(own), f"{own / total:.1%}"] if own else ["", ""]
        figures += [f"{inside / total:.1%}" if inside else "", str(number)]
        shade, is_cut = f"--share: {_DARKEST * math.sqrt((own + inside) / most):.3f}", False
        cells = (element("td", x, class_="figure") for x in figures)
        yield element("tr", *cells, element("td", line, style=shade), id=f"{prefix}{number}")


def _sources(profile: Json, sources: Mapping[str, str]) -> tuple[list[Element], dict[str, str]]:
    """Gives each file that has taken time, and the anchor of each `file:line` there."""
    files: dict[str, dict[int, Json]] = {}
    for x in sorted(profile["lines"], key=lambda x: -x["seconds"] - x["seconds_in_calls"]):
        files.setdefault(x["file"], {})[x["line"]] = x
    total = sum(x["seconds"] for x in profile["lines"]) or 1
    most = max((x["seconds"] + x["seconds_in_calls"] for x in profile["lines"]), default=0) or 1
    shown, anchors = list[Element](), dict[str, str]()
    for i, path in enumerate(path for path in files if path in sources):
        rows = _source_rows(sources[path], files[path], f"file{i}-", total, most)
        shown += [element("h3", PurePath(path).name, title=path), element("table", *rows, class_="source")]
        anchors |= {f"{PurePath(path).name}:{line}": f"file{i}-{line}" for line in files[path]}
    return shown, anchors


def _sections(profile: Json, sources: Mapping[str, str]) -> list[Element]:
    (files, anchors), numbered = _sources(profile, sources), list(enumerate(profile["kernels"], 1))
    kernels = [
        [
            str(number),
            *table.figures(x, profile["peaks"]),
            table.show_function(x),
            _linked(table.show_origin(x), x["lines"], anchors),
            _linked(table.show_lines(x["callers"]), x["callers"], anchors),
            x["reason"],
        ]
        for number, x in numbered
    ]
    plots = [
        part
        for device, peaks in profile["peaks"].items()
        for part in (
            element("h2", f"Roofline on {device}"),
            roofline([pair for pair in numbered if pair[1]["device"] == device], peaks),
        )
    ]
    holders = [
        [table.show_bytes(x["bytes"]), _linked(table.show_lines(x["lines"]), x["lines"], anchors)]
        for x in profile["memory"][:_MOST_HOLDERS]
    ]
    about_plot = "A circle's size shows its kernel's time. One whose data is in a cache can lie above the slope."
    memory = [
        element("h2", f"Peak memory: {table.show_bytes(profile['peak_bytes'])}"),
        element("p", "Results, intermediates and scratch memory, by the kernel that asked for them.", class_="note"),
        _listing(["held", "lines"], 1, holders, "holder"),
    ]
    return [
        *(element("p", line) for line in table.summary(profile)),
        element(
            "div",
            element("div", *plots, element("p", about_plot, class_="note")),
            element("div", *memory),
            class_="beside",
        ),
        element("h2", "Kernels"),
        _listing(
            ["", *table.HEADS, "function", "lines", "called at", "ends because"],
            1 + len(table.HEADS),
            kernels,
            "kernel",
        ),
        element("h2", "Source"),
        element(
            "p", "A kernel's time is shared among its lines by the compiler's estimate of their work.", class_="note"
        ),
        *files,
    ]


def page_of(profile: Json, sources: Mapping[str, str]) -> str:
    title = f"Profile of {', '.join(dict.fromkeys(x['function'] for x in profile['functions'])) or 'nothing'}"
    head = element(
        "head",
        element("meta", charset="utf-8"),
        element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        element("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        element("title", title),
        element("style", resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")),
    )
    sections = _sections(profile, sources) if profile["functions"] else [element("p", table.NOTHING)]
    page = element("html", head, element("body", element("h1", title), *sections), lang="en")
    return f"<!doctype html>\n{tostring(page, encoding='unicode', method='html')}\n"
