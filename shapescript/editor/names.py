"""What the names at a place in a file mean. Names are read from the text, as the line may not parse yet."""

from __future__ import annotations

import re
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shapescript.dialect.sizes import Size
from shapescript.dialect.types import DTYPES, RANGES, TensorType
from shapescript.editor.analysis import Analysis
from shapescript.frontend.builtins import BUILTINS
from shapescript.frontend.check.higher_order import USAGES
from shapescript.frontend.program import Module
from shapescript.frontend.source import Source, Span
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.syntax.parse_expressions import SIZE_CALLS
from shapescript.frontend.typed.types import ListType, StructType, Type, show

_PLACE = re.compile(r"(?<![\w.])([^\W\d]\w*)((?:\.\w+|\[[^][]*\])*)$")  # This matches the likes of `model.h[0].attn`.


@dataclass(frozen=True)
class Meaning:
    name: str
    kind: str  # This is "variable", "axis", "field", "function", "constant", "type", "file" or "keyword".
    declaration: str = ""
    doc: str | None = None
    span: Span | None = None


def word_at(source: Source, offset: int) -> Span:
    """Returns the span of the name that touches `offset`, which may be empty."""
    text, start, end = source.text, offset, offset
    while start and ("_" + text[start - 1]).isidentifier():
        start -= 1
    while end < len(text) and ("_" + text[end]).isidentifier():
        end += 1
    return Span(source, start, end)


def line_before(word: Span) -> str:
    return word.source.lines[word.position[0] - 1][: word.position[1] - 1]


def _holds(node: s.Node, offset: int) -> bool:
    return node.span.start <= offset <= node.span.end


def _axis_names(nodes: Sequence[s.Node]) -> Iterator[s.Name]:
    """Yields every name that is written as an axis or in a size."""
    sizes: list[object] = []
    for node in nodes:
        match node:
            case s.Struct(parameters=parameters):
                sizes += parameters
            case s.Type(_, words, shape):
                sizes += [shape, *(word.arguments for word in words if isinstance(word, s.Call))]
            case s.Pattern():
                sizes.append(node)
    for part in s.walk(sizes):
        if isinstance(part, s.Name | s.Fresh):
            yield part if isinstance(part, s.Name) else s.Name(part.span, part.name)


def _declaration(module: Module, item: s.Item) -> str:
    match item:
        case s.Function(span, body=body):
            return span.text[: body[0].span.start - span.start if body else None].rstrip("(=: \n") or span.text
        case s.Struct(span, fields=fields, defaults=defaults):
            lines = (a.span.to((default or b).span).text for (a, b), default in zip(fields, defaults, strict=True))
            return "\n".join([span.text, *(textwrap.indent(line, "    ") for line in lines)])
        case s.Binding(span, name, value=value) if not isinstance(value, s.Literal):
            entity = module.entities.get(name.text)
            if isinstance(entity, Size | int | float):
                return f"{span.text}  # {entity.constant if isinstance(entity, Size) else entity}"
    return item.span.text


def items(module: Module) -> dict[str, Meaning]:
    found = {}
    for name in module.items:
        owner, item = module, module.items[name]
        while isinstance(item, tuple):
            owner, item = item[0], item[0].items.get(name)
        if item:
            is_value = isinstance(item, s.Binding) and not isinstance(item.value, s.Type)
            kind = "function" if isinstance(item, s.Function) else "constant" if is_value else "type"
            found[name] = Meaning(name, kind, _declaration(owner, item), item.doc, item.name.span)
    return found


def builtins() -> dict[str, Meaning]:
    found = {name: Meaning(name, "type", name) for name in (*DTYPES, "int", "float", "size")}
    found |= {name: Meaning(name, "type", f"domain {name}  # {each.interval}") for name, each in RANGES.items()}
    found["Index"] = Meaning("Index", "type", "domain Index(n)  # the integers from 0 to n - 1")
    found["cdiv"] = Meaning("cdiv", "function", "cdiv(a, b)  # built in")
    found["range"] = Meaning("range", "function", "range(start, stop, step)  # the steps of a loop")
    found |= {name: Meaning(name, "function", f"{usage}  # built in") for name, usage in USAGES.items()}
    for name, builtin in BUILTINS.items():
        if name.isidentifier():
            parameters = ", ".join((builtin.parameters or "...").replace("?", "=").split())
            found[name] = Meaning(name, "function", f"{name}({parameters})  # built in")
    return found


class Cursor:
    """One position in a file, with the names that can be seen from there."""

    def __init__(self, analysis: Analysis, offset: int) -> None:
        self.analysis, self.word = analysis, word_at(analysis.source, offset)
        self.before, self.item = line_before(self.word), analysis.item_at(self.word.start)
        self.nodes = list(s.walk(self.item))

    @property
    def is_field(self) -> bool:
        return self.before.endswith(".") and not self.before.endswith("..")

    @property
    def is_axis(self) -> bool:
        return self.is_over or any(isinstance(n, s.Type | s.Pattern) and _holds(n, self.word.start) for n in self.nodes)

    @property
    def is_over(self) -> bool:
        return re.search(r"\bover\s*=\s*(\([^()]*)?$", self.before) is not None

    def _bindings(self) -> Iterator[s.Name]:
        """Yields the names that have been given values before the cursor, or are being given one under it."""
        at = self.word.start
        for node in self.nodes:
            match node:
                case s.Function(parameters=parameters):
                    yield from (parameter.name for parameter in parameters)
                case s.Assign(span, target, operator=None) if span.end < at or _holds(target, at):
                    targets = target.items if isinstance(target, s.Tuple) else (target,)
                    yield from (name for name in targets if isinstance(name, s.Name))
                case s.For(_, variable, over) if over.span.end < at or _holds(variable, at):
                    yield variable
                case s.Comprehension(ranges=ranges) if _holds(node, at):
                    yield from (variable for variable, _ in ranges)

    def variables(self) -> dict[str, Meaning]:
        """Returns each variable at its latest binding. The one under the cursor has the type that it has there."""
        found = {}
        for name in sorted(self._bindings(), key=lambda name: name.span.start):
            here = self.analysis.show_type(self.word) if self.word.text == name.span.text else None
            shown = here or self.analysis.show_type(name.span)
            declaration = f"{name.text}: {shown}" if shown else name.text
            found[name.text] = Meaning(name.text, "variable", declaration, None, name.span)
        return found

    def axes(self) -> dict[str, Meaning]:
        """Returns the axes of the enclosing item, each where it is first written.

        One from a shape alias has no such place.
        """
        if not isinstance(self.item, s.Function | s.Struct) or not self.analysis.module:
            return {}
        places: dict[str, Span | None] = {}
        for name in sorted(_axis_names(self.nodes), key=lambda name: name.span.start):
            if name.span.start <= self.word.start and name.text not in SIZE_CALLS:
                places.setdefault(name.text, name.span)
        shown: dict[str, str] = {}
        for node in sorted(self.nodes, key=lambda node: abs(node.span.end - self.word.start)):
            if isinstance(type_ := self.analysis.type_of(node.span), TensorType):
                shown = {axis.name: str(axis) for axis in type_.axes if axis.name} | shown
        dims = {name for name, item in self.analysis.module.items.items() if not isinstance(item, s.Function)}
        return {
            name: Meaning(name, "axis", f"{shown.get(name, name)}  # an axis", None, places.get(name))
            for name in {**places, **shown}
            if name not in dims
        }

    def _owner(self) -> Type | None:
        """Returns the type of what stands before the dot."""
        dot = self.word.start - 1
        if checked := next((span for span in self.analysis.types if span.end == dot), None):
            return self.analysis.type_of(checked)
        path = _PLACE.search(self.before[:-1])
        root = self.variables().get(path[1]) if path else None
        type_ = self.analysis.type_of(root.span) if root and root.span else None
        for field in re.findall(r"\.(\w+)|\[[^]]*\]", path[2] if path else ""):
            if isinstance(type_, StructType) and field in type_.fields:
                type_ = type_.members[type_.fields.index(field)]
            else:
                type_ = type_.element if isinstance(type_, ListType) and not field else None
        return type_

    def fields(self) -> dict[str, Meaning]:
        if not isinstance(owner := self._owner(), StructType):
            return {}
        everything = (node for module in self.analysis.program.modules.values() for node in module.nodes)
        struct = next(node for node in everything if isinstance(node, s.Struct) and str(node.span) == owner.origin)
        return {
            name.text: Meaning(name.text, "field", f"{name.text}: {show(member)}", None, name.span)
            for (name, _), member in zip(struct.fields, owner.members, strict=True)
        }

    def visible(self) -> dict[str, Meaning]:
        """Returns every name in scope.

        Where a variable and an axis share one, types, patterns and `over=` see the axis.
        """
        if self.is_field:
            return self.fields()
        outer = builtins() | (items(self.analysis.module) if self.analysis.module else {})
        if self.analysis.source.text.startswith("(", self.word.end) and not self.is_axis:
            return self.axes() | outer
        return self.variables() | outer | self.axes() if self.is_axis else outer | self.axes() | self.variables()

    def _keyword(self, call: s.Call, name: str) -> Meaning | None:
        """Returns the parameter or the field that an argument is given to by name."""
        entity = self.analysis.module.entities.get(call.callee.text) if self.analysis.module else None
        match getattr(entity, "syntax", None):
            case s.Function(parameters=parameters):
                declared = [(p.name, p.default or p.type or p.name) for p in parameters]
            case s.Struct(fields=fields):
                declared = list(fields)
            case _:
                return None
        return next(
            (Meaning(name, "variable", a.span.to(b.span).text, None, a.span) for a, b in declared if a.text == name),
            None,
        )

    def meaning(self) -> Meaning | None:
        name = unicodedata.normalize("NFC", self.word.text)
        if "#" in self.before:
            return None
        for node in self.nodes:
            if isinstance(node, s.Call) and any(a.keyword and a.keyword.span == self.word for a in node.arguments):
                return self._keyword(node, name) or self.axes().get(name)
            if isinstance(node, s.Import) and _holds(node.module, self.word.start) and self.analysis.module:
                file = self.analysis.module.imports.get(node.module.text)
                return Meaning(name, "file", f"# {file.source.path}", None, Span(file.source, 0, 0)) if file else None
        return self.visible().get(name)

    def expression(self) -> Span | None:
        """Returns the span of the smallest checked expression around the cursor."""
        around = [
            node.span for node in self.nodes if _holds(node, self.word.start) and node.span in self.analysis.types
        ]
        return None if "#" in self.before else min(around, key=lambda span: span.end - span.start, default=None)
