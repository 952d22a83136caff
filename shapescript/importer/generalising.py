"""Merges the functions of one class of module that differ only in their sizes, such as a ResNet's blocks.

Each number that differs among them becomes a name: a generic if a parameter's type has it, and otherwise a `size`
parameter, which every call then gives. The result's type is whatever the checker finds for the merged body. A merge
stands only if the whole file still checks, so it can never change what a call computes.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence

from shapescript.dialect.types import Axis, TensorType
from shapescript.frontend import program
from shapescript.frontend.source import Source, Span
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.typed.types import TupleType, Type
from shapescript.importer import printing, spelling

_FUNCTION = re.compile(r"fn \w+\((?P<parameters>.*)\) -> (?P<result>.*?)(?P<body>(?::\n| = ).*)", re.DOTALL)
_GENERICS = "chwkdefgjlrstuv"


def _analysed(header: str, items: Mapping[str, str], types: dict[Span, Type]) -> program.Program:
    source = Source("model.ss", "\n".join([header, *items.values()]))
    return program.analyse(source, observe=lambda span, type_, _: types.update({span: type_}))


def _result_type(header: str, items: Mapping[str, str], name: str) -> str | None:
    types: dict[Span, Type] = {}
    function = _analysed(header, items, types).main.items.get(name)
    returned = function.body[-1] if isinstance(function, s.Function) else None
    found = types.get(returned.value.span) if isinstance(returned, s.Return) and returned.value else None
    members = found.members if isinstance(found, TupleType) else [found]
    texts = [spelling.tensor_type(x.with_axes(list(map(Axis, x.shape)))) for x in members if isinstance(x, TensorType)]
    return None if not texts else texts[0] if len(texts) == 1 else f"({', '.join(texts)})"


def _redirected(text: str, old: str, new: str, extra: str) -> str:
    """Makes each call of `old` one of `new`, with `extra` after its arguments."""
    for found in reversed(list(re.finditer(rf"(?<![\w.])(?<!fn ){old}\(", text))):
        end, depth = found.end(), 1
        while depth := depth + {"(": 1, ")": -1}.get(text[end], 0):
            end += 1
        text = f"{text[: found.start()]}{new}({text[found.end() : end]}{extra}{text[end:]}"
    return text


def _merged(header: str, items: Mapping[str, str], group: Mapping[str, Sequence[str]]) -> dict[str, str] | None:
    """`group` has each function's text in pieces, every second of which is a size."""
    name, pieces = next(iter(group)), list(next(iter(group.values())))
    taken = {*re.findall(r"\w+", "".join(pieces)), *items, *re.findall(r"\w+", header)}
    variables: dict[tuple[str, ...], str] = {}
    for i, column in enumerate(zip(*group.values(), strict=True)):
        if len(set(column)) > 1:
            if column not in variables:
                option = re.search(r"(stride|padding|dilation|groups)=$", pieces[i - 1])
                free = (x for x in _GENERICS if x not in taken and x not in variables.values())
                variables[column] = spelling.unused(option[1] if option else next(free, "c"), variables.values(), items)
            pieces[i] = variables[column]
    parameters, _, body = "".join(pieces).partition("\0")
    given = {column: word for column, word in variables.items() if word not in re.findall(r"\w+", parameters)}
    head = f"fn {name}({parameters}{''.join(f', {word}: size' for word in given.values())}) -> "
    result = {key: text for key, text in items.items() if key == name or key not in group}
    if (type_ := _result_type(header, result | {name: f"{head}[]{body}"}, name)) is None:
        return None
    result[name] = f"{head}{type_}{body}"
    for i, old in enumerate(group):
        extra = "".join(f", {word}={column[i]}" for column, word in given.items())
        result = {key: _redirected(text, old, name, extra) for key, text in result.items()}
    return None if _analysed(header, result, {}).diagnostics else result


def _renumbered(items: dict[str, str], wanted: Callable[[str], str], taken: Collection[str]) -> dict[str, str]:
    """Closes the gaps that merging has left among names such as `block`, `block2` and `block3`."""
    for name in [name for name, text in items.items() if text.startswith("fn ") and name != "forward"]:
        others = {word for text in items.values() for word in re.findall(r"\w+", text)} - {name}
        new = spelling.unused(wanted(name), others, taken) if name != wanted(name) else name
        renamed = {
            key: _redirected(text, name, new, "").replace(f"fn {name}(", f"fn {new}(") for key, text in items.items()
        }
        items = {new if key == name else key: text for key, text in renamed.items()}
    return items


def generalise(
    header: str,
    items: Mapping[str, str],
    wanted: Mapping[str, str],
    dims: Collection[str],
    comments: Mapping[str, Sequence[str]],
) -> dict[str, str]:
    """`wanted` has the name that each item would have had, were it the only one of its class."""
    size = re.compile(rf"(?<![\w.])(?<!e-)({'|'.join([r'[0-9]+', *dims])})(?![\w.])")
    items, heights = dict(items), dict[str, int]()
    for name, text in items.items():  # A function comes after those that it calls.
        heights[name] = 1 + max((heights.get(word, 0) for word in re.findall(r"\w+", text)), default=0)
    for height in sorted(set(heights.values())):
        groups: dict[object, dict[str, list[str]]] = {}
        for name, text in items.items():
            if heights[name] == height and (found := _FUNCTION.fullmatch(text)):
                pieces = size.split(f"{found['parameters']}\0{found['body']}")
                groups.setdefault((wanted[name], *pieces[::2]), {})[name] = pieces
        for group in groups.values():
            items = (len(group) > 1 and _merged(header, items, group)) or items
    renamed = zip(items, _renumbered(items, wanted.__getitem__, re.findall(r"\w+", header)).items(), strict=True)
    return {new: printing.commented(text, comments.get(old, ())) for old, (new, text) in renamed}
