"""A file's items: reads it and its imports, resolves each name once, and checks every function."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from shapescript.dialect.sizes import Dim, Size, Symbol
from shapescript.dialect.types import DTYPES, RANGES, DType, Range
from shapescript.frontend import syntax as s
from shapescript.frontend.annotations import Annotations, ShapeAlias, Struct, check_not_reserved
from shapescript.frontend.constants import evaluate_constant
from shapescript.frontend.diagnostics import CompileError, Diagnostic, Failure, error, unknown
from shapescript.frontend.functions import Definition
from shapescript.frontend.parser import parse
from shapescript.frontend.source import Source, Span, decode

DEVICES = ("cpu", "cuda")
Entity = Size | ShapeAlias | DType | Range | Struct | Definition | bool | int | float


class DefineError(ValueError):
    """An override names nothing that can be overridden, or has the wrong kind of value."""


@dataclass
class Program:
    """One compilation: a file, what it imports, and the overrides."""

    defines: Mapping[str, object]
    diagnostics: list[Diagnostic] = field(default_factory=list)
    modules: dict[str, Module] = field(default_factory=dict)
    used_defines: set[str] = field(default_factory=set)

    @property
    def main(self) -> Module:
        return next(iter(self.modules.values()))

    def report(self, diagnostic: Diagnostic | None) -> None:
        """A function is checked once for each dtype, but one fault is reported once."""
        if diagnostic and not any((d.code, d.span) == (diagnostic.code, diagnostic.span) for d in self.diagnostics):
            self.diagnostics.append(diagnostic)

    @contextmanager
    def recovering(self, span: Span) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            self.report(failure.diagnostic)
        except RecursionError:
            self.report(
                Diagnostic("E0105", "this is too long or too deeply nested to check", span, help="cut it into steps")
            )


class Module:
    def __init__(self, program: Program, source: Source) -> None:
        self.program, self.source = program, source
        self.devices: tuple[str, ...] = DEVICES
        self.items: dict[str, s.Item | tuple[Module, s.Name] | None] = {}  # None for one that is broken
        self.entities: dict[str, Entity | None] = {}
        self.resolving: list[str] = []
        self.is_loading = True
        program.modules[os.path.abspath(source.path)] = self
        nodes = parse(source, program.diagnostics)
        for node in nodes:
            with program.recovering(node.span):
                self._collect(node, nodes)
        self.is_loading = False

    def _collect(self, node: s.Node, nodes: list[s.Node]) -> None:
        match node:
            case s.Devices(span, names):
                if any(isinstance(other, s.Devices) for other in nodes[: nodes.index(node)]):
                    raise error("E0202", "the devices are declared twice", span)
                for name in names:
                    if name.text not in DEVICES:
                        raise unknown(
                            "E0201", f"there is no device `{name.text}`", name.span, DEVICES, "write `cpu` or `cuda`"
                        )
                self.devices = tuple(device for device in DEVICES if device in [name.text for name in names])
            case s.Import(_, module, names):
                other = None
                with self.program.recovering(node.span):
                    other = self._import(module)
                for name in names:
                    self._declare(name, (other, name) if other else None)
            case s.Item():
                self._declare(node.name, node)
            case s.Unparsed(_, texts):
                self.items.update({text: None for text in texts if text not in self.items})

    def _declare(self, name: s.Name, item: s.Item | tuple[Module, s.Name] | None) -> None:
        check_not_reserved(name)
        if name.text in (*RANGES, "Index", "int", "float", "size"):
            raise error("E0205", f"`{name.text}` is a built-in type", name.span)
        if earlier := self.items.get(name.text):
            first = earlier.name if isinstance(earlier, s.Item) else earlier[1]
            raise error("E0202", f"`{name.text}` is defined twice", name.span, (first.span, "first defined here"))
        self.items[name.text] = item

    def _import(self, name: s.Name) -> Module:
        path = Path(self.source.path).with_name(f"{name.text}.ss")
        if known := self.program.modules.get(os.path.abspath(path)):
            if known.is_loading:
                raise error("E0203", f"`{name.text}` imports this file in turn", name.span)
            return known
        try:
            return Module(self.program, read_source(path))
        except OSError as problem:
            raise error("E0204", f"cannot read `{path}`: {problem.strerror}", name.span) from None

    def lookup(self, name: s.Name) -> Entity | None:
        """What a name means in this file, if anything."""
        text = name.text
        if text not in self.items:
            return None
        if text in self.resolving:
            chain = " -> ".join([*self.resolving[self.resolving.index(text) :], text])
            raise error("E0203", f"`{text}` is defined in terms of itself", name.span, note=chain)
        if text not in self.entities:
            entity = None
            self.resolving.append(text)
            with self.program.recovering(name.span):
                entity = self._resolve(self.items[text])
            self.resolving.pop()
            self.entities[text] = entity
        if self.entities[text] is None:
            raise Failure
        return self.entities[text]

    def lookup_size(self, name: s.Name) -> Entity | None:
        """What a name means where a size is expected. An axis may be called like a function."""
        item = self.items.get(name.text)
        if isinstance(item, tuple) and isinstance(item[0].items.get(name.text), s.Function):
            return None
        return None if isinstance(item, s.Function) else self.lookup(name)

    def _resolve(self, item: s.Item | tuple[Module, s.Name] | None) -> Entity | None:
        match item:
            case (module, name):
                if (entity := module.lookup(name)) is None:
                    raise unknown("E0204", f"`{module.source.path}` has no `{name.text}`", name.span, module.items)
                return entity
            case s.Definition(keyword="dim", value=s.Type(shape=tuple(shape))):
                alias = ShapeAlias(self, shape)
                Annotations(self, invents=True).alias_axes(alias)
                return alias
            case s.Definition(keyword="dim"):
                return self._dim(item)
            case s.Definition(keyword="dtype"):
                return self._dtype(item)
            case s.Definition():
                return evaluate_constant(item.value, self)
            case s.Domain():
                low, high = (evaluate_constant(bound, self) for bound in (item.low, item.high))
                if not low <= high:
                    raise error(
                        "E0306", f"no value lies between {low:g} and {high:g}", item.low.span.to(item.high.span)
                    )
                return Range(item.name.text, low, high)
            case s.Struct():
                return self._struct(item)
            case s.Function():
                return Definition(self, item)
        return None

    def _struct(self, item: s.Struct) -> Struct:
        generics = [Size.of(Symbol(p.text)) for p in item.parameters]
        for each in item.fields:  # One field's error must not hide another's.
            with self.program.recovering(each[0].span):
                Struct(self, replace(item, fields=(each,))).instantiate(generics)
        struct = Struct(self, item)
        struct.instantiate(generics)
        return struct

    def _overridden(self, name: str, written: object) -> object:
        self.program.used_defines.add(name)
        return self.program.defines.get(name, written)

    def _dim(self, item: s.Definition) -> Size:
        name, size = item.name.text, Annotations(self).size(item.value)
        if isinstance(item.value, s.Literal):
            value = self._overridden(name, size)
            if not (str(value).isdecimal() and len(str(value)) <= 19):
                raise DefineError(f"`{name}` is a size, so it must be a whole number from 0, not {value!r}")
            size = Size.of(int(str(value)))
        if size.constant is None or not 0 <= size.constant < 2**62:
            raise error("E0402", f"`{name}` comes out as {size.concrete()}, which is not a size", item.value.span)
        return Size.of(Dim(name, size.constant, None if isinstance(item.value, s.Literal) else size))

    def _dtype(self, item: s.Definition) -> DType:
        written = Annotations(self).written(item.value)
        if written.dtype is None or written.axes is not None or written.domain:
            raise error("E0306", "expected a dtype, such as `bf16`", item.value.span)
        return parse_dtype(item.name.text, self._overridden(item.name.text, written.dtype))

    def own(self) -> dict[str, Entity]:
        """Every name that this file defines or imports. The program must be free of errors."""
        return {name: entity for name in self.items if (entity := self.entities.get(name)) is not None}

    @property
    def functions(self) -> dict[str, Definition]:
        return {name: entity for name, entity in self.own().items() if isinstance(entity, Definition)}

    def check(self) -> None:
        for item in self.items.values():
            if item is not None:
                name = item.name if isinstance(item, s.Item) else item[1]
                with self.program.recovering(name.span):
                    entity = self.lookup(name)
                    if isinstance(entity, Definition) and entity.module is self:
                        entity.check()


def parse_dtype(name: str, value: object) -> DType:
    spellings = DTYPES | {f"torch.{dtype.torch_name}": dtype for dtype in DType}
    if str(value) not in spellings:
        raise DefineError(f"`{name}` is a dtype, so it must be one of {', '.join(DTYPES)}, not {value!r}")
    return spellings[str(value)]


def read_source(path: str | Path) -> Source:
    data = Path(path).read_bytes()
    try:
        source = Source(str(path), decode(data))
        at = source.text.find("\0")  # UTF-32, and UTF-16 with no mark, decode without an error.
    except UnicodeDecodeError:
        source = Source(str(path), data.decode("utf-8", "replace"))
        at = source.text.find("\ufffd")
    if at < 0:
        return source
    raise error("E0001", "this file is not UTF-8 text", Span(source, at, at + 1), help="save it as UTF-8")


def _report_recursion(program: Program) -> None:
    done: set[Definition] = set()

    def visit(path: list[Definition]) -> None:
        for callee, span in path[-1].callees.items():
            if callee in path:
                chain = " -> ".join(f.name for f in [*path[path.index(callee) :], callee])
                program.report(
                    Diagnostic("E0203", f"`{callee.name}` calls itself", span, note=chain, help="use a `for` loop")
                )
            elif callee not in done:
                visit([*path, callee])
        done.add(path[-1])

    for module in program.modules.values():
        for function in module.functions.values():
            with program.recovering(function.syntax.name.span):
                visit([function])


def analyse(source: Source | str | Path, defines: Mapping[str, object] | None = None) -> Program:
    """Checks a file or a text, and gathers its diagnostics in the order of their positions."""
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 4000))  # A long pipeline is a deep tree.
    program = Program(dict(defines or {}))
    try:
        Module(program, source if isinstance(source, Source) else read_source(source))
    except Failure as failure:
        program.report(failure.diagnostic)
    for module in list(program.modules.values()):
        module.check()
    _report_recursion(program)
    program.diagnostics.sort(key=lambda d: (d.span.source.path, d.span.start))
    return program


def check(source: Source | str | Path, defines: Mapping[str, object] | None = None) -> Program:
    """Like `analyse`, but raises unless the program and the overrides are right."""
    program = analyse(source, defines)
    if any(d.severity == "error" for d in program.diagnostics):
        raise CompileError(program.diagnostics)
    variables = {v for module in program.modules.values() for f in module.functions.values() for v in f.variables}
    known = program.used_defines | variables
    for name in program.defines.keys() - known:
        choices = ", ".join(sorted(known)) or "nothing"
        raise DefineError(
            f"`{name}` is not a dim with a literal value, nor a dtype; this file lets you define {choices}"
        )
    return program
